"""What has to happen around the import of TensorFlow and TF-Agents."""

from __future__ import annotations

import contextlib
import gc
import importlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from per_tfagents._compat import keras_choice, versions
from per_tfagents._util import quiet


def _is_command() -> bool:
    """Returns whether this process is the `per-tfagents` command, under either of its names.

    The command cannot say so itself: Python imports the package, and so TensorFlow, before it.
    """
    program = sys.argv[0] if sys.argv else ""
    if program == "-m":  # Python is importing the package of the module that it will run.
        return sys.orig_argv[-len(sys.argv)].removeprefix("-m") == "per_tfagents"
    return Path(program).name.removesuffix(".exe") == "per-tfagents"


@contextlib.contextmanager
def importing(own_version: str) -> Iterator[bool]:
    """Checks the stack and chooses Keras 2, and then keeps the enclosed imports quiet.

    The command's `--version` is answered here, so that it is quick and works on a broken stack.

    Yields:
        Whether to import the library, which the command's `--help` and `report` do without.
    """
    is_command = _is_command()
    if is_command and "--version" in sys.argv[1:]:
        print(versions.describe(own_version))
        sys.exit(0)
    try:
        versions.check()
        if versions.tensorflow() > versions.WITH_REVERB:
            keras_choice.choose_keras_2()
    except ImportError as error:
        if is_command:
            sys.exit(f"per-tfagents: {error}")
        raise
    # Some of our ops wait for others, which on one core would never get TensorFlow's only thread.
    if hasattr(os, "sched_getaffinity") and len(os.sched_getaffinity(0)) == 1:
        os.environ.setdefault("TF_NUM_INTEROP_THREADS", "2")
    quiet.before_imports(is_command)
    if is_command:  # It saves about two seconds if the collector never visits the imports' objects.
        gc.disable()
    words = sys.argv[1:] or ["--help"]
    is_needed = not (is_command and (words[0] == "report" or {"-h", "--help"} & {*words}))
    yield is_needed
    if is_needed:
        importlib.import_module("per_tfagents._compat.spec_sampling").mend()
    if is_command:
        gc.freeze()
        gc.enable()
