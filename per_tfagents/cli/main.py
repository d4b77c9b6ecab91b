"""Prioritized replay and Bayesian DDQN for TF-Agents.

usage: per-tfagents COMMAND [flags]

  train    --gin_file=CONFIG [--root_dir=DIR]           train, or resume the run in DIR
  eval     --root_dir=DIR [--video=FILE]                play the run's best policy
  report   RUN_DIR... --output=FILE                     plot runs and print a summary
  serve    --gin_file=CONFIG --root_dir=DIR --port=N    host the replay for many machines
  collect  --gin_file=CONFIG --server_address=HOST:N    act, and write to that replay
  learn    --gin_file=CONFIG --server_address=HOST:N    train on it, and send the weights
"""

from __future__ import annotations

import secrets
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gin
import tensorflow as tf
from absl import app, flags, logging

from per_tfagents._util import quiet
from per_tfagents.experiments import distributed, evaluation, folder, gin_files, loop, report
from per_tfagents.experiments.experiment import Experiment
from per_tfagents.experiments.stopping import Stop

FLAGS = flags.FLAGS
flags.DEFINE_string("root_dir", None, "The run's folder. The default is runs/CONFIG/seed_N.")
flags.DEFINE_multi_string("gin_file", [], f"A gin file, or one of {gin_files.bundled_names()}.")
flags.DEFINE_multi_string("gin_bindings", [], "A gin binding, such as 'Experiment.n_step=3'.")
flags.DEFINE_alias("gin_param", "gin_bindings")
flags.DEFINE_string("env", None, "Any id that gymnasium.make takes.")
flags.DEFINE_integer("steps", None, "Environment steps to train for.", lower_bound=1)
flags.DEFINE_integer(
    "checkpoint_every", None, "Environment steps between checkpoints.", lower_bound=1
)
flags.DEFINE_integer("seed", None, "The seed. For collect, the default is random.", lower_bound=0)
flags.DEFINE_integer("episodes", None, "eval: the number of episodes.", lower_bound=1)
flags.DEFINE_string("video", None, "eval: an .mp4 or .gif to film the first episode into.")
flags.DEFINE_string("output", None, "report: the .png, .svg or .pdf to write.")
flags.DEFINE_integer("port", 8008, "serve: the port to listen on.")
flags.DEFINE_list("server_address", [], "collect, learn: HOST:PORT of each shard, with commas.")

_USER_ERRORS = (ValueError, TypeError, OSError, ImportError, RuntimeError, FloatingPointError)


def _experiment(**defaults: object) -> Experiment:
    """Parses the config. Without --gin_file, a run goes on with the one in its folder."""
    files = FLAGS.gin_file
    if not files:
        saved = Path(FLAGS.root_dir or "").expanduser() / folder.CONFIG
        files = [str(saved) if FLAGS.root_dir and saved.exists() else "cartpole_per"]
    gin_files.parse(files)
    for name, value in defaults.items():
        gin.bind_parameter(f"Experiment.{name}", value)
    gin_files.parse([], FLAGS.gin_bindings)
    for name in ("env", "steps", "checkpoint_every", "seed"):
        if FLAGS[name].value is not None:
            gin.bind_parameter(f"Experiment.{name}", FLAGS[name].value)
    if not gin.get_bindings(Experiment, resolve_references=False).get("name"):
        gin.bind_parameter("Experiment.name", "+".join(Path(file).stem for file in files))
    return Experiment()


def _required(name: str) -> Any:
    if not FLAGS[name].value:
        raise ValueError(f"This command needs --{name}.")
    return FLAGS[name].value


def _train(servers: list[str]) -> Stop:
    experiment = _experiment()
    root = FLAGS.root_dir or f"runs/{experiment.name}/seed_{experiment.seed}"
    with loop.Run(experiment, root, servers) as run:
        print(f"Training on {experiment.env} in {root}.", flush=True)
        run.train()
    if run.reached_target():
        print(f"Reached the target return at {run.metrics[-1]['env_steps']:,} steps.")
    return run.stop


def _eval() -> None:
    root = Path(_required("root_dir")).expanduser()
    folder.read_stamp(root)
    gin_files.parse([str(root / folder.CONFIG), *FLAGS.gin_file], FLAGS.gin_bindings)
    experiment = Experiment(**({"env": FLAGS.env} if FLAGS.env else {}))
    video = Path(FLAGS.video) if FLAGS.video else None
    returns = evaluation.evaluate(experiment, root, FLAGS.episodes, FLAGS.seed, video)
    print(
        f"Mean return {returns.mean():.1f} (std {returns.std():.1f}) over {len(returns)} episodes."
    )


def _report(roots: list[str]) -> None:
    if not roots:
        raise ValueError("report needs at least one run folder.")
    groups = report.load([Path(root) for root in roots])
    if FLAGS.output:
        report.draw(groups, Path(FLAGS.output))
    print(report.table(groups))


def _servers() -> list[str]:
    return list(_required("server_address"))


_COMMANDS: dict[str, Callable[[], Stop | None]] = {
    "train": lambda: _train([]),
    "eval": _eval,
    "serve": lambda: distributed.serve(_experiment(), _required("root_dir"), FLAGS.port),
    "collect": lambda: distributed.collect(_experiment(seed=secrets.randbits(31)), _servers()),
    "learn": lambda: _train(_servers()),
}


def _main(argv: list[str]) -> int:
    command, *arguments = argv[1:] or [""]
    if not FLAGS["verbosity"].present:
        logging.set_verbosity(logging.WARNING)
    if not quiet.verbose():
        tf.get_logger().setLevel("ERROR")
        logging.get_absl_handler().addFilter(lambda record: "/tensorflow/" not in record.pathname)
    if command not in (*_COMMANDS, "report") or (arguments and command != "report"):
        problem = f"Unexpected argument {argv[-1]!r}." if command else "Give a command."
        print(f"{problem}\n\n{__doc__}", file=sys.stderr)
        return 2
    try:
        stop = _COMMANDS.get(command, lambda: _report(arguments))()
    except KeyboardInterrupt:
        return 130
    except _USER_ERRORS as error:
        if quiet.verbose():
            raise
        print(f"per-tfagents {command}: {error}", file=sys.stderr)
        return 1
    return 128 + stop.signal if stop and stop.signal else 0


def _parse_flags(argv: list[str]) -> list[str]:
    if {"-h", "-help", "--help"} & set(argv):
        print(f"{__doc__}{FLAGS.module_help(__name__).replace(__name__, 'flags')}")
        sys.exit(0)
    return app.parse_flags_with_usage(argv)


def run() -> None:
    app.run(_main, flags_parser=_parse_flags)
