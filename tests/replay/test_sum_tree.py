import functools

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from per_tfagents.replay.in_graph.sum_tree import MinTree, SumTree


@functools.cache
def trees(capacity, jit_compile):
    sums, mins = SumTree(capacity), MinTree(capacity)

    @tf.function(jit_compile=jit_compile)
    def update(slots, masses):
        sums.update(slots, masses)
        mins.update(slots, masses)

    return sums, mins, update, tf.function(sums.find, jit_compile=jit_compile)


@pytest.mark.parametrize("jit_compile", [False, True])
@pytest.mark.parametrize("capacity", [1, 3, 1000])
@given(seed=st.integers(0, 2**32 - 1), writes=st.floats(0.1, 2.5))
def test_the_tree_matches_a_naive_oracle(capacity, jit_compile, seed, writes):
    """Whole-number masses add up exactly, so even targets on a boundary must agree."""
    sums, mins, update, find = trees(capacity, jit_compile)
    random, oracle = np.random.default_rng(seed), np.zeros(capacity)
    sums.rebuild(tf.constant(oracle))
    mins.rebuild(tf.constant(oracle))
    for start in range(0, int(writes * capacity) + 1, 8):  # Partly filled, or wrapped.
        slots = np.append(start + np.arange(8), random.integers(0, start + 8, 4)) % capacity
        masses = random.integers(0, 4, 12).astype(float)
        masses[-1] += 1
        update(tf.constant(slots, tf.int32), tf.constant(masses))
        oracle[slots] = masses
    assert (sums.root(), mins.root()) == (oracle.sum(), oracle.min())
    targets = np.append(random.integers(0, 2 * oracle.sum(), 62) / 2, [0, oracle.sum() - 0.5])
    expected = np.searchsorted(np.cumsum(oracle), targets, side="right")
    for count in (64, 4):  # More draws than a level has parents, and fewer.
        np.testing.assert_array_equal(find(tf.constant(targets[-count:])), expected[-count:])


@given(seed=st.integers(0, 2**32 - 1))
def test_rounding_never_finds_a_slot_without_mass(seed):
    sums, _, _, find = trees(1000, True)
    random = np.random.default_rng(seed)
    masses = np.where(random.random(1000) < 0.03, 10 ** random.uniform(-12, 12, 1000), 0)
    sums.rebuild(tf.constant(masses))
    edges = random.choice(np.cumsum(masses), 31)
    targets = np.concatenate([edges, np.nextafter(edges, 0), [sums.root(), 2 * sums.root()]])
    for part in (targets, *targets.reshape(-1, 4)):
        assert (masses[find(tf.constant(part))] > 0).all()


def test_error_does_not_build_up():
    sums, _, update, _ = trees(1000, True)
    sums.rebuild(tf.zeros(1000, tf.float64))
    for mass in (1e15, 0.1, 1e-15):
        update(tf.range(12) * 80, tf.constant(mass, tf.float64, [12]))
    assert float(sums.root()) == pytest.approx(12e-15, rel=1e-12, abs=0)
