"""An ordered list of gin bindings, of which the later win, and how files are read into one."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import enum
import functools
import io
import os
import re
import tokenize
import unicodedata
from collections.abc import Callable, Collection, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import gin

from per_tfagents._compat import gin_config, gin_state
from per_tfagents._compat.gin_config import Key
from per_tfagents._util import checks
from per_tfagents.experiments import folder

_PACKAGE = Path(__file__).resolve().parents[2]
# A wheel has the configs inside the package, and a clone has them beside it.
BUNDLED = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"
# A study writes these beside its runs. They count as bundled.
STUDY_DEFAULTS = "defaults.gin"
_ENV, _TARGET = "Experiment.env", "Experiment.target_return"
_FOR_THE_FAMILY = ("Experiment.frame_stack", "Experiment.normalize_observations", "load.")
ABOUT_THE_TASK = (_ENV, _TARGET, *_FOR_THE_FAMILY)
# These choose between configurables, as a reference does.
_SWITCHES = ("Experiment.buffer", "dqn_agent.double")
# Comments and strings, or else one character that gin cannot read outside them.
_NOT_ASCII = re.compile(r"""#.*|'[^'\n]*'|"[^"\n]*"|([^\x00-\x7f\w])""")


class Source(enum.Enum):
    """Who made a binding. The first two are defaults, and the others are the user's choices."""

    BUNDLED = "a bundled config"
    RUN = "a run, in its folder or while it is resolved"
    PROGRAM = "the program's own gin config"
    FILE = "a file of the user's"
    FLAG = "the command line, or the bindings given to load_config"
    STATEMENT = "Experiment.bindings"
    OBJECT = "an argument of Experiment, which gin never sees"
    WRITTEN_DOWN = "the statements that stand for such an argument"


