"""`report`, on run folders that the tests write."""

import csv
import itertools
import json
import math
import shutil
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from scipy import stats

from per_tfagents._util import checks
from per_tfagents.experiments import report
from per_tfagents.experiments.report import aggregate, statistics

RELEASED = Path(__file__).parents[1] / "fixtures/version_1"
SCORES = [3.0, 41.0, 12.0, 97.0, 25.0, 18.0, 33.0, 8.0]


@pytest.fixture
def write_run(tmp_path):
    """Writes a run that is evaluated every 100 steps. Each gets the next seed by default."""
    roots = []

    def write(*bindings, returns=(1.0,), name="dqn", seed=None, stamp=None, **metrics):
        seed = len(roots) if seed is None else seed
        roots.append(root := tmp_path / f"runs/{len(roots):02}/run")
        root.mkdir(parents=True)
        facts = {"version": 3, "role": "train", "name": name, "env": "CartPole-v1", "seed": seed}
        (root / "run.json").write_text(json.dumps(facts | (stamp or {})))
        (root / "config.gin").write_text("\n".join([f"Experiment.seed = {seed}", *bindings]))
        records = (
            {"env_steps": 100 * number, "eval_return": value, "seconds": number, **metrics}
            for number, value in enumerate(returns, 1)
        )
        (root / "metrics.jsonl").write_text("".join(json.dumps(each) + "\n" for each in records))
        return root

    return write


def sizes(*roots):
    return {label: len(runs) for label, runs in report.load(roots).groups.items()}


def csv_rows(root, **options):
    report.make([root], table_file=root / "table.csv", **options)
    with (root / "table.csv").open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


@pytest.mark.filterwarnings("ignore:Precision loss")  # SciPy says so of a constant sample.
def test_the_command_writes_scipys_intervals_and_a_pdf_with_truetype_fonts(cli, write_run):
    for score in SCORES:
        write_run("Experiment.n_step = 3", returns=[100.0, score])
    for score in (-5.0, -5.0, -5.0):
        write_run("Experiment.n_step = 10", returns=[score])
    flags = "--output=out/figure.pdf", "--panel=eval_return", "--table=out/results.csv"
    code, output = cli("report", "runs", *flags)
    assert code == 0
    large, small = csv.DictReader(Path("out/results.csv").read_text().splitlines())
    assert (large["group"], large["runs"], large["best"]) == ("n_step=3", "8", "100.0")
    assert (float(large["mean"]), float(large["iqm"])) == (29.625, 22.0)
    interval = stats.ttest_1samp(SCORES, 0).confidence_interval()
    assert (float(large["ci_low"]), float(large["ci_high"])) == pytest.approx(interval)
    # Yuen's test against a constant is the test of one trimmed mean.
    for end in ("iqm_ci_low", "iqm_ci_high"):
        test = stats.ttest_ind(SCORES, [float(large[end])] * 8, trim=0.25, equal_var=False)
        assert test.pvalue == pytest.approx(0.05)
    assert (small["mean"], small["ci_low"], small["iqm_ci_high"]) == ("-5.0", "", "")
    assert "n_step=10: no interval, as all seeds are equal." in output
    assert f"29.6 +- {np.std(SCORES):.1f}" in output
    pdf = Path("out/figure.pdf").read_bytes()
    assert b"/FontFile2" in pdf
    assert b"/Type3" not in pdf


@pytest.mark.parametrize("seeds", [2, 3, 4, 5, 10, 30])
@pytest.mark.parametrize(("statistic", "tolerance"), [("mean", 0.005), ("iqm", 0.025)])
def test_an_interval_covers_the_truth_95_times_in_100(statistic, tolerance, seeds):
    scores = np.random.default_rng(0).normal(7, 3, (40_000, seeds))
    _, low, high = statistics.estimate(scores, statistic)
    assert np.mean((low <= 7) & (high >= 7)) == pytest.approx(0.95, abs=tolerance)


