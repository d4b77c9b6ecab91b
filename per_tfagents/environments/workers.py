"""A batch of environments that are stepped in worker processes."""

from __future__ import annotations

import atexit
import contextlib
import functools
import gc
import multiprocessing
import os
import pickle
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from multiprocessing import connection
from typing import Any, NamedTuple

import gin
import gymnasium
import numpy as np
import psutil
import tensorflow as tf
from absl import logging
from tf_agents.environments.py_environment import PyEnvironment
from tf_agents.trajectories import TimeStep
from tf_agents.typing import types

from per_tfagents.environments import seeding
from per_tfagents.environments.wrappers import BatchedGymnasium

START_METHODS = ("fork", "spawn", "forkserver")
_EXIT_SECONDS = 5.0
_LEAST_START_SECONDS = 120.0

MakeEnvironment = Callable[[], PyEnvironment]


class WorkerError(RuntimeError):
    """A worker process died, did not answer in time, or had an environment raise an error."""


class _Failure(NamedTuple):
    traceback: str


class _Share(gymnasium.Env[Any, Any]):
    """One worker's share of the batch.

    `AsyncVectorEnv` runs one environment in each process, and would give observations and resets
    its own conventions. So it is given this one, and is used only to call `serve`.
    """

    def __init__(self, make: MakeEnvironment, indices: range) -> None:
        self.observation_space = self.action_space = gymnasium.spaces.Discrete(1)
        self._make = make
        self._share = slice(indices.start, indices.stop)
        self._count = len(indices)

    def serve(self, method: str, *arguments: Any) -> Any:
        """Calls the method, and returns its result or its failure."""
        try:
            return getattr(self, f"_on_{method}")(*arguments)
        except Exception:  # noqa: BLE001
            return _Failure(traceback.format_exc())

    def _on_start(self, seed: int, gin_config: str, registry: dict[str, Any]) -> None:
        # The parent decides when to stop, so that it can first save a checkpoint.
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        # A simulator that the environment starts would inherit SIG_IGN, and outlive `terminate`.
        signal.signal(signal.SIGTERM, lambda *_: None)
        threading.Thread(target=_end_with_parent, daemon=True).start()
        gc.freeze()  # Collecting the parent's objects would call into threads that are not here.
        gymnasium.registry.update(registry)
        gin.parse_config(gin_config, skip_unknown=True)
        self._seed_globally(seed)
        self._batch = BatchedGymnasium([self._make() for _ in range(self._count)])

    def _seed_globally(self, seed: int) -> None:
        """Gives this worker its own global generators, which a fork makes the same in all."""
        seeding.seed_global_generators([seed, self._share.start])

    def _on_seed(self, seed: int | None, seeds: list[int | None]) -> None:
        if seed is not None:
            self._seed_globally(seed)
        self._batch.seed_each(seeds[self._share])

    def _on_reset(self) -> TimeStep:
        return self._batch.reset()

    def _on_step(self, actions: types.NestedArray) -> TimeStep:
        return self._batch.step(tf.nest.map_structure(lambda x: x[self._share], actions))

    def _on_get_info(self) -> list[dict[str, Any]]:
        infos = self._batch.get_info()
        return [{key: x for key, x in info.items() if _can_pickle(x)} for info in infos]

    def _on_render(self, mode: str) -> Any:
        return self._batch.render(mode)

    def _on_close(self) -> None:
        self._batch.close()


def _end_with_parent() -> None:
    """Ends this worker, even if it hangs, once its parent has been killed."""
    parent = psutil.Process(multiprocessing.parent_process().pid)  # type: ignore[union-attr]
    with contextlib.suppress(psutil.NoSuchProcess):
        while parent.is_running() and parent.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.5)
    os._exit(1)


def _can_pickle(value: object) -> bool:
    try:
        pickle.dumps(value)
    except Exception:  # noqa: BLE001
        return False
    return True


