"""Prioritized replay and Bayesian DDQN for TF-Agents.

usage: per-tfagents COMMAND [flags]

  train    --gin_file=CONFIG [--root_dir=DIR]           train, or resume the run in DIR
  eval     --root_dir=DIR [--video=FILE]                play the run's best policy
  record   --root_dir=DIR --dataset=ID [--episodes=N]   save its episodes as a Minari dataset
  study    --gin_file=CONFIG --root_dir=DIR --vary=...  train each combination on several seeds
  report   DIR... [--output=FILE] [--table=FILE]        plot runs and print a summary
  serve    --gin_file=CONFIG --root_dir=DIR --port=N    host the replay for many machines
  collect  --gin_file=CONFIG --server_address=HOST:N    act, and write to that replay
  learn    --gin_file=CONFIG --server_address=HOST:N    train on it, and send the weights
"""

from __future__ import annotations

import decimal
import io
import os
import secrets
import signal
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf
from absl import app, flags, logging

from per_tfagents._util import quiet
from per_tfagents.cli import errors
from per_tfagents.experiments import api, console, evaluation, folder, stopping
from per_tfagents.experiments.config import bindings as gin_files
from per_tfagents.experiments.config import experiment as settings
from per_tfagents.experiments.distributed import actor, server
from per_tfagents.experiments.logged import recording
from per_tfagents.experiments.stopping import Stop
from per_tfagents.experiments.study import plan, runner


class _WholeNumberParser(flags.IntegerParser):
    """Reads an integer, also when it is written as gin allows, such as 1e5."""

    def convert(self, argument: int | str) -> int:
        try:
            return super().convert(argument)
        except ValueError:
            try:
                number = decimal.Decimal(argument)
                if number.adjusted() < 30 and number == number.to_integral_value():
                    return int(number)
            except ArithmeticError:
                pass
            raise ValueError("it must be a whole number, such as 100000 or 1e5") from None


def _define_whole_number(name: str, default: int | None, meaning: str, least: int = 1) -> None:
    flags.DEFINE(_WholeNumberParser(lower_bound=least), name, default, meaning)


FLAGS = flags.FLAGS
flags.DEFINE_bool("version", False, "Print the versions of the whole stack, and exit.")
flags.DEFINE_string("root_dir", None, "The run's folder. The default is runs/NAME/seed_N.")
flags.DEFINE_multi_string("gin_file", [], f"A gin file, or one of {gin_files.bundled_names()}.")
flags.DEFINE_multi_string("gin_bindings", [], "A gin binding, such as 'Experiment.n_step=3'.")
flags.DEFINE_alias("gin_param", "gin_bindings")
flags.DEFINE_string("env", None, "Any id that gymnasium.make takes.")
flags.DEFINE_enum("buffer", None, ["auto", "in_graph", "reverb"], "Where the replay is kept.")
_define_whole_number("steps", None, "Environment steps to train for.")
_define_whole_number("checkpoint_every", None, "Environment steps between checkpoints.")
_define_whole_number("seed", None, "The seed. For collect, the default is random.", least=0)
_define_whole_number("episodes", None, "eval, record: the number of episodes.")
flags.DEFINE_string("dataset", None, "A Minari dataset to learn from. record: the new one's id.")
flags.DEFINE_string("video", None, "eval: an .mp4 or .gif to film the first episode into.")
flags.DEFINE_multi_string("vary", [], "study: a setting's values, as 'Experiment.n_step=[1, 3]'.")
_define_whole_number("seeds", 5, "study: how many seeds each combination gets, from --seed on.")
_define_whole_number("jobs", 1, "study: how many runs train at a time.")
flags.DEFINE_string("output", None, "report: the .png, .svg or .pdf to write.")
flags.DEFINE_string("table", None, "report: the .csv or .md to write.")
flags.DEFINE_string("panel", None, "report: the one metric to draw and score, such as eval_return.")
flags.DEFINE_enum("statistic", "mean", ["mean", "iqm"], "report: what the curves show.")
_define_whole_number("port", 8008, "serve: the port to listen on.")
flags.DEFINE_string("interface", None, "serve: the network interface, or all. Default: loopback.")
flags.DEFINE_list("server_address", [], "collect, learn: HOST:PORT of each shard, with commas.")


def _overrides(*names: str) -> dict[str, Any]:
    return {name: FLAGS[name].value for name in names if FLAGS[name].value is not None}


def _experiment(*first_bindings: str) -> settings.Experiment:
    """Parses the config. Without --gin_file, a run goes on with the one in its folder."""
    saved = folder.path_of(FLAGS.root_dir or "") / folder.CONFIG
    files = FLAGS.gin_file or ([str(saved)] if FLAGS.root_dir and saved.exists() else [])
    overrides = _overrides("env", "steps", "checkpoint_every", "seed", "dataset", "buffer")
    return settings.load_config(files, [*first_bindings, *FLAGS.gin_bindings], **overrides)


