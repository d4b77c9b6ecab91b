"""The `per-tfagents` command: flags in, calls out."""

from __future__ import annotations

import argparse
import contextlib
import decimal
import functools
import io
import os
import re
import secrets
import signal
import sys
import traceback
from argparse import Namespace
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf
from absl import app, flags, logging
from absl.flags import argparse_flags

from per_tfagents._util import console, quiet
from per_tfagents.experiments import api, folder, stopping
from per_tfagents.experiments.config import bindings
from per_tfagents.experiments.config import experiment as settings
from per_tfagents.experiments.distributed import actor, server
from per_tfagents.experiments.logged import recording
from per_tfagents.experiments.study import plan, runner


def _count(text: str, least: int = 1) -> int:
    """Reads a whole number, also when it is written as gin allows, such as 1e5."""
    with contextlib.suppress(ArithmeticError):
        number = decimal.Decimal(text)
        if least <= number < 1e30 and number == number.to_integral_value():
            return int(number)
    raise argparse.ArgumentTypeError(f"{text!r} is no whole number from {least} on, such as 1e5")


def _text(text: str) -> str:
    if not text:
        raise argparse.ArgumentTypeError("it is empty")
    return text


_REPEATED = {"action": "append", "default": []}
_FLAGS: dict[str, dict[str, Any]] = {
    "root_dir": {"type": _text, "help": "The folder. For train, the default is runs/NAME/seed_N."},
    "gin_file": {**_REPEATED, "help": f"A gin file, or one of {bindings.bundled_names()}."},
    "gin_bindings": {**_REPEATED, "help": "A gin binding, such as 'Experiment.n_step=3'."},
    "env": {"help": "Any id that gymnasium.make takes."},
    "steps": {"type": _count, "help": "Environment steps to train for."},
    "checkpoint_every": {"type": _count, "help": "Environment steps between checkpoints."},
    "seed": {"type": functools.partial(_count, least=0), "help": "The seed, or the first one."},
    "dataset": {"type": _text, "help": "The id of a Minari dataset."},
    "buffer": {"choices": ["auto", "in_graph", "reverb"], "help": "Where the replay is kept."},
    "episodes": {"type": _count, "help": "The number of episodes."},
    "video": {"type": folder.path_of, "help": "An .mp4 or .gif to film the first episode into."},
    "vary": {**_REPEATED, "help": "A setting's values, such as 'Experiment.n_step=[1, 3]'."},
    "arms": {"type": flags.ListParser().parse, "default": [], "help": "Configs, with commas."},
    "seeds": {"type": _count, "default": 5, "help": "How many seeds each combination gets (5)."},
    "jobs": {"type": _count, "default": 1, "help": "How many runs train at a time (1)."},
    "output": {"type": folder.path_of, "help": "The .png, .svg or .pdf to write."},
    "table": {"type": folder.path_of, "help": "The .csv or .md to write."},
    "panel": {"help": "The one metric to draw and score, such as eval_return."},
    "statistic": {"choices": ["mean", "iqm"], "default": "mean", "help": "What the curves show."},
    "aggregate": {"action": "store_true", "help": "Combine each arm's scores on all tasks."},
    "port": {"type": _count, "default": 8008, "help": "The port to listen on (8008)."},
    "interface": {"help": "The network interface to listen on, or all. The default is loopback."},
    "server_address": {
        "type": lambda text: flags.ListParser().parse(_text(text)),
        "help": "HOST:PORT of each shard, with commas.",
    },
}
_SETTINGS = "env", "steps", "checkpoint_every", "seed", "dataset", "buffer"
_CONFIG = "gin_file", "gin_bindings", *_SETTINGS


def _given(args: Namespace, *names: str) -> dict[str, Any]:
    return {name: value for name in names if (value := getattr(args, name)) is not None}


def _experiment(args: Namespace, root_dir: str | None, *first: str) -> settings.Experiment:
    """Reads the config. Without --gin_file, a run goes on with the one in its folder."""
    saved = folder.path_of(root_dir or "") / folder.CONFIG
    files = args.gin_file or ([str(saved)] if root_dir and saved.exists() else [])
    return settings.load_config(files, [*first, *args.gin_bindings], **_given(args, *_SETTINGS))


def _train(args: Namespace) -> None:
    servers = getattr(args, "server_address", ())
    api.train(_experiment(args, args.root_dir), args.root_dir, server_address=servers).close()


def _eval(args: Namespace) -> None:
    root = folder.path_of(args.root_dir)
    folder.read_stamp(root)
    files = [str(root / folder.CONFIG), *args.gin_file]
    experiment = settings.read(files, args.gin_bindings, _given(args, "env"), ["Experiment.env"])
    returns = api.evaluate(experiment, root, args.episodes, args.seed, args.video)
    print(
        f"Mean return {returns.mean():.1f} (std {returns.std():.1f}) over {len(returns)} episodes."
    )


def _record(args: Namespace) -> None:
    options = _given(args, "episodes", "seed")
    dataset = recording.record_minari_dataset(args.root_dir, args.dataset, **options)
    mean = np.mean([episode.rewards.sum() for episode in dataset.iterate_episodes()])
    print(f"Recorded {dataset.id}: {dataset.total_episodes} episodes, with mean return {mean:.1f}.")


