"""Confines a Reverb server to one network interface.

Reverb always listens on all of them, so its socket is tied to a device once it exists. Linux has
allowed that without privileges since version 5.7.
"""

from __future__ import annotations

import contextlib
import ipaddress
import os
import socket
from typing import Any

import psutil

ALL = "all"
LOOPBACK = "lo"


def host_of(interface: str) -> str:
    """Returns the host name at which a server on `interface` answers this machine.

    Raises:
        ValueError: If there is no such interface, or it has no address.
    """
    if interface in (ALL, LOOPBACK):
        return "localhost"
    known = psutil.net_if_addrs()
    for family, form in ((socket.AF_INET, "{}"), (socket.AF_INET6, "[{}]")):
        for address in known.get(interface, ()):
            if address.family == family and "%" not in address.address:  # Not link-local.
                return form.format(address.address)
    raise ValueError(
        f"interface must be {ALL!r} or the name of a network interface that has an address, got "
        f"{interface!r}. This machine has {', '.join(known)}."
    )


def confine(port: int, interface: str) -> None:
    """Has this process's server on `port` answer only through `interface`.

    Raises:
        OSError: If the system does not allow that.
    """
    if interface == ALL:
        return
    listeners = [each for each in _sockets(port) if each.status == psutil.CONN_LISTEN]
    try:
        if not listeners:
            raise OSError("its socket is not listed in /proc")
        for listener in listeners:
            with socket.socket(fileno=os.dup(listener.fd)) as own:
                own.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, interface.encode())
    except OSError as error:
        raise OSError(
            f"The Reverb server was stopped, since it cannot be confined to {interface!r}: "
            f"{error}. That needs Linux 5.7 or later. Use the in-graph buffer, which opens no "
            f"port, or interface={ALL!r} behind a firewall."
        ) from error
    for early in _sockets(port):  # A connection from before that moment would outlive it.
        if early.raddr and not _is_loopback(early.laddr.ip):
            with contextlib.suppress(OSError), socket.socket(fileno=os.dup(early.fd)) as own:
                own.shutdown(socket.SHUT_RDWR)


def _sockets(port: int) -> list[Any]:
    return [each for each in psutil.Process().net_connections("tcp") if each.laddr.port == port]


def _is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address.removeprefix("::ffff:")).is_loopback