def test_equal_scores_have_no_interval_whatever_their_rounding():
    scores = np.array([[0.1] * 7, [0, 0.1, 0.1, 0.1, 0.1, 0.1, 9]])
    assert np.isnan(statistics.estimate(scores, "mean").low).tolist() == [True, False]
    assert np.isnan(statistics.estimate(scores, "iqm").low).all()


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_score_that_is_not_finite_is_not_trimmed_away(write_run, tmp_path, bad):
    for score in (1.0, 2.0, 3.0, bad):
        write_run(returns=[1.0, 2.0, score])
    (row,) = csv_rows(tmp_path)
    assert (row["runs"], row["mean"], row["iqm"], row["ci_low"]) == ("4", "nan", "nan", "")
    assert "1 run with a score that is not finite" in row["note"]
    figure = report.draw(report.load([tmp_path]), tmp_path / "a.svg", "eval_return")
    np.testing.assert_equal(figure.axes[0].lines[0].get_ydata(), [1, 2, math.nan])
    assert "not finite" in figure.legends[0].get_title().get_text().replace("\n", " ")


def test_a_curve_ends_with_its_shortest_run(write_run, tmp_path):
    config = "Experiment.steps = 400", "Experiment.target_return = 90"
    curves = [0.0, 90.0], [3.0, 30.0, 40.0], [6.0, 0.0, 20.0, 10.0]
    for returns in (*curves, []):
        write_run(*config, returns=returns)
    (row,) = csv_rows(tmp_path)
    assert (row["runs"], row["steps_min"], row["steps_max"]) == ("3", "200", "400")
    assert row["note"] == (
        "1 run ended early at the target return; 1 run left out with no eval_return; "
        "1 run unfinished"
    )
    figure = report.draw(report.load([tmp_path]), tmp_path / "a.png", "eval_return")
    (axes,), (legend,) = figure.axes, figure.legends
    *singles, mean = axes.lines
    assert mean.get_xydata().tolist() == [[100, 3], [200, 40]]
    assert tuple(line.get_ydata().tolist() for line in singles) == curves
    (band,) = axes.collections
    x, y = band.get_paths()[0].vertices.T
    interval = stats.ttest_1samp([90, 30, 0], 0).confidence_interval()
    assert (x.max(), y.min(), y.max()) == pytest.approx((200, *interval))
    assert legend.get_texts()[0].get_text() == "dqn (3 seeds)"
    assert legend.get_window_extent().y1 <= axes.get_tightbbox().y0


def test_evaluations_a_few_steps_apart_make_one_curve(write_run, tmp_path):
    for steps in ([103, 201, 307], [100, 205, 300]):
        records = (json.dumps({"env_steps": s, "eval_return": s, "seconds": 1}) for s in steps)
        (write_run() / "metrics.jsonl").write_text("\n".join(records))
    figure = report.draw(report.load([tmp_path]), tmp_path / "a.svg", "eval_return")
    (line,) = figure.axes[0].lines
    assert line.get_xydata().tolist() == [[103, 103], [201, 201], [300, 300]]


def test_settings_that_are_only_spelt_differently_make_one_group(write_run, tmp_path):
    own = "import not_installed", "not_installed.wrapper.scale = 2"
    write_run(*own, "Experiment.capacity = 2e5", "MlpFeatures.fc_layer_params = (8, 8)")
    write_run(
        *own,
        "WIDTH = 8",
        "per_tfagents.training.runs.experiment.Experiment.capacity = 200000",
        "MlpFeatures.fc_layer_params = [%WIDTH, 8.0]",
        "Experiment.gamma = 0.99",
        "Experiment.agent = @dqn_agent",
        "dqn_agent.features = None",
        "Experiment.checkpoint_every = 7",
    )
    assert sizes(tmp_path) == {"dqn": 2}


MANY = [f"Experiment.{name} = 2" for name in ("capacity", "eval_every", "n_step", "num_envs")]


@pytest.mark.parametrize(
    ("runs", "labels"),
    [
        ([[], ["Experiment.n_step = 3"]], ["n_step=1", "n_step=3"]),
        ([["mine.scale = 2"], []], ["dqn", "mine.scale=2"]),
        ([["mine.size = 2"], ["mine.size = '2'"]], ["mine.size=2", "mine.size='2'"]),
        (
            [["Experiment.n_step = 3", "Experiment.gamma = 0.9"], []],
            ["gamma=0.9, n_step=3", "gamma=0.99, n_step=1"],
        ),
        (
            [["Proportional.epsilon = 0.5", "dqn_agent.epsilon = 0.1"], ["Proportional.alpha=0.6"]],
            ["Proportional.epsilon=0.01", "Proportional.epsilon=0.5"],
        ),
        (
            [
                ["Experiment.agent = @dqn_agent", "dqn_agent.epsilon = 0.3"],
                ["Experiment.agent = @bdqn_agent", "BdqnAgent.refit_period = 3"],
                ["Experiment.agent = @bdqn_agent", "BdqnAgent.refit_period = 4"],
            ],
            [
                "agent=@bdqn_agent, BdqnAgent.refit_period=3",
                "agent=@bdqn_agent, BdqnAgent.refit_period=4",
                "agent=@dqn_agent",
            ],
        ),
    ],
)
def test_labels_show_only_what_differs(write_run, tmp_path, runs, labels):
    for bindings in runs:
        write_run(*bindings)
    assert list(sizes(tmp_path)) == labels