class Binding(NamedTuple):
    """One binding. `file` is its file, or the bundled config by whose name that was reached."""

    key: Key
    value: Any
    source: Source
    file: str = ""

    @property
    def is_chosen(self) -> bool:
        """Whether the user made it."""
        return self.source not in (Source.BUNDLED, Source.RUN)

    def __deepcopy__(self, memo: dict[int, Any]) -> Binding:
        is_object = self.source is Source.OBJECT  # Copying a gin reference would call it.
        return self._replace(value=copy.deepcopy(self.value, memo)) if is_object else self


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Config:
    """Bindings in the order in which they were made, and the `import` statements that they need."""

    bindings: tuple[Binding, ...] = ()
    imports: frozenset[Any] = frozenset()

    @classmethod
    def of_program(cls) -> Config:
        """Returns the gin config that this thread sees."""
        bound = gin_config.bindings().items()
        return cls(tuple(Binding(*each, Source.PROGRAM) for each in bound), gin_config.imports())

    def __add__(self, later: Config) -> Config:
        return Config(self.bindings + later.bindings, self.imports | later.imports)

    def without(self, is_dropped: Callable[[Binding], object]) -> Config:
        """Returns the other bindings."""
        return Config(tuple(b for b in self.bindings if not is_dropped(b)), self.imports)

    @functools.cached_property
    def in_force(self) -> dict[Key, Binding]:
        """The last binding of each key.

        On another environment than its own, a bundled config's target does not hold. Nor do its
        options for the environment and its observations, unless both are of one family, such as
        two Atari games.
        """
        own = [b for b in self.bindings if b.source is Source.BUNDLED and b.key.name == _ENV]
        left: tuple[str, ...] = ()
        if own and (env := self.value(_ENV)) != own[-1].value:
            left = (_TARGET, *(() if _family(env) == _family(own[-1].value) else _FOR_THE_FAMILY))
        kept = self.without(lambda b: b.source is Source.BUNDLED and b.key.name.startswith(left))
        return {binding.key: binding for binding in kept.bindings}

    def value(self, name: str, default: Any = None) -> Any:
        """Returns the last value bound to a `Key.name`, with a macro expanded."""
        value = {b.key.name: b.value for b in self.bindings}.get(name, default)
        if isinstance(value, gin_config.Reference) and value.config_key[1] == "gin.macro":
            return self.value(f"{value.config_key[0]}/macro.value")
        return value

    def objects(self) -> dict[str, Any]:
        """Returns the arguments of `Experiment` that were given in Python."""
        return {k.parameter: b.value for k, b in self.in_force.items() if b.source is Source.OBJECT}

    def chosen(self) -> set[str]:
        """Returns the `Key.name` of each binding that the user made."""
        return {binding.key.name for binding in self.bindings if binding.is_chosen}

    def bundled(self) -> list[str]:
        """Returns the bundled configs that were named, and not those which they include."""
        return sorted({b.file for b in self.bindings if b.source is Source.BUNDLED} - {""})

    def is_switch(self, key: Key) -> bool:
        """Returns whether the value of `key` decides which configurables get called."""
        values = [binding.value for binding in self.bindings if binding.key == key]
        return key.name in _SWITCHES or any(gin.config.iterate_references(values))

    def keeping(self, saved: Config, free: Collection[str] = ()) -> Config:
        """Puts a run's saved settings in place of the defaults, which a release may have retuned.

        Args:
            saved: The run's config.
            free: The `Key.name` of settings that are to stay as they are here.
        """
        last = {binding.key.name: binding for binding in self.bindings}
        free = {*free, *self.chosen(), *(n for n, b in last.items() if b.source is Source.RUN)}
        kept = [b._replace(source=Source.RUN) for b in saved.bindings if b.key.name not in free]
        in_use = {binding.key[:2] for binding in kept}
        own = self.without(lambda b: b.key[:2] in in_use and b.key.name not in free)
        return own + Config(tuple(kept), saved.imports)

    @functools.cached_property
    def _state(self) -> gin_state.State:
        state = gin_state.State(imports=set(self.imports))
        for key, binding in self.in_force.items():
            if binding.source is not Source.OBJECT:
                state.bindings.setdefault(key[:2], {})[key.parameter] = binding.value
        return state

    def active(self) -> contextlib.AbstractContextManager[None]:
        """Returns a block in which this is the thread's gin config. Its calls add up."""
        return gin_state.using(self._state)

    def __deepcopy__(self, memo: dict[int, Any]) -> Config:
        return Config(copy.deepcopy(self.bindings, memo), self.imports)

    def __reduce__(self) -> tuple[Any, ...]:
        with self.active():  # Another process reads the text first, to learn its configurables.
            text = gin.config_str()
        return statements, ([text],), {"bindings": self.bindings, "imports": self.imports}


def _family(env: object) -> object:
    if not isinstance(env, str):
        return env
    return "ALE" if "NoFrameskip" in env else env.rpartition(":")[2].rpartition("/")[0] or env


def bundled_names() -> str:
    """Returns the names of the bundled configs, separated by commas."""
    return ", ".join(sorted(path.stem for path in BUNDLED.glob("*.gin")))


def read(files: Iterable[str], flags: Sequence[str] = ()) -> Config:
    """Reads files, which are paths or names of bundled configs, and then further statements.

    Raises:
        ValueError: If a file is missing, or a statement is wrong. It says which.
    """
    return sum((_read_file(name, ()) for name in files), Config()) + statements(flags)


def statements(texts: Iterable[str], source: Source = Source.FLAG) -> Config:
    """Reads gin statements. It raises as `read` does."""
    return sum((_parse(text, f"the binding {text!r}", source) for text in texts), Config())


