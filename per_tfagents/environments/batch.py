"""Several checked environments as one batch, stepped in this process or shared among workers.

The libraries' own batches do not serve. `SyncVectorEnv` casts values before they can be checked,
and each `info` to the first environment's types. `AsyncVectorEnv` also needs a process for each
environment. `BatchedPyEnvironment` spends more on nests than CartPole does on physics.
"""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import gc
import importlib
import itertools
import multiprocessing
import operator
import os
import pickle
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterable, Sequence
from multiprocessing import connection
from typing import Any

import cloudpickle
import gin
import gymnasium
import numpy as np
import psutil
import tensorflow as tf
from absl import logging
from tf_agents.environments.py_environment import PyEnvironment
from tf_agents.trajectories import TimeStep
from tf_agents.typing import types

from per_tfagents._compat import gin_config
from per_tfagents.environments import seeding, spaces, wrappers

START_METHODS = ("fork", "spawn", "forkserver")
_EXIT_SECONDS = 5.0
_LEAST_START_SECONDS = 120.0
_PR_SET_PDEATHSIG = 1
_WRITABLE = gin.config.ConfigurableReference | str | int | float | None

Make = Callable[[], PyEnvironment]


class Batch(PyEnvironment):
    """Steps environments in turn. Each resets by itself, through its boundary step.

    Args:
        make: Returns a new checked environment, which may be a batch itself.
        size: The least size of the batch.
        seed: Seeds the first reset.

    Attributes:
        prototype: An environment in this process, which gives the specs and other attributes.
    """

    def __init__(self, make: Make, size: int, seed: int | None) -> None:
        super().__init__()
        self.prototype = make()
        self._spec, each = self.time_step_spec(), self.prototype.batch_size or 1
        self._size = size + -size % each
        self._parts = self._start(make, range(0, self._size + 1, each))
        self._is_nested = isinstance(self._parts[0], slice)
        self.seed(seed)

    def _start(self, make: Make, bounds: Sequence[int]) -> Sequence[Any]:
        """Makes the other environments, and returns the index or the slice of each in the batch."""
        self.envs = [self.prototype, *(make() for _ in bounds[2:])]
        if len({id(wrappers.layers(env)[-1]) for env in self.envs}) < len(self.envs):
            raise ValueError("The function must return a new environment at each call.")
        return [*map(slice, bounds, bounds[1:])] if self.prototype.batched else bounds[:-1]

    def _call(self, method: str, arguments: Iterable[tuple[Any, ...]]) -> list[Any]:
        """Calls a method of each part, with that part's arguments."""
        return [getattr(env, method)(*own) for env, own in zip(self.envs, arguments, strict=False)]

    @property
    def batched(self) -> bool:
        """Always true."""
        return True

    @property
    def batch_size(self) -> int:
        """The number of environments."""
        return self._size

    def observation_spec(self) -> types.NestedArraySpec:
        """Returns the spec of one environment's observation."""
        return self.prototype.observation_spec()

    def action_spec(self) -> types.NestedArraySpec:
        """Returns the spec of one environment's action."""
        return self.prototype.action_spec()

    def seed(self, seed: int | None) -> None:
        """Gives each environment its own seed. Batches with nearby seeds share none."""
        self.seed_each(seeding.seeds_for(seed, self._size))

    def seed_each(self, seeds: Sequence[int | None]) -> None:
        """Gives the environments these seeds. A vector environment gets its first one's."""
        for env, seed in zip(self.envs, seeds[:: self.prototype.batch_size], strict=True):
            seeding.seed_if_possible(env, seed)

    def _reset(self) -> TimeStep:
        return self._joined(self._call("reset", itertools.repeat(())))

    def _step(self, action: types.NestedArray) -> TimeStep:
        action = spaces.map_leaves(self._as_batch, self.action_spec(), action)
        return self._joined(self._call("step", zip(_split(action, self._parts))))

    def _as_batch(self, _: object, actions: Any) -> np.ndarray:
        if len(actions) != self._size:
            raise ValueError(f"Got {len(actions)} actions for {self._size} environments.")
        return np.asarray(actions)

    def _joined(self, steps: list[TimeStep]) -> TimeStep:
        join: Any = np.concatenate if self._is_nested else np.array
        return spaces.map_leaves(lambda spec, *x: join(x, dtype=spec.dtype), self._spec, *steps)

    def _listed(self, method: str, *arguments: Any) -> list[Any]:
        results = self._call(method, itertools.repeat(arguments))
        return [each for part in results for each in part] if self._is_nested else results

    def get_info(self) -> list[wrappers.Info]:
        """Returns each environment's last `info`. Workers leave out what cannot be pickled."""
        return self._listed("get_info")

    def render(self, mode: str = "rgb_array") -> Any:
        """Returns what each environment renders."""
        return self._listed("render", mode)

    def close(self) -> None:
        """Closes every environment."""
        self._call("close", itertools.repeat(()))