def test_names_roles_and_python_objects_split_groups(write_run):
    plain = write_run()
    assert list(sizes(plain, write_run(*MANY, name="other"))) == ["dqn", "other"]
    assert list(sizes(plain, write_run(stamp={"role": "learn"}))) == ["role=learn", "role=train"]
    own = write_run(stamp={"python_settings": {"Experiment.agent": "make_agent"}})
    assert list(sizes(plain, own)) == ["agent=@dqn_agent", "agent=make_agent"]


def test_folders_are_searched_and_each_run_counts_once(write_run, tmp_path):
    first, _, server = write_run(), write_run(), write_run(stamp={"role": "serve"})
    (first / "superseded").mkdir()
    write_run().rename(first / "superseded/1")
    (first / "loop").symlink_to(tmp_path)
    assert sizes(tmp_path, first, first / "../run", first / "config.gin") == {"dqn": 2}
    with pytest.raises(ValueError, match="server's folder"):
        sizes(first, server)
    with pytest.raises(ValueError, match="missing is not a run folder"):
        sizes(first, tmp_path / "missing")


def test_a_seed_counts_once_by_its_longest_run(write_run, tmp_path, caplog):
    write_run(returns=[9.0], seed=4)
    shutil.copytree(write_run(returns=[9.0, 5.0], seed=4), tmp_path / "runs/copy")
    (row,) = csv_rows(tmp_path)
    assert (row["runs"], row["mean"], row["ci_low"]) == ("1", "5.0", "")
    assert caplog.text.count("also has seed 4") == 2


def test_changed_settings_and_lost_configs_are_warned_of(write_run, tmp_path, caplog):
    root = write_run("Experiment.steps = 200", seed=4)
    (root / "superseded/1").mkdir(parents=True)
    (root / "superseded/1/config.gin").write_text("Experiment.seed = 4\nExperiment.steps = 100")
    sizes(tmp_path)
    assert not caplog.text
    (root / "superseded/1/config.gin").write_text("Experiment.seed = 4\ndqn_agent.epsilon = 0.7")
    write_run("Experiment.steps = 200")
    (write_run("Experiment.steps = 200") / "config.gin").write_text("Experiment.steps = (")
    assert sorted(sizes(tmp_path).values()) == [1, 2]
    for warning in ("changed dqn_agent.epsilon midway", "cannot be read"):
        assert warning in caplog.text


def test_a_panel_is_any_numeric_key(write_run, tmp_path):
    write_run(my_metric=0.25, replay={"beta": 0.5, "priority_histogram": None})
    write_run(my_metric=None)
    (row,) = csv_rows(tmp_path, panel="my_metric")
    assert (row["metric"], row["mean"], row["runs"]) == ("my_metric", "0.25", "1")
    assert "1 run left out with no my_metric" in row["note"]
    assert "0.500 +-" in report.make([tmp_path], panel="beta")
    with pytest.raises(ValueError, match=r"'my_metrik'\. Did you mean 'my_metric'\?"):
        report.make([tmp_path], panel="my_metrik")
    assert checks.suggestion("?", "abcdefghijklmn").endswith("'k', 'l' and 2 more.")


@pytest.mark.parametrize("flag", ["--output=a.jpg", "--table=a.xlsx"])
def test_suffixes_are_checked_first(cli, flag):
    code, output = cli("report", "missing", flag)
    assert code == 1
    assert "suffix of a." in output


