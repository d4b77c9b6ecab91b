"""The baselines: what a competent TF-Agents user writes without this library."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import tensorflow as tf
from tf_agents.drivers.py_driver import PyDriver
from tf_agents.policies.py_tf_eager_policy import PyTFEagerPolicy
from tf_agents.replay_buffers import reverb_replay_buffer, reverb_utils, tf_uniform_replay_buffer
from tf_agents.specs import tensor_spec

from benchmarks.speed.workloads import CAPACITY, Workload
from per_tfagents.replay.reverb import library


class StockReverb:
    def __init__(self, workload: Workload, spec: Any) -> None:
        reverb = library.load()
        table = reverb.Table(
            "table",
            reverb.selectors.Prioritized(0.6),
            reverb.selectors.Fifo(),
            CAPACITY,
            reverb.rate_limiters.MinSize(1),
            signature=tensor_spec.add_outer_dim(spec),
        )
        self._server = reverb.Server([table])
        self.replay = reverb_replay_buffer.ReverbReplayBuffer(
            spec, "table", sequence_length=2, local_server=self._server
        )
        address = f"localhost:{self._server.port}"
        # Its own client would update the first server that this process started.
        self.replay._tf_client = reverb.TFClient(address, shared_name=address)
        self.observer = workload.fill(
            reverb_utils.ReverbAddTrajectoryObserver(self.replay.py_client, "table", 2)
        )
        dataset = self.replay.as_dataset(workload.batch_size, 2, num_parallel_calls=3)
        self.batches = iter(dataset.prefetch(3))

    def train_step(self, agent: Any, jit_compile: bool = False) -> Callable[[], Any]:
        train = (
            tf.function(agent.train, jit_compile=True, autograph=False)
            if jit_compile
            else agent.train
        )

        @tf.function(autograph=False)
        def step() -> tf.Tensor:
            experience, info = next(self.batches)
            weights = tf.cast(info.probability[:, 0] ** -0.4, tf.float32)
            loss_info = train(experience, weights=weights / tf.reduce_max(weights))
            priorities = tf.cast(tf.abs(loss_info.extra.td_error), tf.float64) + 0.01
            self.replay.update_priorities(info.key[:, 0], priorities)
            return loss_info.loss

        return step

    def round(self, workload: Workload, agent: Any, steps: int) -> Callable[[], None]:
        """Takes `steps` environment steps, then one train step."""
        env = workload.env()
        policy = PyTFEagerPolicy(agent.collect_policy, use_tf_function=True)
        driver = PyDriver(env, policy, [self.observer], max_steps=steps)
        train_step, time_step = self.train_step(agent), env.reset()

        def run() -> None:
            nonlocal time_step
            time_step, _ = driver.run(time_step)
            train_step()

        return run

    def close(self) -> None:
        self.observer.close()
        del self.batches


def uniform_train_step(workload: Workload, agent: Any, jit_compile: bool) -> Callable[[], Any]:
    """The usual `TFUniformReplayBuffer` loop, with the draw inside the `tf.function`."""
    replay = tf_uniform_replay_buffer.TFUniformReplayBuffer(agent.collect_data_spec, 1, CAPACITY)

    @tf.function(autograph=False)
    def add(steps: Any) -> None:
        replay.add_batch(steps)

    for step in workload.steps:
        add(tf.nest.map_structure(lambda x: tf.constant(x[None]), step))
    batches = iter(replay.as_dataset(workload.batch_size, 2, num_parallel_calls=3).prefetch(3))
    train = tf.function(agent.train, jit_compile=True) if jit_compile else agent.train
    return tf.function(lambda: train(next(batches)[0]).loss, autograph=False)
