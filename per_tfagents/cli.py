"""The `per-tfagents` command: flags in, calls out."""

from __future__ import annotations

import argparse
import contextlib
import decimal
import functools
import io
import os
import re
import signal
import sys
import traceback
from argparse import Namespace
from logging import getLogger
from typing import Any

from absl import app, flags, logging
from absl.flags import argparse_flags

from per_tfagents._util import quiet
from per_tfagents.experiments import folder, stopping
from per_tfagents.experiments.config import bindings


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
    "seed": {
        "type": functools.partial(_count, least=0),
        "help": "The seed; of a study, the first.",
    },
    "dataset": {"type": _text, "help": "The id of a Minari dataset."},
    "buffer": {"choices": ["auto", "in_graph", "reverb"], "help": "Where the replay is kept."},
    "episodes": {"type": _count, "help": "The number of episodes."},
    "video": {"type": folder.path_of, "help": "An .mp4 or .gif to film the first episode into."},
    "vary": {**_REPEATED, "help": "A setting's values, such as 'Experiment.n_step=[1, 3]'."},
    "arms": {"type": flags.ListParser().parse, "default": [], "help": "Gin files, with commas."},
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


def _call(args: Namespace) -> int | None:
    """Imports only what the command needs."""
    if args.command != "report":
        from per_tfagents.experiments import commands

        name = {"eval": "evaluate", "learn": "train"}.get(args.command, args.command)
        return getattr(commands, name)(args)
    from per_tfagents.experiments import report

    shown = args.panel, args.statistic, args.aggregate
    print(report.make(args.folders, args.output, args.table, *shown))
    return 0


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

    def add(name: str, job: str, *names: str) -> Any:
        """Adds a command. It needs those of its flags that end in "!"."""
        command = commands.add_parser(name, help=job, description=job, **options)
        command.set_defaults(settings=_SETTINGS)
        for marked in names:
            flag = marked.removesuffix("!")
            alias = ["--gin_param"] if flag == "gin_bindings" else []
            command.add_argument(f"--{flag}", *alias, required=flag != marked, **_FLAGS[flag])
        return command

    played, remote = ("root_dir!", "episodes", "seed"), ("server_address!", *_CONFIG)
    varied = "vary", "arms", "seeds", "jobs"
    shown = "output", "table", "panel", "statistic", "aggregate"
    add("train", "Train, or resume a run.", "root_dir", *_CONFIG)
    add("eval", "Play a run's best policy.", *played, "video", *_CONFIG[:2], "env")
    add("record", "Save that policy's episodes as a dataset.", *played, "dataset!")
    add("study", "Train each combination on several seeds.", "root_dir!", *varied, *_CONFIG)
    report = add("report", "Plot runs, and print a summary.", *shown)
    report.add_argument("folders", nargs="+", type=folder.path_of, help="Runs, or folders of them.")
    inspect = add("inspect", "Show what a run's buffer replays.", "output")
    inspect.add_argument("folder", type=folder.path_of, help="A run.")
    add("serve", "Host a replay.", "root_dir!", "port", "interface", *_CONFIG)
    add("collect", "Act, and write to that replay.", *remote)
    add("learn", "Train on that replay, and send the weights.", "root_dir", *remote)
    return parser.parse_args(argv[1:])


_MISTAKES = (ValueError, TypeError, OSError, ImportError, RuntimeError, FloatingPointError)
_SHORTAGES = ("MemoryError", "ResourceExhaustedError")  # By name, since one is TensorFlow's.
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
        return _call(args) or 0
    except KeyboardInterrupt:
        return 130
    except Exception as error:
        kinds = {kind.__name__ for kind in type(error).__mro__}
        if not isinstance(error, _MISTAKES) and kinds.isdisjoint(_SHORTAGES):
            raise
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
        getLogger("tensorflow").setLevel("ERROR")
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
