"""Makes our Reverb tables, and reads the state of any."""

from __future__ import annotations

import sys
from typing import Any

from tf_agents.typing import types

from per_tfagents._util import checks
from per_tfagents.prioritization import schedules, schemes
from per_tfagents.replay.reverb import layouts, library

TableInfo = Any  # `reverb.reverb_types.TableInfo`, which cannot be imported without Reverb.
ServerInfo = dict[str, TableInfo]  # A server's tables, by name.

DEFAULT_NAME = "experience"
# The limiter must leave room for this many draws, for whole batches and their read-ahead.
_LEAST_SLACK = 4096


def uniform_name(name: str) -> str:
    """Returns the name of a table's uniform view."""
    return f"{name}_uniform"


def make(
    name: str,
    signature: types.NestedTensorSpec,
    capacity: int,
    alpha: float,
    min_size: int,
    samples_per_insert: float | None,
    uniform_view: bool,
) -> list[types.ReverbTable]:
    """Returns the prioritized table, and its uniform view if one is asked for."""
    reverb = library.load()
    min_size = checks.integer("min_size", min_size)
    if min_size > capacity:
        raise ValueError(
            f"min_size={min_size:,} exceeds capacity={capacity:,}: nothing can be drawn."
        )
    limiter = reverb.rate_limiters.MinSize(min_size)
    if samples_per_insert is not None:
        ratio = checks.positive("samples_per_insert", samples_per_insert)
        slack = max(0.1 * ratio * min_size, 256 * ratio, _LEAST_SLACK)
        limiter = reverb.rate_limiters.SampleToInsertRatio(ratio, min_size, float(slack))
    plans = [(name, reverb.selectors.Prioritized(alpha), limiter)]
    if uniform_view:  # Its items point to the same chunks.
        everything = reverb.rate_limiters.MinSize(1)
        plans.append((uniform_name(name), reverb.selectors.Uniform(), everything))
    return [
        reverb.Table(table, sampler, reverb.selectors.Fifo(), capacity, limit, signature=signature)
        for table, sampler, limit in plans
    ]


def choose(infos: ServerInfo, name: str | None, address: str) -> str:
    """Returns the table to use: the named one, else ours, else the only prioritized one."""
    prioritized = [n for n, info in infos.items() if info.sampler_options.HasField("prioritized")]
    if name is None:
        candidates = prioritized or list(infos)
        name = candidates[0] if len(candidates) == 1 else DEFAULT_NAME
    if name not in infos:
        raise ValueError(
            f"The Reverb server at {address} has no table '{name}'. Set table_name to one of "
            f"{sorted(infos)}."
        )
    if name not in prioritized:
        raise ValueError(
            f"Table '{name}' at {address} is not prioritized, so priorities would change nothing. "
            "Create it with sampler=reverb.selectors.Prioritized(alpha)."
        )
    return name


def fixed_alpha(scheme: schemes.Scheme) -> float:
    """Returns the scheme's alpha, or raises `ValueError` if that is a schedule."""
    if isinstance(scheme.alpha, schedules.LinearSchedule):
        raise ValueError(
            "alpha cannot follow a schedule on Reverb, whose exponent is fixed when a table is "
            "made. Use PrioritizedTFReplayBuffer, or Experiment.buffer = 'in_graph'."
        )
    return scheme.alpha


def scheme_for(info: TableInfo, scheme: schemes.Scheme | None, where: str) -> schemes.Scheme:
    """Returns the scheme to use. The table applies alpha for good, so the scheme has to agree."""
    alpha = info.sampler_options.prioritized.priority_exponent
    if scheme is None:
        return schemes.Proportional(alpha=alpha)
    if abs(fixed_alpha(scheme) - alpha) > 1e-7:
        raise ValueError(f"{where} has alpha={alpha}, which conflicts with {scheme}.")
    return scheme


def inserts(info: TableInfo) -> int:
    """Returns the number of items that a table has ever taken."""
    return int(info.rate_limiter_info.insert_stats.completed)


def uptime(infos: ServerInfo) -> float:
    """Returns for how many seconds a server has run, from the times of its tables' workers."""
    times = (info.table_worker_time for info in infos.values())
    return max(sum(value for _, value in time.ListFields()) for time in times) / 1000


def _draws_owed(info: TableInfo) -> float:
    limiter = info.rate_limiter_info
    return inserts(info) * limiter.samples_per_insert - limiter.sample_stats.completed


def why_no_sample(info: TableInfo) -> str | None:
    """Returns the reason why a table cannot be sampled now, if there is one."""
    limiter = info.rate_limiter_info
    if info.current_size < limiter.min_size_to_sample:
        return f"the table holds {info.current_size:,} items, needs {limiter.min_size_to_sample:,}"
    if _draws_owed(info) - 1 < limiter.min_diff:
        return "the table's samples-per-insert limiter is waiting for more inserts"
    return None


def why_no_insert(info: TableInfo) -> str | None:
    """Returns the reason why a table takes no item now, if there is one."""
    limiter = info.rate_limiter_info
    filling = info.current_size < limiter.min_size_to_sample
    if not filling and _draws_owed(info) + limiter.samples_per_insert > limiter.max_diff:
        return "the table's samples-per-insert limiter is waiting for more samples"
    return None


def settings(infos: ServerInfo, name: str) -> dict[str, Any]:
    """Returns what a Reverb checkpoint would silently impose on the server that loads it."""
    limiter = infos[name].rate_limiter_info
    return {
        "buffer": "Reverb",
        "tables": sorted(infos),
        "layout": "packed" if layouts.is_packed(infos[name].signature) else "columns",
        "min_size": limiter.min_size_to_sample,
        "samples_per_insert": limiter.samples_per_insert if has_limiter(infos[name]) else None,
    }


def has_limiter(info: TableInfo) -> bool:
    """Returns whether a table holds a ratio of samples to inserts."""
    return bool(info.rate_limiter_info.max_diff < sys.float_info.max)