def _split(actions: types.NestedArray, parts: Sequence[Any]) -> list[types.NestedArray]:
    if isinstance(actions, np.ndarray):
        return [actions[part] for part in parts]
    return [spaces.map_leaves(operator.itemgetter(part), actions) for part in parts]


class WorkerError(RuntimeError):
    """A worker process died, did not answer in time, or had an environment raise an error."""


class WorkerBatch(Batch):
    """A batch whose parts are processes. `suite_gymnasium.load` documents the arguments."""

    def __init__(
        self,
        make: Make,
        size: int,
        seed: int | None,
        workers: int,
        timeout: float,
        start_method: str | None,
        env_id: str,
    ) -> None:
        self._count, self._timeout, self._env_id = workers, timeout, env_id
        self._start_method = start_method or ("fork" if sys.platform == "linux" else "spawn")
        self._entropy = int(np.random.randint(2**31)) if seed is None else seed
        self._workers: list[tuple[Any, connection.Connection]] = []
        super().__init__(make, size, seed)

    def _start(self, make: Make, bounds: Sequence[int]) -> Sequence[Any]:
        cuts = np.linspace(0, len(bounds) - 1, min(self._count + 1, len(bounds))).round()
        bounds = [bounds[int(cut)] for cut in cuts]
        self._parts = [*map(slice, bounds, bounds[1:])]
        context: Any = multiprocessing.get_context(self._start_method)
        if self._start_method != "fork":
            make = _with_inheritance(make, self._env_id)
        is_main = threading.current_thread() is threading.main_thread()
        atexit.register(self.close)  # Python would otherwise wait for the workers at exit.
        for _ in self._parts:
            ours, theirs = context.Pipe()
            arguments = theirs, gymnasium.vector.utils.CloudpickleWrapper(make), is_main
            # It is no daemon, since an environment may start processes of its own.
            process = context.Process(target=_serve, args=arguments, daemon=False)
            with theirs:
                process.start()
            self._workers.append((process, ours))
        starts = [([self._entropy, part.start], part.stop - part.start) for part in self._parts]
        self._call("start", starts)
        return self._parts

    def seed_each(self, seeds: Sequence[int | None]) -> None:
        """Gives the environments these seeds, and seeds each worker's global generators."""
        self._call("seed_each", [(seeds[part],) for part in self._parts])

    def _call(self, method: str, arguments: Iterable[tuple[Any, ...]]) -> list[Any]:
        if not self._workers:
            raise WorkerError("The environment workers have ended.")
        try:
            for (_, pipe), own in zip(self._workers, arguments, strict=False):
                with contextlib.suppress(ConnectionError):  # Its answer will say why.
                    pipe.send((method, own))
            return [self._answer(index, method) for index in range(len(self._workers))]
        except BaseException:  # Also after an interruption, answers could be taken for later ones.
            self._end_workers()
            raise

    def _answer(self, index: int, method: str) -> Any:
        (process, pipe), part = self._workers[index], self._parts[index]
        timeout = max(self._timeout, _LEAST_START_SECONDS * (method == "start"))
        what = (
            f"has not finished {method} in {timeout:g} s. If it is only slow, raise "
            "suite_gymnasium.load's worker_timeout. If it uses TensorFlow or another library with "
            "threads, set worker_start_method='spawn'."
        )
        try:
            if pipe in (ready := connection.wait([pipe, process.sentinel], timeout)):
                result, failure = pipe.recv()
                if failure is None:
                    return result
                what = f"failed in {method}:\n{failure}"
            elif ready:
                raise EOFError
        except (EOFError, ConnectionError):
            process.join(_EXIT_SECONDS)
            code = process.exitcode or 0
            name = {each.value: each.name for each in signal.Signals}.get(-code, f"signal {-code}")
            cause = f"of {name}" if code < 0 else f"with exit code {code}"
            what = f"died {cause}, before it had finished {method}."
            if method == "start" and self._start_method != "fork":
                what += " A script must keep its work under `if __name__ == '__main__':`."
        envs = f"environments {part.start} to {part.stop - 1}"
        raise WorkerError(f"Environment worker {index} (process {process.pid}, {envs}) {what}")

    def _end_workers(self) -> None:
        atexit.unregister(self.close)
        while self._workers:
            process, pipe = self._workers.pop()
            process.kill()
            process.join()
            pipe.close()

    def close(self) -> None:
        """Closes every environment, and ends the workers. It may be called twice."""
        try:
            if self._workers:
                super().close()
        except WorkerError as error:
            logging.warning("%s", error)
        self._end_workers()
        self.prototype.close()


