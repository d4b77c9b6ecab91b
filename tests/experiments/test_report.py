"""`report`, on run folders that the tests write."""

import csv
import json
import math
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

from per_tfagents._util import names
from per_tfagents.experiments import report
from per_tfagents.experiments.report import curves, statistics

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
        facts = {"version": 1, "role": "train", "name": name, "env": "CartPole-v1", "seed": seed}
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
    return {group.label: len(group.runs) for group in report.load(roots)}


def csv_rows(root, **options):
    report.make([root], table_file=root / "table.csv", **options)
    with (root / "table.csv").open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_the_command_writes_scipys_intervals_and_a_pdf_with_truetype_fonts(cli, write_run):
    for score in SCORES:
        write_run("Experiment.n_step = 3", returns=[100.0, score])
    for score in (-5.0, -7.0):
        write_run("Experiment.n_step = 10", returns=[score])
    flags = "--output=out/figure.pdf", "--panel=eval_return", "--table=out/results.csv"
    code, output = cli("report", "runs", *flags)
    assert code == 0
    large, small = csv.DictReader(Path("out/results.csv").read_text().splitlines())
    assert (large["group"], large["runs"], large["best"]) == ("n_step=3", "8", "100.0")
    assert (float(large["mean"]), float(large["iqm"])) == (29.625, 22.0)

    def iqm(scores, axis):
        return stats.trim_mean(scores, 0.25, axis=axis)

    np.random.seed(1)  # SciPy draws from this, in every version, if it is given no generator.
    for prefix, function in (("", np.mean), ("iqm_", iqm)):
        expected = stats.bootstrap((SCORES,), function, n_resamples=100_000, method="percentile")
        found = [float(large[f"{prefix}ci_{end}"]) for end in ("low", "high")]
        assert found == pytest.approx(list(expected.confidence_interval), rel=0.05)
    assert (small["mean"], small["ci_low"], small["iqm_ci_high"]) == ("-6.0", "", "")
    assert "n_step=10: too few runs for an interval" in output
    assert f"29.6 +- {np.std(SCORES):.1f}" in output
    pdf = Path("out/figure.pdf").read_bytes()
    assert b"/FontFile2" in pdf
    assert b"/Type3" not in pdf


def test_an_interval_repeats_in_any_order_and_at_each_step_of_a_curve():
    one = statistics.estimate(np.array(SCORES), "iqm")
    many = statistics.estimate(np.array([SCORES[::-1], [7.0] * 8]), "iqm")
    np.testing.assert_allclose(np.transpose(many), [one, [7, 7, 7]])


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_score_that_is_not_finite_is_not_trimmed_away(write_run, tmp_path, bad):
    for score in (1.0, 2.0, 3.0, bad):
        write_run(returns=[1.0, 2.0, score])
    (row,) = csv_rows(tmp_path)
    assert (row["runs"], row["mean"], row["iqm"], row["ci_low"]) == ("4", "nan", "nan", "")
    assert "1 run with a score that is not finite" in row["note"]
    figure = report.draw(report.load([tmp_path]), tmp_path / "a.svg", "eval_return")
    np.testing.assert_equal(figure.axes[0].lines[0].get_ydata(), [1, 2, math.nan])
    assert "not finite" in figure.texts[0].get_text()


def test_runs_of_unequal_length_are_marked_and_never_drawn_past_their_ends(write_run, tmp_path):
    config = "Experiment.steps = 400", "Experiment.target_return = 90"
    for returns in ([0.0, 90.0], [3.0, 30.0, 40.0], [6.0, 0.0, 20.0, 10.0], []):
        write_run(*config, returns=returns)
    (row,) = csv_rows(tmp_path)
    assert (row["runs"], row["steps_min"], row["steps_max"]) == ("3", "200", "400")
    assert row["note"] == (
        "1 run ended early at the target return; 1 run unfinished; "
        "1 run left out with no evaluation yet"
    )
    figure = report.draw(report.load([tmp_path]), tmp_path / "a.png", "eval_return")
    (axes,), (legend,) = figure.axes, figure.legends
    drawn = [(line.get_linestyle(), line.get_xydata().tolist()) for line in axes.lines]
    assert drawn == [
        ("-", [[100, 3], [200, 40]]),
        ("None", [[200, 40]]),
        ("--", [[200, 15], [300, 30]]),
        ("None", [[300, 30]]),
        ("--", [[300, 20], [400, 10]]),
    ]
    (band,) = axes.collections
    assert band.get_paths()[0].vertices[:, 0].max() == 200
    assert legend.get_texts()[0].get_text() == "dqn (3 of 4 runs)"
    note = " ".join(figure.texts[0].get_text().split())
    assert "95% percentile bootstrap" in note
    assert "Dotted" in note
    assert legend.get_window_extent().y1 <= axes.get_tightbbox().y0