def _study(args: Namespace) -> int:
    shared = _given(args, *_SETTINGS)
    seeds = args.seeds, shared.pop("seed", 0)
    config = args.gin_file, args.gin_bindings
    study = plan.Study(args.root_dir, *config, args.vary, *seeds, shared, args.arms)
    outcome = runner.run(study, args.jobs)
    console.say(outcome.summary())
    return outcome.exit_code


def _report(args: Namespace) -> None:
    from per_tfagents.experiments import report  # The other commands do without its imports.

    shown = args.panel, args.statistic, args.aggregate
    print(report.make(args.folders, args.output, args.table, *shown))


def _inspect(args: Namespace) -> None:
    print(api.inspect_run(args.folder, args.output))


def _serve(args: Namespace) -> int:
    experiment = _experiment(args, args.root_dir)
    return _code(server.serve(experiment, args.root_dir, args.port, interface=args.interface))


def _collect(args: Namespace) -> int:
    experiment = _experiment(args, None, f"Experiment.seed = {secrets.randbits(31)}")
    return _code(actor.collect(experiment, args.server_address))


def _code(stop: stopping.Stop) -> int:
    return 128 + stop.signal if stop.signal else 0


def parse(argv: list[str]) -> Namespace:
    """Reads a command line. It exits with code 2 at a flag that the command does not have."""
    options: dict[str, Any] = {"allow_abbrev": False, "conflict_handler": "resolve"}
    parser = argparse_flags.ArgumentParser(
        prog="per-tfagents",
        description="Prioritized replay and Bayesian DDQN for TF-Agents.",
        epilog="COMMAND --help lists a command's flags, and --version the stack's versions.",
        **options,
    )
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)

    def add(name: str, call: Callable[[Namespace], int | None], job: str, *names: str) -> Any:
        """Adds a command. It needs those of its flags that end in "!"."""
        command = commands.add_parser(name, help=job, description=job, **options)
        command.set_defaults(call=call)
        for marked in names:
            flag = marked.removesuffix("!")
            alias = ["--gin_param"] if flag == "gin_bindings" else []
            command.add_argument(f"--{flag}", *alias, required=flag != marked, **_FLAGS[flag])
        return command

    played, remote = ("root_dir!", "episodes", "seed"), ("server_address!", *_CONFIG)
    varied = "vary", "arms", "seeds", "jobs"
    shown = "output", "table", "panel", "statistic", "aggregate"
    add("train", _train, "Train, or resume a run.", "root_dir", *_CONFIG)
    add("eval", _eval, "Play a run's best policy.", *played, "video", *_CONFIG[:2], "env")
    add("record", _record, "Save that policy's episodes as a dataset.", *played, "dataset!")
    add("study", _study, "Train each combination on several seeds.", "root_dir!", *varied, *_CONFIG)
    report = add("report", _report, "Plot runs, and print a summary.", *shown)
    report.add_argument("folders", nargs="+", type=folder.path_of, help="Runs, or folders of them.")
    inspect = add("inspect", _inspect, "Show what a run's buffer replays.", "output")
    inspect.add_argument("folder", type=folder.path_of, help="A run.")
    add("serve", _serve, "Host a replay.", "root_dir!", "port", "interface", *_CONFIG)
    add("collect", _collect, "Act, and write to that replay.", *remote)
    add("learn", _train, "Train on that replay, and send the weights.", "root_dir", *remote)
    return parser.parse_args(argv[1:])


_MISTAKES = (ValueError, TypeError, OSError, ImportError, RuntimeError, FloatingPointError)
_SHORTAGES = (MemoryError, tf.errors.ResourceExhaustedError)
# An error that passed through any other module may be a fault in the user's own code.
_OURS_AND_DEPENDENCIES = sys.stdlib_module_names | {
    *("absl", "gin", "gymnasium", "imageio", "keras", "matplotlib", "numpy", "per_tfagents"),
    *("reverb", "tensorflow", "tensorflow_probability", "tf_agents", "tf_keras"),
}
_GIN_CALL = re.compile(r"\n  In call to configurable '([^']+)'.*")


def _passed_through_other_code(error: BaseException | None) -> bool:
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        for frame, _ in traceback.walk_tb(error.__traceback__):
            package = str(frame.f_globals.get("__name__")).partition(".")[0]
            if package not in _OURS_AND_DEPENDENCIES:
                return True
        error = error.__cause__ or error.__context__
    return False


def execute(args: Namespace) -> int:
    """Runs a command, and returns its exit code. A mistake gets one line, and no traceback."""
    try:
        return args.call(args) or 0
    except KeyboardInterrupt:
        return 130
    except (*_MISTAKES, *_SHORTAGES) as error:
        message = " ".join(_GIN_CALL.sub("", str(error)).split())
        if not message or quiet.verbose() or _passed_through_other_code(error):
            raise
        # Gin lists the calls from the inside out. The first tells whose `alpha` or `steps` it is.
        if (call := _GIN_CALL.search(str(error))) and call[1] not in message:
            message += f" (In {call[1]}.)"
        print(f"per-tfagents {args.command}: {message}", file=sys.stderr)
        return 1


def _main(args: Namespace) -> int:
    if not flags.FLAGS["verbosity"].present:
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
    return execute(args)


def run() -> None:
    """Runs the command in `sys.argv`, and exits."""
    app.run(_main, flags_parser=parse)
