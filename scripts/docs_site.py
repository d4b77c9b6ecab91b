"""What `mkdocs.yml` needs beyond its settings. Nothing here imports the package."""

import logging
from pathlib import Path
from typing import Any

import griffe
from mkdocs.structure.files import File, Files

ROOT = Path(__file__).parents[1]
_BESIDE_THE_PAGES = ("README.md", "CHANGELOG.md", "LICENSE", "examples/*.py")
_log = logging.getLogger("mkdocs.docs_site")


def on_files(files: Files, config: Any) -> Files:
    """Gives each file the path that it has in the repository, so that one link works in both."""
    manual = [file for file in files if file.src_dir == config.docs_dir]
    paths = [Path(file.abs_src_path) for file in manual]
    paths += [path for pattern in _BESIDE_THE_PAGES for path in sorted(ROOT.glob(pattern))]
    for file in manual:
        files.remove(file)
    for path in paths:
        name = path.relative_to(ROOT).as_posix()
        files.append(File(name, str(ROOT), config.site_dir, config.use_directory_urls))
    return files


def on_post_build(config: Any) -> None:
    """Fails the build if the reference lacks a public name."""
    page = Path(config.site_dir, "docs/api.html").read_text("utf-8")
    source = ROOT / "per_tfagents/__init__.py"
    for name in griffe.visit("per_tfagents", source, source.read_text("utf-8")).exports:
        if f'id="per_tfagents.{name}"' not in page:
            _log.warning("docs/api.md lacks `::: per_tfagents.%s`.", name)


class TrueSignatures(griffe.Extension):
    """Shows the signatures that users call, where a decorator changes those in the source."""

    def on_package(self, *, pkg: Any, **_: Any) -> None:
        """Hides the parameter through which `dataclasses.replace` hands on a config."""
        if pkg.name == "per_tfagents":
            del pkg["Experiment"].final_target["__init__"].parameters["_origin"]

    def on_function_instance(self, *, func: Any, **_: Any) -> None:
        """Replaces a factory's `shared` with the two specs, and keywords for the other fields."""
        if not any(each.callable_path.endswith(".factory") for each in func.decorators):
            return
        kinds = griffe.ParameterKind
        specs = ("time_step_spec", "action_spec")
        func.parameters = griffe.Parameters(
            *(griffe.Parameter(name, kind=kinds.positional_or_keyword) for name in specs),
            *list(func.parameters)[1:],
            griffe.Parameter("shared", kind=kinds.var_keyword),
        )
        func.docstring.value = func.docstring.value.replace(
            "shared: The arguments of every factory.",
            "**shared: The [arguments of every factory](#agent-factories).",
        )
