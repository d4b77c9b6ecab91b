"""The scores and intervals behind the study of schemes in docs/schemes.md."""

import numpy as np
from scipy import stats

from benchmarks.reproductions import scheme_scores


def test_at_equal_time_a_run_counts_its_latest_evaluation():
    returns = np.tile(np.arange(1.0, 21), (3, 1))
    seconds = returns * [[1], [4], [0.5]]  # On time, four times as slow, and twice as fast.
    on_time, slow, fast = scheme_scores.by_time(returns, seconds, budget=20, floor=-7)
    np.testing.assert_array_equal(on_time, returns[0])
    np.testing.assert_array_equal(slow, [-7] * 3 + [1] * 4 + [2] * 4 + [3] * 4 + [4] * 4 + [5])
    np.testing.assert_array_equal(fast, [*range(2, 21, 2)] + [20] * 10)
    assert (scheme_scores.whole_run(on_time), scheme_scores.last_fifth(on_time)) == (10.5, 18.5)


def test_the_gain_on_one_task_has_welchs_interval():
    scores, baseline = np.array([3.0, 9, 4, 8, 7]), np.array([1.0, 2, 2])
    expected = stats.ttest_ind(scores, baseline, equal_var=False).confidence_interval()
    gain, *interval = scheme_scores.mean_gain([scores], [baseline])
    np.testing.assert_allclose([gain, *interval], [6.2 - 5 / 3, *expected])


def test_the_interval_over_tasks_covers_the_true_gain_95_times_in_100():
    random, gains, spreads = np.random.default_rng(0), [0, 1, 2, 5], [1, 1, 3, 10]
    covered = []
    for _ in range(2000):
        scores, baselines = (random.normal(mean, spreads, (5, 4)).T for mean in (gains, 0))
        _, low, high = scheme_scores.mean_gain(list(scores), list(baselines))
        covered.append(low <= 2 <= high)
    assert 0.935 < np.mean(covered) < 0.97
