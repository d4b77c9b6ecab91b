"""Opens BDQN runs that 0.2.0 stored. The fixtures are never regenerated.

Each `expected.json` has what that release gave for `STATES`: once the run was loaded, and after one
more refit. The run with "auto" noise has no value scale, and keeps half of its old evidence.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import per_tfagents as per

FIXTURES = Path(__file__).parents[2] / "fixtures/version_2"
STATES = np.linspace(-0.2, 0.2, 12, dtype=np.float32).reshape(3, 4)


def assert_gives(agent, expected):
    mean, std = agent.action_statistics(STATES)[:2]
    np.testing.assert_allclose([mean, std], [expected["mean"], expected["std"]], rtol=1e-3)
    assert agent.noise_variance == pytest.approx(expected["noise_variance"], rel=1e-3)


@pytest.mark.parametrize("name", ["run_bdqn_value_scale", "run_bdqn_auto_noise"])
def test_a_run_loads_refits_as_its_release_did_and_resumes(tmp_path, name):
    root = shutil.copytree(FIXTURES / name, tmp_path / name)
    expected = json.loads((root / "expected.json").read_text())
    with per.load_run(root) as run:
        (before,) = run.metrics
        assert run.evaluate() == before["eval_return"]
        assert_gives(run.agent, expected["loaded"])
        run.agent.fit_posterior(run.replay.snapshot(1000, 64))
        assert_gives(run.agent, expected["refitted"])
    quick = ["make_train_step.jit_compile = False"]  # Compiling would outlast this run.
    with per.train(per.load_config(str(root / "config.gin"), quick, steps=256), root) as run:
        assert run.train_steps > before["train_steps"]
        assert run.metrics[-1]["std_replayed"] > 0
