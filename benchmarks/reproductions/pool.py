"""Runs each case of a benchmark on several seeds, a few at a time, and records the outcomes."""

from __future__ import annotations

import multiprocessing
import os
from collections.abc import Callable, Iterable
from concurrent import futures
from typing import Any

from absl import flags

from benchmarks import results

_SEEDS = flags.DEFINE_list("seeds", ["0", "1", "2", "3", "4"], "Seeds.")
_JOBS = flags.DEFINE_integer("jobs", 2, "Runs at a time, with one thread each.")
_BINDINGS = flags.DEFINE_multi_string("gin_bindings", [], "Further bindings.")
_RESUME = flags.DEFINE_bool("resume", False, "Whether to leave out the cases that have an outcome.")


def record_all(
    benchmark: str,
    run: Callable[[dict[str, Any], list[str]], dict[str, Any]],
    cases: Iterable[dict[str, Any]],
) -> None:
    """Calls `run(case, bindings)` in other processes, with a "seed" added to each case."""
    for name in ("TF_NUM_INTRAOP_THREADS", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"):
        os.environ.setdefault(name, "1")
    seeded = [case | {"seed": int(seed)} for case in cases for seed in _SEEDS.value]
    done = results.load(benchmark) if _RESUME.value else []
    seeded = [case for case in seeded if not any(case.items() <= row.items() for row in done)]
    with futures.ProcessPoolExecutor(_JOBS.value, multiprocessing.get_context("spawn")) as pool:
        started = {pool.submit(run, case, _BINDINGS.value): case for case in seeded}
        for finished in futures.as_completed(started):
            results.record(benchmark, started[finished], finished.result())
