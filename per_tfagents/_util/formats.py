"""The version of each stored format, and the migrations from its earlier versions.

To change a format, add a function to its `migrations` here, which raises its version by one, and
add a fixture of the new version under `tests/fixtures`. A migration describes an old save in the
next version's terms. It never changes the files, because a save may be read-only.
"""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any


@dataclasses.dataclass(frozen=True)
class Save:
    """Something stored, as the code that reads it receives it.

    Attributes:
        path: The folder that holds its files.
        meta: Its settings and counters, as JSON values, in the terms of the current version.
        version: The version that wrote the files, for a reader whose files differ by version.
    """

    path: Path
    meta: dict[str, Any]
    version: int


Migration = Callable[[Save], Save]


class NewerFormatError(RuntimeError):
    """Something was stored by a later release than the installed one."""


@dataclasses.dataclass(frozen=True)
class Format:
    """One kind of stored thing.

    Attributes:
        kind: Its name, which also starts the folder name of each numbered save.
        migrations: The first takes version 1 to version 2, the second takes 2 to 3, and so on.
    """

    kind: str
    migrations: tuple[Migration, ...] = ()

    @property
    def version(self) -> int:
        """The version that this release writes."""
        return len(self.migrations) + 1

    def require_readable(self, version: int, source: object) -> None:
        """Raises `NewerFormatError`, naming `source`, if `version` is later than ours."""
        if version > self.version:
            raise NewerFormatError(
                f"{source} has format version {version}, and this release reads up to version "
                f"{self.version}. Upgrade per_tfagents."
            )

    def migrate(self, save: Save) -> Save:
        """Returns `save` in the terms of the current version. Its `version` stays as stored."""
        self.require_readable(save.version, save.path)
        migrated = save
        for migration in self.migrations[save.version - 1 :]:
            migrated = migration(migrated)
        return dataclasses.replace(migrated, version=save.version)

    def migrate_settings(
        self, settings: dict[str, Any], version: int, source: str
    ) -> dict[str, Any]:
        """Does what `migrate` does, for settings that are stored in `source` without a folder."""
        return self.migrate(Save(Path(source), settings, version)).meta


def _only_additions(save: Save) -> Save:
    """Migrates to a version of which every earlier save is already a valid instance."""
    return save


def _with_raw_observations(save: Save) -> Save:
    """Marks a run whose networks take discrete values and images as plain numbers."""
    return dataclasses.replace(save, meta={**save.meta, "raw_observations": True})


def _with_defaults_of_version_2(save: Save) -> Save:
    """States the defaults that have changed since, and takes the modules out of gin's names."""
    meta = dict(save.meta)
    of_factories = ["rescale", *["encode_observations"] * meta.pop("raw_observations", False)]
    meta["defaults"] = [
        "experiment.Experiment.agent = @factories.dqn_agent",
        "experiment.Experiment.beta = 0.4",
        "experiment.Experiment.normalize_observations = False",
        "factories.c51_agent.fit_support = False",
        *(
            f"factories.{agent}_agent.{name} = False"
            for agent in ("dqn", "c51", "bdqn", "sac", "td3", "ddpg")
            for name in of_factories
        ),
        # These lose to any other value, and leave the period at 1 unless it is set.
        *(
            f"{agent}Agent.target_update_tau = 1.0"
            for agent in ("dqn_agent.Dqn", "categorical_dqn_agent.CategoricalDqn", "sac_agent.Sac")
        ),
        "agent.BdqnAgent.target_update_tau = 1.0",
    ]
    if choices := meta.get("bundled"):
        chosen = (re.sub(r"[\w.]*\.(?=\w+\.\w+$)", "", name) for name in choices["chosen"])
        meta["bundled"] = {**choices, "chosen": [name.lstrip("/") for name in chosen]}
    return dataclasses.replace(save, meta=meta)


def _with_replay_version(save: Save) -> Save:
    """Migrates a checkpoint whose version was also its replay's, and that has no best policy."""
    return dataclasses.replace(save, meta={**save.meta, "replay_version": save.version})


def _with_nothing_written(save: Save) -> Save:
    """Migrates a study that did not note which of its shared settings the user wrote."""
    return dataclasses.replace(save, meta={**save.meta, "written": []})


# Version 2 may hold a scheme's variables, and frames that are stacked along their other axis.
# In version 3, an in-graph buffer's keys may have tags, and its ring may have grown.
REPLAY = Format("replay", (_only_additions, _only_additions))
CHECKPOINT = Format("checkpoint", (_only_additions, _with_replay_version))
# Version 2 loads without TensorFlow Probability, and describes the environment's spaces.
POLICY = Format("policy", (_only_additions,))
RUN_FOLDER = Format("run", (_with_raw_observations, _with_defaults_of_version_2))
# In version 2, an item also has its place in its episode.
PACKED_TABLE = Format("packed table", (_only_additions,))
STUDY = Format("study", (_with_nothing_written,))
