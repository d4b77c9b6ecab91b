"""Runs a peer's script in the Python that has PyTorch, and times it from here."""

from __future__ import annotations

import contextlib
import subprocess
from collections.abc import Callable, Iterator
from pathlib import Path

from absl import flags

PYTHON = flags.DEFINE_string("peers_python", None, "A Python with peer_requirements.txt installed.")


@contextlib.contextmanager
def started(script: str, *arguments: object) -> Iterator[Callable[..., None]]:
    """Yields a function that sends the script a line, and waits until it has done that work."""
    command = [str(PYTHON.value), str(Path(__file__).with_name(script)), *map(str, arguments)]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True) as peer:

        def request(*words: object) -> None:
            assert peer.stdin and peer.stdout
            print(*words, file=peer.stdin, flush=True)
            while (line := peer.stdout.readline()) != "done\n":
                if not line:
                    raise RuntimeError(f"The process of {command[1:]} has ended.")

        yield request
