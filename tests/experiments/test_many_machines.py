"""Servers, actors and learners as real processes on the loopback interface."""

import signal

import portpicker
import pytest

import per_tfagents as per
from tests.episodes import contents, episode, stack
from tests.support.cluster import Cluster
from tests.support.processes import Process
from tests.training import agent_zoo as zoo

pytestmark = pytest.mark.reverb

HOST = """
import sys, time
import per_tfagents as per
from tests.episodes import SPEC
replay = per.PrioritizedReverbReplayBuffer(SPEC, capacity=100, port=int(sys.argv[1]))
print("listening now")
time.sleep(600)
"""


def test_a_killed_server_is_named_by_every_call_and_all_work_once_it_is_back(reverb_buffer):
    port = portpicker.pick_unused_port()
    with Process("-c", HOST, port) as server:
        server.expect("listening now")
        replay = reverb_buffer(server_address=f"localhost:{port}", timeout=2)
        closing = reverb_buffer(server_address=f"localhost:{port}", timeout=1)
        observer = replay.observer()
        for step in episode(4):
            observer(step)
        batches = iter(replay.as_dataset(8, 2))
        keys = next(batches)[1].key
        train_step = per.make_train_step(zoo.make("dqn"), replay, batch_size=8, steps_per_call=4)
        train_step()

    def write():
        for step in episode(2, 50):
            observer(step)
        observer.flush()

    calls = [
        train_step,  # Its read-ahead is still there, so it sticks in the update.
        lambda: [next(batches) for _ in range(5)],
        lambda: replay.update_from_td_errors(keys, [1.0] * 8),
        replay.num_frames,
        write,
    ]
    for call in calls:
        with pytest.raises(
            per.ReplayTimeoutError,
            match=f"'experience' at localhost:{port}: the server stopped answering",
        ):
            call()
    closing.add_episode(stack(episode(1)))
    closing.close()

    with Process("-c", HOST, port) as server:
        server.expect("listening now")
        assert contents(replay)[0].observation[:, 0, 0].tolist() == [50, 51]  # Nothing was lost.
        for call in calls:
            call()
        assert replay.num_frames() == 4
        replay.close()


GIVES_UP = """
import sys, time
import per_tfagents as per
from tests.episodes import SPEC
class SlowToShutDown:
    def __del__(self, sleep=time.sleep):
        sleep(1.5)
slow = SlowToShutDown()
try:
    per.PrioritizedReverbReplayBuffer(SPEC, server_address=sys.argv[1], timeout=0.1)
except per.ReplayTimeoutError:
    print("gave up")
"""


def test_a_program_that_gives_up_on_its_server_exits_cleanly():
    """Its last health check is still waiting, and the slow shutdown outlasts that wait."""
    with Process("-c", GIVES_UP, f"localhost:{portpicker.pick_unused_port()}") as python:
        assert python.wait() == 0, python.output
    assert "gave up" in python.output


def test_a_cluster_outlives_a_killed_actor_a_server_restart_and_a_stopped_learner(
    tmp_path, small_flags
):
    flags = [
        "--gin_file=cartpole_bdqn_ts",
        *small_flags,
        "--gin_param=Experiment.actor_priorities=True",
    ]
    flags += ["--gin_param=Experiment.actor_lead=256", "--gin_param=BdqnAgent.refit_period=32"]
    with Cluster(
        tmp_path, *flags, "--steps=3000", "--gin_param=PrioritizedReverbReplayBuffer.timeout=120"
    ) as cluster:
        server, learner, doomed = cluster.serve(), cluster.learn(), cluster.collect(1)
        learner.expect(r"step +\d")
        doomed.kill()
        server.popen.terminate()
        assert server.wait() == 128 + signal.SIGTERM

        learner.popen.send_signal(signal.SIGINT)  # While it waits for the server.
        assert learner.wait(60) == 128 + signal.SIGINT, learner.output

        server, learner, actor = cluster.serve(), cluster.learn(), cluster.collect(2)
        assert int(server.expect(r"Serving ([\d,]+) items")[1].replace(",", "")) >= 200
        learner.expect(r"(?s)Resumed.*step +\d")
        learner.kill()  # Its claim on the server is left to expire.
        learner = cluster.learn()
        learner.expect(r"(?s)Resumed.*step +\d")
        server.kill()
        cluster.serve()
        assert learner.wait() == 0, learner.output
        assert actor.wait() == 0, actor.output
    steps = [record["env_steps"] for record in cluster.metrics()]
    assert steps == sorted(set(steps))
    assert steps[-1] >= 3000
    assert cluster.metrics()[-1]["train_steps"] >= 0.25 * 2000


def test_two_actors_that_explore_at_different_rates_solve_a_task_that_needs_memory(tmp_path):
    settings = "sequence_length=2", "burn_in=2", "eval_episodes=50", "initial_steps=200"
    flags = ["--gin_file=r2d2", "--env=tests.tasks:Cue-v0", "--steps=4000"]
    with Cluster(tmp_path, *flags, *(f"--gin_param=Experiment.{x}" for x in settings)) as cluster:
        processes = [cluster.serve(), cluster.learn()]
        for seed, rate in enumerate((0.4, 0.05)):
            processes.append(cluster.collect(seed, f"--gin_param=value_agent.epsilon={rate}"))
        for process in processes[1:]:
            assert process.wait() == 0, process.output
    assert cluster.metrics()[-1]["eval_return"] == 1


def test_the_default_learns_with_hindsight_on_a_cluster(tmp_path):
    settings = "hindsight=@Hindsight()", "actor_priorities=True", "eval_episodes=50"
    flags = [f"--gin_param=Experiment.{setting}" for setting in settings]
    flags += ["--gin_param=suite_gymnasium.load.gym_kwargs={'bits': 5}"]
    flags += ["--gin_param=Experiment.log_info=['is_success']"]
    with Cluster(tmp_path, "--env=BitFlip-v0", "--steps=3500", *flags) as cluster:
        _, learner, actor = cluster.serve(), cluster.learn(), cluster.collect(1)
        assert learner.wait() == 0, learner.output
        assert actor.wait() == 0, actor.output
    assert cluster.metrics()[-1]["eval_is_success"] > 0.7  # Random flips reach about 0.15.
