import contextlib
import resource

import gin
import pytest

from per_tfagents import cli as commands
from per_tfagents.experiments import loop
from per_tfagents.experiments.config.experiment import load_config
from tests.support import processes

SMALL = [
    "Experiment.steps = 600",
    "Experiment.initial_steps = 100",
    "Experiment.eval_every = 200",
    "Experiment.eval_episodes = 2",
    "Experiment.eval_max_steps = 100",
    "Experiment.capacity = 1000",
    "Experiment.target_return = None",
    "MlpFeatures.fc_layer_params = (8,)",
]


@pytest.fixture
def small_flags():
    return [f"--gin_param={binding}" for binding in SMALL]


@pytest.fixture
def open_run():
    """Opens a short run of a bundled config in this process. Compiling it would take longer."""

    def open_(root, config, *bindings):
        bindings = *SMALL, "make_train_step.jit_compile = False", *bindings
        return loop.Trainer(load_config(config, bindings), root)

    return open_


@pytest.fixture
def command():
    with contextlib.ExitStack() as stack:
        yield lambda *arguments, **options: stack.enter_context(
            processes.command(*arguments, **options)
        )


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Runs a command in this process, from `tmp_path`. Returns its exit code and its output."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        gin.clear_config()
        capsys.readouterr()
        try:
            code = commands.execute(commands.parse(["per-tfagents", *map(str, arguments)]))
        except SystemExit as refusal:
            code = refusal.code
        return code, "".join(capsys.readouterr())

    return run


@pytest.fixture
def full_disk():
    """A context in which no file of this process can grow."""

    @contextlib.contextmanager
    def context():
        before = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (0, before[1]))
        try:
            yield
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, before)

    return context