def test_any_name_stays_text_in_every_format(write_run, tmp_path):
    risky = ["=1+1", "+a", "-a", "@a", " =a", "1e5", "1-2", "_$x$"]
    ordinary = ["a|b", "n_step=1", 'a,"b"', "a\x01\r\ud800", "a\\x01\\r\\ud800"]
    for name in (*risky, *ordinary):
        write_run(name=name, returns=[-2.5])
    shown = [*ordinary[:3], r"a\x01\r\ud800", r"a\x01\r\ud800 #2"]
    rows = csv_rows(tmp_path)
    assert [row["group"] for row in rows] == [*(f"'{name}" for name in risky), *shown]
    assert {row["mean"] for row in rows} == {"-2.5"}
    report.make([tmp_path], table_file=tmp_path / "table.md")
    assert r"| a\|b | 1 | -2.50 |" in " ".join((tmp_path / "table.md").read_text().split())
    (legend,) = report.draw(report.load([tmp_path]), tmp_path / "a.svg", "eval_return").legends
    assert [each.get_text() for each in legend.get_texts()] == [
        f"{name} (1 seed)" for name in (*risky, *shown)
    ]
    assert len({(line.get_color(), line.get_ls()) for line in legend.get_lines()}) == len(rows)
    ElementTree.parse(tmp_path / "a.svg")


def test_released_folders_give_an_overview(cli):
    code, output = cli("report", RELEASED, "--output=all.png")
    assert code == 0
    assert "pendulum_sac_per, env='Pendulum-v1'" in output
    assert Path("all.png").read_bytes().startswith(b"\x89PNG")


def test_arms_are_combined_over_tasks_whatever_their_units(cli, write_run, caplog):
    scores = {"'A-v0'": ([4, 6, 8, 10], [2, 3, 4, 5]), "'B-v0'": ([-600, 0], [-700, -300])}
    for (env, arms), worst in zip(scores.items(), (0, -1000), strict=True):
        for name, finals in zip(("mine", "theirs"), arms, strict=True):
            for final in finals:  # The default recipe differs between tasks too.
                bindings = f"Experiment.env = {env}", f"Experiment.n_step = {len(finals)}"
                write_run(*bindings, returns=[worst, final], name=name)
    write_run("Experiment.env = 'C-v0'", name="mine")
    code, output = cli("report", "runs", "--aggregate", "--table=t.csv", "--output=arms.svg")
    assert code == 0, output
    assert "'C-v0' is left out, as it has no run of theirs" in caplog.text
    with Path("t.csv").open(newline="") as file:
        mine, theirs, better = csv.DictReader(file)
    expected = [0.4, 0.6, 0.8, 1, 0.4, 0.4, 1, 1], [0.2, 0.3, 0.4, 0.5, 0.3, 0.3, 0.7, 0.7]
    for row, doubled in zip((mine, theirs), expected, strict=True):
        assert float(row["value"]) == pytest.approx(stats.trim_mean(doubled, 0.25))
        assert float(row["ci_low"]) < float(row["value"]) < float(row["ci_high"])
    chances = [stats.mannwhitneyu(x, y).statistic / len(x) / len(y) for x, y in scores.values()]
    assert (better["arm"], better["than"]) == ("mine", "theirs")
    assert float(better["value"]) == pytest.approx(np.mean(chances))
    assert "on 2 tasks" in output
    ElementTree.parse("arms.svg")
    np.testing.assert_allclose(
        aggregate.profile([np.array([0.4, 0.6, 0.8, 1]), np.array([0.4, 1])], np.array([0.5])),
        0.625,
    )


def test_varied_values_serve_as_arms_also_where_a_task_lacks_one(write_run, tmp_path):
    for env, n_step in [*itertools.product("AB", (1, 3)), ("C", 1)]:
        write_run(f"Experiment.env = '{env}'", f"Experiment.n_step = {n_step}", returns=[0, n_step])
    scores = aggregate.normalized(report.load([tmp_path / "runs"]), "eval_return")
    assert scores.ranges == {"'A'": (0, 3), "'B'": (0, 3)}
    assert {arm: np.ravel(x).tolist() for arm, x in scores.arms.items()} == {
        "n_step=1": [1 / 3, 1 / 3],
        "n_step=3": [1, 1],
    }


@pytest.mark.parametrize("shape", [(1, 2), (2, 3), (8, 3)])
def test_the_aggregate_interval_holds_the_truth_with_few_seeds(shape):
    studies = np.random.default_rng(0).normal(0.5, 0.01, (400, *shape))
    ends = [aggregate.with_interval(aggregate.interquartile_mean, [*x])[1:] for x in studies]
    assert 0.91 < np.mean([low < 0.5 < high for low, high in ends]) < 0.99