def _read_file(name: str, parents: tuple[Path, ...], config: str = "") -> Config:
    beside = parents[-1].parent if parents else Path()
    places = (beside / folder.path_of(name), Path(name), BUNDLED / name, BUNDLED / f"{name}.gin")
    if (path := next(filter(os.path.isfile, places), None)) is None:
        raise ValueError(
            f"Unknown config {name!r}: it is not a file, nor one of the bundled {bundled_names()}."
        )
    if (real := path.resolve()) in map(Path.resolve, parents):
        raise ValueError(f"{path} includes itself.")
    try:
        text = path.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text ({error}). Save it as UTF-8.") from error
    if not text.strip():
        raise ValueError(f"{path} is empty.")
    source, file, earlier, anew = Source.FILE, str(real), Config(), set()
    is_in_study = (real.parent.parent / "study.json").exists()
    if real.parent == BUNDLED or (is_in_study and real.name == STUDY_DEFAULTS):
        source, file = Source.BUNDLED, config or real.stem
    elif folder.is_saved_config(real):
        source, stamp = Source.RUN, folder.read_stamp(real.parent)
        earlier = statements(stamp["defaults"], source)
        anew = set(stamp.get("recipe", ()))
    own = _parse(text, str(path), source, file, (*parents, path))
    own = own.without(lambda b: b.value is None and b.key in earlier.in_force)
    return earlier + own.without(lambda binding: binding.key.name in anew)


def _parse(
    text: str, name: str, source: Source, file: str = "", parents: tuple[Path, ...] = ()
) -> Config:
    parts: list[Config] = []

    def include(other: str) -> None:
        parts.append(_read_file(other, parents, file if source is Source.BUNDLED else ""))

    def bind(key: Key, value: Any) -> None:
        _check_type(key, value)
        parts.append(Config((Binding(key, value, source, file),)))

    stream = io.StringIO(text + "\n", newline=None)
    stream.name = name  # For gin's messages.
    try:
        imports = gin_config.parse(stream, bind, include)
    except (SyntaxError, tokenize.TokenError) as error:
        raise ValueError(f"Cannot parse {name}: {_stray_character(text) or error}") from error
    except (NameError, AttributeError, KeyError) as error:  # An unknown or ambiguous name.
        raise ValueError(f"Cannot parse {name}: {error}") from error
    except ValueError as error:
        if (advice := _nearest_names(str(error))) is None:
            raise
        raise ValueError(f"{str(error).splitlines()[0]} {advice} (In {name}.)") from None
    return sum(parts, Config((), imports))


def _check_type(key: Key, value: Any) -> None:
    """Refuses text for a flag or a number. Python would take 'False' as true."""
    if not (isinstance(value, str) and key.is_from_library and (parameter := key.declared)):
        return
    declared = {*re.findall(r"\w+", str(parameter.annotation)), type(parameter.default).__name__}
    if "ndarray" in declared:  # TF-Agents' type for a number includes every kind of scalar.
        declared.discard("str")
    if declared & {"str", "Text", "Literal", "Any", "Callable"}:
        return
    if declared & {"int", "float"}:
        raise ValueError(f"{key} must be a number, got the text {value!r}.")
    if "bool" in declared:
        checks.boolean(str(key), value)


def _nearest_names(message: str) -> str | None:
    """Suggests names, if gin's message is about an unknown configurable or parameter."""
    if "(In " in message:  # An included file has had its advice.
        return None
    if match := re.match(r"Configurable '(.*?)' doesn't have a parameter named '(.*?)'", message):
        return checks.suggestion(match[2], gin_config.parameter_names(match[1]))
    if match := re.match(r"No configurable matching (?:reference )?'@?([\w.]+)", message):
        return checks.suggestion(match[1], gin_config.configurable_names())
    return None


def _stray_character(text: str) -> str | None:
    """Describes the first curly quote, non-breaking space or the like in a gin file's code."""
    if not (match := next((each for each in _NOT_ASCII.finditer(text) if each[1]), None)):
        return None
    line, name = text.count("\n", 0, match.start()) + 1, unicodedata.name(match[1], "character")
    return f"line {line} has a {name.lower()}. Retype it with plain quotes, spaces and hyphens."
