"""Finds and reads gin files, bundled or the user's own."""

from __future__ import annotations

import codecs
import io
import os
import re
import tokenize
import unicodedata
from collections.abc import Sequence
from pathlib import Path

import gin

from per_tfagents._compat import gin_config
from per_tfagents._util import names
from per_tfagents.experiments import bindings as binding_checks
from per_tfagents.experiments import folder, provenance
from per_tfagents.experiments.provenance import Source

_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel has the configs inside the package, and a clone has them beside it.
BUNDLED = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"
# A study writes these beside its runs. They count as bundled.
STUDY_DEFAULTS = "defaults.gin"
# Comments and strings, or else one character that gin cannot read outside them.
_NOT_ASCII = re.compile(r"""#.*|'[^'\n]*'|"[^"\n]*"|([^\x00-\x7f])""")


def bundled_names() -> str:
    """Returns the names of the bundled configs, separated by commas."""
    return ", ".join(sorted(path.stem for path in BUNDLED.glob("*.gin")))


def parse(
    files: Sequence[str], bindings: Sequence[str] = (), source: Source = provenance.COMMAND_LINE
) -> None:
    """Adds settings to gin's config. Later ones win.

    Args:
        files: Paths, or names of bundled configs.
        bindings: Statements, which are parsed after the files.
        source: Where those statements come from.

    Raises:
        ValueError: If a file is missing, or a statement is wrong. It says which.
    """
    gin_config.make_gin_names_importable("per_tfagents")
    parser = _Parser(source)
    with gin_config.parser_hooks(parser.include, parser.before_binding):
        for name in files:
            parser.parse_file(_find(name, Path()) or _unknown(name))
        for binding in bindings:
            parser.parse_text(binding, f"the binding {binding!r}")


def _find(name: str, beside: Path) -> Path | None:
    places = (beside / folder.path_of(name), Path(name), BUNDLED / name, BUNDLED / f"{name}.gin")
    return next((place for place in places if os.path.isfile(place)), None)


def _unknown(name: str) -> Path:
    raise ValueError(
        f"Unknown config {name!r}: it is not a file, nor one of the bundled {bundled_names()}."
    )


def _read(path: Path) -> str:
    """Reads UTF-8, with or without a byte-order mark, or UTF-16, with any line ending."""
    data = path.read_bytes()
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if wide else "utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text ({error}). Save it as UTF-8.") from error
    if "\0" in text:
        raise ValueError(f"{path} is not UTF-8 text (it has null bytes). Save it as UTF-8.")
    if not text.strip():
        raise ValueError(f"{path} is empty.")
    return text


class _Parser:
    """Runs gin's parser, and opens included files for it, so that all are read in the same way."""

    def __init__(self, source: Source) -> None:
        self._open_files: list[Path] = []
        self._source = source

    def before_binding(self, key: gin_config.Key, value: object) -> None:
        binding_checks.check_type(key, value)
        provenance.note(key, value, self._source)

    def include(self, name: str) -> bool:
        path = _find(name, self._open_files[-1].parent if self._open_files else Path())
        if path is not None:
            self.parse_file(path)
        return path is not None

    def parse_file(self, path: Path) -> None:
        real = path.resolve()
        if real in map(Path.resolve, self._open_files):
            raise ValueError(f"{path} includes itself.")
        outer = self._source
        is_in_study = (real.parent.parent / "study.json").exists()
        is_bundled = real.parent == BUNDLED or (is_in_study and real.name == STUDY_DEFAULTS)
        config = (outer.config or real.stem) if is_bundled else ""
        self._source = Source(str(real), is_bundled, folder.is_saved_config(real), config)
        self._open_files.append(path)
        self.parse_text(_read(path), str(path))
        self._open_files.pop()
        self._source = outer

    @staticmethod
    def parse_text(text: str, name: str) -> None:
        stream = io.StringIO(text + "\n", newline=None)
        stream.name = name  # For gin's messages.
        try:
            gin.parse_config(stream)
        except (SyntaxError, tokenize.TokenError) as error:
            cause = _stray_character(stream.getvalue()) or error
            raise ValueError(f"Cannot parse {name}: {cause}") from error
        except (NameError, AttributeError, KeyError) as error:  # An unknown or ambiguous name.
            raise ValueError(f"Cannot parse {name}: {error}") from error
        except ValueError as error:
            if (advice := _nearest_names(str(error))) is None:
                raise
            raise ValueError(f"{str(error).splitlines()[0]} {advice} (In {name}.)") from None


def _nearest_names(message: str) -> str | None:
    """Suggests names, if gin's message is about an unknown configurable or parameter."""
    if match := re.match(r"Configurable '(.*?)' doesn't have a parameter named '(.*?)'", message):
        return names.suggestion(match[2], gin_config.parameter_names(match[1]))
    if match := re.match(r"No configurable matching (?:reference )?'@?([\w.]+)", message):
        return names.suggestion(match[1], gin_config.configurable_names())
    return None


def _stray_character(text: str) -> str | None:
    """Describes the first curly quote, non-breaking space or the like in a gin file's code."""
    for match in _NOT_ASCII.finditer(text):
        if (character := match[1]) and not character.isalpha():
            line = text.count("\n", 0, match.start()) + 1
            name = unicodedata.name(character, "character").lower()
            return (
                f"line {line} has a {name} (U+{ord(character):04X}). Retype it with plain quotes, "
                "spaces and hyphens."
            )
    return None
