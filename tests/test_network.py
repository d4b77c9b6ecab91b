"""Who can reach a server that we start. All traffic stays in network namespaces of the test's."""

import os
import shutil
import subprocess
import sys

import psutil
import pytest

import per_tfagents as per
from tests.support.processes import ROOT


def listening():
    sockets = psutil.Process().net_connections("tcp")
    return {each.laddr.port for each in sockets if each.status == psutil.CONN_LISTEN}


@pytest.mark.parametrize(
    ("bindings", "buffer"),
    [
        ([], "in_graph"),
        pytest.param(
            ["PrioritizedReverbReplayBuffer.timeout = 30"], "reverb", marks=pytest.mark.reverb
        ),
    ],
)
def test_a_run_opens_a_port_only_if_it_asks_for_reverb(tmp_path, bindings, buffer):
    before = listening()
    experiment = per.Experiment(steps=8, eval_episodes=1, bindings=bindings)
    with per.train(experiment, tmp_path, verbose=False) as run:
        assert run.experiment.buffer == buffer
        assert len(listening() - before) == (buffer == "reverb")


@pytest.mark.reverb
def test_a_server_answers_only_on_its_interface_also_after_a_restore(tmp_path):
    unshare = ["unshare", "--net", *["--map-root-user"] * (os.geteuid() != 0)]
    if not shutil.which("ip") or subprocess.run([*unshare, "true"]).returncode:
        pytest.skip("This needs iproute2, and the right to make a network namespace.")
    done = subprocess.run(
        [*unshare, sys.executable, "-m", "tests.support.own_network", tmp_path],
        cwd=ROOT,
        capture_output=True,
        text=True,
        timeout=200,
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.splitlines() == [
        "default: loopback; restored: loopback",
        "vpn: vpn; restored: vpn",
        "all: loopback lan vpn; restored: loopback lan vpn",
        "a connection from before the confinement: closed",
        "refused by the system: nobody",
        "serve: loopback",
        "serve --interface=vpn: vpn",
        "serve again: loopback",
    ]


def test_an_unknown_interface_is_refused(reverb_buffer):
    with pytest.raises(ValueError, match=r"got 'wg9'. This machine has .*\blo\b"):
        reverb_buffer(interface="wg9")
