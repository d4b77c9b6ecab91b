"""Opens what a release stored."""

import shutil

from per_tfagents.experiments import study
from per_tfagents.experiments.folder import metrics_file


def finished_study(fixtures, folder, settings):
    """Runs a copy of a stored study again, and returns its one run's folder and evaluation."""
    shutil.copytree(fixtures / "study", folder / "study")
    assert study.run(study.Study(folder / "study", **settings)).finished == ["base/seed_0"]
    root = folder / "study/base/seed_0"
    assert not root.with_suffix(".log").exists()  # Nothing was left to train.
    (record,) = metrics_file.read(root)
    return root, record