@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        ([[100, 200, 300], [200, 300]], [(100, 200, False), (200, 300, True)]),
        ([[103, 201, 307], [100, 205, 300]], [(103, 300, True)]),
        ([[100], [100]], [(100, 100, True)]),
        ([[100], [100, 200]], [(100, 100, True), (100, 200, False)]),
        ([[100, 200], [300, 400]], [(100, 200, False), (300, 400, False)]),
    ],
)
def test_a_run_counts_only_between_its_first_and_last_evaluations(steps, expected):
    segments = curves.segments([np.array([each, each], float) for each in steps], "mean")
    assert [(s.steps[0], s.steps[-1], s.is_complete) for s in segments] == expected
    for segment in segments:
        np.testing.assert_allclose(segment.estimate.value, segment.steps)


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
        ([["mine.scale = 2"], []], ["dqn", "scale=2"]),
        ([["mine.size = 2"], ["mine.size = '2'"]], ["size=2", "size='2'"]),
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
                "agent=bdqn_agent, refit_period=3",
                "agent=bdqn_agent, refit_period=4",
                "agent=dqn_agent",
            ],
        ),
        (
            [[*MANY, "Experiment.steps = 2"], []],
            ["capacity=2 and 4 more", "capacity=100000 and 4 more"],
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
    assert list(sizes(plain, own)) == ["agent=dqn_agent", "agent=make_agent"]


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


def test_shared_seeds_changed_settings_and_lost_configs_are_warned_of(write_run, tmp_path, caplog):
    root = write_run("Experiment.steps = 200", seed=4)
    (root / "superseded/1").mkdir(parents=True)
    (root / "superseded/1/config.gin").write_text("Experiment.seed = 4\nExperiment.steps = 100")
    sizes(tmp_path)
    assert not caplog.text
    (root / "superseded/1/config.gin").write_text("Experiment.seed = 4\ndqn_agent.epsilon = 0.7")
    write_run("Experiment.steps = 200", seed=4)
    (write_run("Experiment.steps = 200") / "config.gin").write_text("Experiment.steps = (")
    assert sorted(sizes(tmp_path).values()) == [1, 2]
    for warning in ("changed dqn_agent.epsilon midway", "share seed 4", "cannot be read"):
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
    assert names.suggestion("?", "abcdefghijklmn").endswith("'k', 'l' and 2 more.")


@pytest.mark.parametrize("flag", ["--output=a.jpg", "--table=a.xlsx"])
def test_suffixes_are_checked_first(cli, flag):
    code, output = cli("report", "missing", flag)
    assert code == 1
    assert "must end in one of" in output


def test_names_stay_text_in_a_spreadsheet_and_in_markdown(write_run, tmp_path):
    risky = [
        "=1+1",
        "+a",
        "-a",
        "@a",
        "\ta",
        "\ra",
        " =a",
        "1e5",
        "1-2",
        "007",
        "5%",
        "MAR1",
        "TRUE",
    ]
    ordinary = ["a|b", "c51", "e2", "2x", "march", "n_step=1", 'a,"b"', "_$x$"]
    for name in (*risky, *ordinary):
        write_run(name=name, returns=[-2.5])
    rows = csv_rows(tmp_path)
    assert [row["group"] for row in rows] == [*(f"'{name}" for name in risky), *ordinary]
    assert {row["mean"] for row in rows} == {"-2.5"}
    groups = report.load([tmp_path])
    report.write_table(groups, tmp_path / "table.md")
    assert "\n| a\\|b | 1 | -2.50 |" in (tmp_path / "table.md").read_text()
    (legend,) = report.draw(groups, tmp_path / "a.svg", "eval_return").legends
    assert legend.get_texts()[-1].get_text() == r"_\$x\$ (1 run, too few for a band)"
    assert len({line.get_color() for line in legend.get_lines()}) == len(groups)


def test_released_folders_give_an_overview(cli):
    code, output = cli("report", RELEASED, "--output=all.png")
    assert code == 0
    assert "pendulum_sac_per, env=Pendulum-v1" in output
    assert Path("all.png").read_bytes().startswith(b"\x89PNG")
