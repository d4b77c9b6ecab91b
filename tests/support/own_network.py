"""Prints who can reach our servers. Run it under `unshare --net`, with a scratch folder.

Beside loopback it makes two interfaces, each with a peer in a further namespace, which connects.
"""

import contextlib
import socket
import subprocess
import sys
from unittest import mock

import psutil

import per_tfagents as per
from per_tfagents.replay.reverb.server import confine
from tests import episodes
from tests.support import processes

PORT = 8008
SUBNETS = {"lan": "10.9.0", "vpn": "10.9.1"}
CONNECT = "import socket, sys; s = socket.create_connection((sys.argv[1], 8008), 5)"


def inside(peer, *command):
    return ["nsenter", f"--net=/proc/{peer.pid}/ns/net", *command]


def make_peer(name, subnet, stack):
    """Returns a process that holds the peer's namespace until its input closes."""
    hold = ["unshare", "--net", "sh", "-c", "echo; cat"]
    peer = stack.enter_context(subprocess.Popen(hold, stdin=-1, stdout=-1))
    peer.stdout.readline()
    here = f"ip link add {name} type veth peer name far netns {peer.pid} && "
    here += f"ip addr add {subnet}.1/24 dev {name} && ip link set {name} up"
    there = f"ip addr add {subnet}.2/24 dev far && ip link set far up"
    subprocess.run(["sh", "-c", here], check=True)
    subprocess.run(inside(peer, "sh", "-c", there), check=True)
    return peer


def client(peers, name, more=""):
    if name == "loopback":
        return [sys.executable, "-c", CONNECT + more, "127.0.0.1"]
    return inside(peers[name], sys.executable, "-c", CONNECT + more, f"{SUBNETS[name]}.1")


def who_reaches(peers):
    tries = {n: subprocess.run(client(peers, n), capture_output=True) for n in ("loopback", *peers)}
    return " ".join(name for name, done in tries.items() if not done.returncode) or "nobody"


def make_buffer(**options):
    return per.PrioritizedReverbReplayBuffer(episodes.SPEC, capacity=10, port=PORT, **options)


def try_buffers(peers, folder):
    for name, options in {"default": {}, **{n: {"interface": n} for n in ("vpn", "all")}}.items():
        with make_buffer(**options) as replay:
            replay.add_episode(episodes.stack(episodes.episode(3)))
            before = who_reaches(peers)
            replay.save(f"{folder}/{name}")
            replay.restore(f"{folder}/{name}")
            assert replay.num_frames() == 3
            print(f"{name}: {before}; restored: {who_reaches(peers)}")

    with make_buffer(interface="all"):
        # The server's greeting shows that it has accepted the connection.
        wait = "; s.recv(1); print(flush=True); s.settimeout(15)\nwhile s.recv(99): pass"
        with subprocess.Popen(client(peers, "lan", wait), stdout=-1) as early:
            early.stdout.readline()
            confine(PORT, "lo")
        print("a connection from before the confinement:", "open" if early.returncode else "closed")

    with mock.patch.object(socket, "SO_BINDTODEVICE", 9999):  # No kernel knows this option.
        try:
            make_buffer()
        except OSError as error:
            assert "cannot be confined" in str(error)
            print("refused by the system:", who_reaches(peers))


def try_serve(peers, folder):
    starts = {"serve": [], "serve --interface=vpn": ["--interface=vpn"], "serve again": []}
    for name, flags in starts.items():
        with processes.command("serve", f"--root_dir={folder}/server", *flags) as server:
            server.expect("Serving")
            print(f"{name}: {who_reaches(peers)}")


if __name__ == "__main__":
    assert not psutil.net_if_addrs().get("lo", [None])[1:], "This is not a new network namespace."
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    with contextlib.ExitStack() as stack:
        peers = {name: make_peer(name, subnet, stack) for name, subnet in SUBNETS.items()}
        try_buffers(peers, sys.argv[1])
        try_serve(peers, sys.argv[1])