class WorkerBatch(PyEnvironment):
    """Does what `BatchedGymnasium` does, with the environments shared among processes.

    `suite_gymnasium.load` makes one, and documents the arguments.

    Attributes:
        prototype: An environment in this process. It gives the specs, and is never stepped.
    """

    def __init__(
        self,
        make: MakeEnvironment,
        batch_size: int,
        workers: int,
        *,
        seed: int | None,
        timeout: float,
        start_method: str | None,
        env_id: str | None,
    ) -> None:
        super().__init__()
        self.prototype = make()
        self._batch_size = batch_size
        self._timeout = timeout
        bounds = np.linspace(0, batch_size, min(workers, batch_size) + 1).round().astype(int)
        self._shares = [*map(range, bounds[:-1], bounds[1:])]
        start_method = start_method or ("fork" if sys.platform == "linux" else "spawn")
        try:
            self._vector = gymnasium.vector.AsyncVectorEnv(
                [functools.partial(_Share, make, share) for share in self._shares],
                shared_memory=False,
                context=start_method,
                daemon=False,  # An environment may start processes of its own.
            )
        except (EOFError, ConnectionError) as error:
            raise WorkerError(
                f"An environment worker died as it started. With the '{start_method}' method, a "
                "script must keep its work under `if __name__ == '__main__':`."
            ) from error
        atexit.register(self.close)  # Python would otherwise wait for the workers at exit.
        inherits = start_method == "fork"
        known = not inherits and env_id in gymnasium.registry
        self._call(
            "start",
            int(np.random.randint(2**31)) if seed is None else seed,
            "" if inherits else gin.config_str(),
            {env_id: gymnasium.registry[str(env_id)]} if known else {},
            timeout=max(timeout, _LEAST_START_SECONDS),
        )
        self.seed(seed)

    @property
    def batched(self) -> bool:
        """Always true."""
        return True

    @property
    def batch_size(self) -> int:
        """The number of environments."""
        return self._batch_size

    def observation_spec(self) -> types.NestedArraySpec:
        """Returns the spec of one environment's observation."""
        return self.prototype.observation_spec()

    def action_spec(self) -> types.NestedArraySpec:
        """Returns the spec of one environment's action."""
        return self.prototype.action_spec()

    def seed(self, seed: int | None) -> None:
        """Gives each environment the seed that it would get without workers."""
        self._call("seed", seed, seeding.seeds_for(seed, self._batch_size))

    def _reset(self) -> TimeStep:
        return _joined(self._call("reset"))

    def _step(self, action: types.NestedArray) -> TimeStep:
        action = tf.nest.map_structure(np.asarray, action) if _is_nest(action) else np.array(action)
        if (count := len(tf.nest.flatten(action)[0])) != self._batch_size:
            raise ValueError(f"Got {count} actions for {self._batch_size} environments.")
        return _joined(self._call("step", action))

    def get_info(self) -> list[dict[str, Any]]:
        """Returns each environment's last `info`, without the values that cannot be pickled."""
        return [info for infos in self._call("get_info") for info in infos]

    def render(self, mode: str = "rgb_array") -> Any:
        """Returns what each environment renders."""
        return [image for images in self._call("render", mode) for image in images]

    def _call(self, method: str, *arguments: Any, timeout: float | None = None) -> tuple[Any, ...]:
        """Calls a method in every worker. Any failure, or an interruption, ends them all."""
        if self._vector.closed:
            raise WorkerError("The environment workers have ended.")
        try:
            try:
                self._vector.call_async("serve", method, *arguments)
                self._wait(method, timeout or self._timeout)
                results = self._vector.call_wait()
            except (EOFError, ConnectionError) as error:
                raise self._death(method) from error
            for index, result in enumerate(results):
                if isinstance(result, _Failure):
                    raise self._error(index, f"failed in {method}:\n{result.traceback}")
        except BaseException:
            self._end_workers()
            raise
        return results

    def _wait(self, method: str, timeout: float) -> None:
        deadline = time.monotonic() + timeout
        for index, pipe in enumerate(self._vector.parent_pipes):
            sentinel = self._vector.processes[index].sentinel
            ready = connection.wait([pipe, sentinel], max(deadline - time.monotonic(), 0))
            if not ready:
                raise self._error(
                    index,
                    f"has not finished {method} in {timeout:g} s. If it is only slow, raise "
                    "suite_gymnasium.load's worker_timeout. If it uses TensorFlow or another "
                    "library with threads, set worker_start_method='spawn'.",
                )
            if pipe not in ready:
                raise self._death(method)

    def _death(self, method: str) -> WorkerError:
        processes = self._vector.processes
        ended = connection.wait([process.sentinel for process in processes], _EXIT_SECONDS)
        for index, process in enumerate(processes):
            if process.sentinel in ended:
                process.join()
                code = process.exitcode or 0
                cause = f"of {signal.Signals(-code).name}" if code < 0 else f"with exit code {code}"
                return self._error(index, f"died {cause}, before it had finished {method}.")
        return WorkerError(f"The connection to an environment worker broke during {method}.")

    def _error(self, index: int, what: str) -> WorkerError:
        first, last = self._shares[index][0], self._shares[index][-1]
        envs = f"environment {first}" if first == last else f"environments {first} to {last}"
        pid = self._vector.processes[index].pid
        return WorkerError(f"Environment worker {index} (process {pid}, {envs}) {what}")

    def _end_workers(self) -> None:
        self._vector.closed = True
        atexit.unregister(self.close)
        for process, pipe in zip(self._vector.processes, self._vector.parent_pipes, strict=True):
            process.kill()
            process.join()
            if pipe is not None:
                pipe.close()

    def close(self) -> None:
        """Closes every environment, and ends the workers. It may be called twice."""
        if not self._vector.closed:
            try:
                self._call("close")
                self._end_workers()
            except WorkerError as error:
                logging.warning("%s", error)
        self.prototype.close()


def _is_nest(value: object) -> bool:
    return isinstance(value, dict | tuple)


def _joined(time_steps: tuple[TimeStep, ...]) -> TimeStep:
    return tf.nest.map_structure(lambda *parts: np.concatenate(parts), *time_steps)