def _required(name: str) -> Any:
    if not FLAGS[name].value:
        raise ValueError(f"This command needs --{name}.")
    return FLAGS[name].value


def _train(servers: list[str]) -> None:
    api.train(_experiment(), FLAGS.root_dir or None, server_address=servers).close()


def _eval() -> None:
    root = folder.path_of(_required("root_dir"))
    folder.read_stamp(root)
    files = [str(root / folder.CONFIG), *FLAGS.gin_file]
    experiment = settings.read(files, FLAGS.gin_bindings, _overrides("env"), ["Experiment.env"])
    video = folder.path_of(FLAGS.video) if FLAGS.video else None
    returns = evaluation.evaluate(experiment, root, FLAGS.episodes, FLAGS.seed, video)
    print(
        f"Mean return {returns.mean():.1f} (std {returns.std():.1f}) over {len(returns)} episodes."
    )


def _record() -> None:
    root, options = _required("root_dir"), _overrides("episodes", "seed")
    dataset = recording.record_minari_dataset(root, _required("dataset"), **options)
    mean = np.mean([episode.rewards.sum() for episode in dataset.iterate_episodes()])
    print(f"Recorded {dataset.id}: {dataset.total_episodes} episodes, with mean return {mean:.1f}.")


def _study() -> runner.Outcome:
    study = plan.Study(
        _required("root_dir"),
        FLAGS.gin_file,
        FLAGS.gin_bindings,
        vary=FLAGS.vary,
        seeds=FLAGS.seeds,
        first_seed=FLAGS.seed or 0,
        overrides=_overrides("env", "steps", "checkpoint_every", "dataset", "buffer"),
    )
    outcome = runner.run(study, FLAGS.jobs)
    console.say(outcome.summary())
    return outcome


def _report(roots: list[str]) -> None:
    from per_tfagents.experiments import report  # The other commands do without its imports.

    output, table = (folder.path_of(path) if path else None for path in (FLAGS.output, FLAGS.table))
    paths = [folder.path_of(root) for root in roots]
    print(report.make(paths, output, table, FLAGS.panel, FLAGS.statistic))


def _collect() -> Stop:
    experiment = _experiment(f"Experiment.seed = {secrets.randbits(31)}")
    return actor.collect(experiment, _required("server_address"))


_COMMANDS: dict[str, Callable[[], Stop | runner.Outcome | None]] = {
    "train": lambda: _train([]),
    "eval": _eval,
    "record": _record,
    "study": _study,
    "serve": lambda: server.serve(
        _experiment(), _required("root_dir"), FLAGS.port, interface=FLAGS.interface
    ),
    "collect": _collect,
    "learn": lambda: _train(_required("server_address")),
}


def execute(argv: list[str]) -> int:
    """Runs a command whose flags have been parsed, and returns its exit code.

    Args:
        argv: The program's name, the command, and its positional arguments.
    """
    command, *arguments = argv[1:] or [""]
    if command not in (*_COMMANDS, "report") or (arguments and command != "report"):
        problem = f"Unexpected argument {argv[-1]!r}." if command else "Give a command."
        print(f"{problem}\n\n{__doc__}", file=sys.stderr)
        return 2
    try:
        stop = _COMMANDS.get(command, lambda: _report(arguments))()
    except KeyboardInterrupt:
        return 130
    except Exception as error:
        message = errors.one_line(error)
        if message is None or quiet.verbose():
            raise
        print(f"per-tfagents {command}: {message}", file=sys.stderr)
        return 1
    if isinstance(stop, runner.Outcome):
        return stop.exit_code
    return 128 + stop.signal if stop and stop.signal else 0


def _main(argv: list[str]) -> int:
    if not FLAGS["verbosity"].present:
        logging.set_verbosity(logging.WARNING)
    if not quiet.verbose():
        tf.get_logger().setLevel("ERROR")
        logging.get_absl_handler().addFilter(lambda record: "/tensorflow/" not in record.pathname)
    if isinstance(sys.stdout, io.TextIOWrapper):  # A path need not be text that it can encode.
        sys.stdout.reconfigure(errors="backslashreplace")
    # `python -m` looks for modules in the current folder first, and a script does not.
    if os.getcwd() not in sys.path and not getattr(sys.flags, "safe_path", False):
        sys.path.insert(0, os.getcwd())
    stopping.end_process_at_second_signal()
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    return execute(argv)


def _parse_flags(argv: list[str]) -> list[str]:
    if {"-h", "-help", "--help"} & set(argv):
        print(f"{__doc__}{FLAGS.module_help(__name__).replace(__name__, 'flags')}")
        sys.exit(0)
    return app.parse_flags_with_usage(argv)


def run() -> None:
    """Runs the command in `sys.argv`, and exits."""
    app.run(_main, flags_parser=_parse_flags)
