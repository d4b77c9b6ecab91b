"""The scores and intervals behind the study of schemes."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from benchmarks.reproductions import priorities_report as report


def runs(**tasks):
    return pd.DataFrame([{"task": task, "score": x} for task, xs in tasks.items() for x in xs])


def test_a_run_is_scored_on_its_tasks_scale():
    row = report.scored({"task": "mountain_car", "curve": [-200] * 15 + [-100] * 5})
    assert (row["score"], row["end"], row["steps"]) == (0.25, 1.0, 0.8)
    assert report.scored({"task": "mountain_car", "curve": [-150] * 20})["steps"] == 1


def test_on_one_task_the_interval_is_welchs():
    arm, baseline = [0.9, 0.5, 0.7, 0.8], [0.2, 0.25, 0.3]
    mean, radius = report.gain(runs(a=arm), runs(a=baseline, other=[5, 6]))
    expected = stats.ttest_ind(arm, baseline, equal_var=False).confidence_interval()
    assert (mean - radius, mean + radius) == pytest.approx(expected)


def test_the_interval_over_unlike_tasks_holds_the_true_gain_95_times_in_100():
    random, hits = np.random.default_rng(0), []
    for _ in range(300):
        arm = runs(a=random.normal(0.3, 0.02, 4), b=random.normal(0.9, 0.3, 4))
        baseline = runs(a=random.normal(0.3, 0.02, 4), b=random.normal(0.7, 0.3, 4))
        mean, radius = report.gain(arm, baseline)
        hits.append(abs(mean - 0.1) < radius)
    assert 0.92 < np.mean(hits) < 0.985
