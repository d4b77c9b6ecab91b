"""Finds and reads gin files, bundled or the user's own."""

from __future__ import annotations

import codecs
import io
import re
import tokenize
from collections.abc import Sequence
from pathlib import Path

import gin

_PACKAGE = Path(__file__).parents[1]
# A wheel has the configs inside the package, and a clone has them beside it.
BUNDLED = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"
_INCLUDE = re.compile(r"""\s*include\s+(['"])(.+?)\1\s*(#.*)?""")


def bundled_names() -> str:
    return ", ".join(sorted(path.stem for path in BUNDLED.glob("*.gin")))


def find(name: str, beside: Path = Path()) -> Path:
    for path in (
        beside / Path(name).expanduser(),
        Path(name),
        BUNDLED / name,
        BUNDLED / f"{name}.gin",
    ):
        if path.is_file():
            return path
    raise ValueError(
        f"Unknown config {name!r}: it is not a file, nor one of the bundled {bundled_names()}."
    )


def _lines(path: Path) -> list[str]:
    """Reads UTF-8, with or without a byte-order mark, or UTF-16, with any line ending."""
    data = path.read_bytes()
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if wide else "utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text ({error}). Save it as UTF-8.") from error
    if not text.strip():
        raise ValueError(f"{path} is empty.")
    return re.split(r"\r\n|\r|\n", text)


def _parse(text: str, source: str) -> None:
    stream = io.StringIO(text + "\n")
    stream.name = source  # For gin's messages.
    try:
        gin.parse_config(stream)
    except (SyntaxError, tokenize.TokenError) as error:
        raise ValueError(f"Cannot parse {source}: {error}") from error


def _parse_file(path: Path, parents: tuple[Path, ...] = ()) -> None:
    """Follows `include` itself, so that included files are found and decoded the same way."""
    if path.resolve() in parents:
        raise ValueError(f"{path} includes itself.")
    lines, start = _lines(path), 0
    for number, line in enumerate(lines):
        if include := _INCLUDE.fullmatch(line):
            _parse("\n" * start + "\n".join(lines[start:number]), str(path))
            _parse_file(find(include[2], path.parent), (*parents, path.resolve()))
            start = number + 1
    _parse("\n" * start + "\n".join(lines[start:]), str(path))


def parse(files: Sequence[str], bindings: Sequence[str] = ()) -> None:
    """Parses the files in order, then the bindings. Later settings win."""
    for name in files:
        _parse_file(find(name))
    for binding in bindings:
        _parse(binding, f"the binding {binding!r}")