def _with_inheritance(make: Make, env_id: str) -> Make:
    """Has `make` first give a new process what a fork inherits: the id, and gin's config."""
    registry = {env_id: gymnasium.registry[env_id]} if env_id in gymnasium.registry else {}
    text, bindings = gin.config_str(), gin_config.bindings()
    modules = {key.configurable.__module__ for key in bindings}
    objects = {}  # The text leaves out those that gin cannot write.
    for key, value in bindings.items():
        try:
            if not any(gin.config.iterate_references(value)):
                objects[tuple(key)] = cloudpickle.dumps(value)
            elif not all(isinstance(leaf, _WRITABLE) for leaf in tf.nest.flatten(value)):
                raise TypeError("it has both references and Python objects")
        except (TypeError, pickle.PicklingError) as error:
            raise ValueError(f"The binding {key} cannot be sent to a worker: {error}") from error

    def inherit_and_make() -> PyEnvironment:
        gymnasium.registry.update(registry)
        for module in modules:
            importlib.import_module(module)
        gin.parse_config(text, skip_unknown=True)
        for key, pickled in objects.items():
            with contextlib.suppress(ValueError):  # This process lacks the configurable.
                gin.bind_parameter(key, pickle.loads(pickled))
        return make()

    return inherit_and_make


def _serve(pipe: connection.Connection, make: Make, is_of_main_thread: bool) -> None:
    """Is a worker: it answers each call to its share of the batch, until one fails."""
    # The parent decides when to stop, so that it can first save a checkpoint.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    # A simulator that the environment starts would inherit SIG_IGN, and outlive `terminate`.
    signal.signal(signal.SIGTERM, lambda *_: None)
    gc.freeze()  # Collecting the parent's objects would call into threads that are not here.
    threading.Thread(target=_end_with_parent, daemon=True).start()
    # That thread cannot run while a step holds the GIL. Linux's signal comes when the thread that
    # started this process ends, so it suits only the main one.
    if sys.platform == "linux" and is_of_main_thread:
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))
    try:
        _, (entropy, size) = pipe.recv()
        seeding.seed_global_generators(entropy)  # A fork makes them the same in all workers.
        share, result = Batch(make, size, None), None
        while True:
            pipe.send((result, None))
            method, arguments = pipe.recv()
            if method == "seed_each" and arguments[0][0] is not None:
                seeding.seed_global_generators(arguments[0])
            result = getattr(share, method)(*arguments)
            if method == "get_info":
                result = [{k: x for k, x in info.items() if _can_pickle(x)} for info in result]
    except Exception:  # noqa: BLE001
        with contextlib.suppress(OSError):
            pipe.send((None, traceback.format_exc()))


def _end_with_parent() -> None:
    with contextlib.suppress(psutil.NoSuchProcess):
        parent = psutil.Process(multiprocessing.parent_process().pid)  # type: ignore[union-attr]
        while parent.is_running() and parent.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.5)
    os._exit(1)


def _can_pickle(value: object) -> bool:
    try:
        pickle.dumps(value)
    except Exception:  # noqa: BLE001
        return False
    return True
