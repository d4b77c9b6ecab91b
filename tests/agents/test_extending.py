"""Runs each block of docs/extending.md on its own."""

import re
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from tf_agents.trajectories import time_step as ts

import per_tfagents as per
from tests.episodes import priorities

PAGE = Path(__file__).parents[2] / "docs/extending.md"
SCHEME, SIGNALS, AGENT, RULE = re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)


def run(block):
    assert len(block.splitlines()) < 40
    assert not re.search(r"per_tfagents\.|from per_tfagents", block)
    scope = {}
    exec(block, scope)
    return scope


def test_the_scheme_sets_priorities_and_its_state_is_saved_and_reset(tmp_path):
    scope = run(SCHEME)
    replay, largest = scope["replay"], scope["scheme"].largest
    np.testing.assert_allclose(priorities(replay), [0.26, 0.51, 0.76, 1.01])
    replay.save(tmp_path)
    replay.clear()
    assert largest == 1
    replay.restore(tmp_path)
    assert largest == 40


def test_the_scheme_with_a_signal_fades():
    np.testing.assert_allclose(priorities(run(SIGNALS)["replay"]), [0.7])


def test_the_agent_learns_the_unskewed_mean_and_gives_errors_without_training():
    scope = run(AGENT)
    agent = scope["agent"]
    mean = agent.mean.numpy()
    assert mean == pytest.approx(0.1, abs=0.025)  # Without weights it is 0.2.
    errors = per.adapter_for(agent).td_errors(agent, scope["items"])
    np.testing.assert_allclose(errors, -mean)
    assert agent.mean == mean


def test_the_rule_explores_as_its_formula_says():
    agent = run(RULE)["agent"]
    assert agent.train_step_counter >= 8
    state = tf.constant([[1.0, 2.0, -1.0, 2.0]])
    (mean,), (std,), *_ = agent.action_statistics(state)
    gumbel = np.random.default_rng(0).gumbel(size=(100_000, 2))
    expected = np.argmax(mean + std * gumbel, 1).mean()
    step = agent.collect_policy.action(ts.restart(tf.tile(state, [4000, 1]), batch_size=4000))
    assert 0.1 < expected < 0.9
    assert np.mean(step.action) == pytest.approx(expected, abs=0.04)
