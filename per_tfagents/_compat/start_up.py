"""What has to happen around the import of TensorFlow and TF-Agents."""

from __future__ import annotations

import contextlib
import gc
import importlib
import sys
from collections.abc import Iterator

from per_tfagents._compat import keras_choice, versions
from per_tfagents._util import quiet


@contextlib.contextmanager
def _hidden_from_the_collector() -> Iterator[None]:
    """Keeps the garbage collector from ever visiting the enclosed imports' objects.

    That saves a command about two seconds. A user's own program keeps its collector as it is.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


@contextlib.contextmanager
def importing(own_version: str) -> Iterator[None]:
    """Checks the stack and chooses Keras 2, and then keeps the enclosed imports quiet.

    The command's `--version` is answered here, so that it is quick and works on a broken stack.
    """
    is_command = quiet.launched_as_command()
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
    with quiet.imports(), _hidden_from_the_collector() if is_command else contextlib.nullcontext():
        yield
        importlib.import_module("per_tfagents._compat.spec_sampling").mend()
