"""Importing and installing, on the stack that runs the tests and on made-up others."""

import gc
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
import tensorflow as tf
from tf_agents.specs import BoundedTensorSpec, tensor_spec

from per_tfagents._compat import graphs, start_up, versions
from tests.support.processes import ROOT, Process, command

on_current_tensorflow = pytest.mark.skipif(
    tf.__version__.startswith("2.15."), reason="TensorFlow 2.15 has only Keras 2."
)


@pytest.fixture
def pretend(tmp_path, monkeypatch):
    """Puts packages of the given versions first on the path."""

    def install(**packages):
        for name, version in packages.items():
            (tmp_path / name).mkdir()
            (tmp_path / name / "__init__.py").touch()
            (record := tmp_path / f"{name}-{version}.dist-info").mkdir()
            (record / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
        monkeypatch.syspath_prepend(tmp_path)

    return install


@pytest.mark.parametrize(
    ("packages", "message"),
    [
        (
            {"tensorflow": "2.15.1", "keras": "3.0.0"},
            "NumPy 1, but found keras 3.0.0",
        ),
        ({"tensorflow": "2.15.1", "numpy": "2.0.0"}, 'numpy 2.0.0. Run: pip install .*"numpy<2"'),
        ({"tensorflow": "2.16.1"}, "needs TensorFlow 2.15, or 2.19 and later, but found 2.16"),
        ({"tensorflow": "2.20.0", "tensorflow_probability": "0.23.0"}, "install .tf-keras~=2.20.0"),
    ],
)
def test_versions_that_cannot_work_are_named(pretend, packages, message):
    pretend(**packages)
    with pytest.raises(ImportError, match=message):
        versions.check()


def test_a_newer_tensorflow_only_gets_a_warning(pretend):
    pretend(tensorflow="2.40.0", tf_keras="2.40.0", tensorflow_probability="0.30.0")
    with pytest.warns(RuntimeWarning, match="tested up to TensorFlow 2.22, and this is 2.40"):
        versions.check()


def test_without_tf_agents_the_import_gives_the_command():
    with Process(
        "-c", "import sys; sys.modules['tf_agents'] = None; import per_tfagents"
    ) as python:
        assert python.wait() == 1
    assert python.output.endswith("Run: pip install --no-deps tf-agents==0.19.0\n")


@pytest.mark.parametrize("program", ["per-tfagents", "mine.py"])
def test_only_the_command_pauses_the_garbage_collector_and_only_to_import(program, monkeypatch):
    monkeypatch.setattr(sys, "argv", [program])
    monkeypatch.setenv("PER_TFAGENTS_VERBOSE", "1")  # This process keeps its standard error.
    with start_up.importing("0"):
        was_collecting = gc.isenabled()
    assert (was_collecting, gc.isenabled()) == (program == "mine.py", True)


def test_the_version_flag_names_the_whole_stack():
    with command("--version") as process:
        assert process.wait() == 0
    found = dict(line.split(" ", 1) for line in process.output.splitlines())
    assert (found["tensorflow"], found["numpy"]) == (tf.__version__, np.__version__)
    assert sys.version.startswith(found["Python"])
    assert {"per_tfagents", "tf-agents", "dm-reverb", "tf-keras", "gymnasium"} <= found.keys()


AFTER_TENSORFLOW = """
import tensorflow as tf
import per_tfagents as per
from tensorflow.keras.layers import Dense
assert isinstance(per.MlpFeatures(tf.TensorSpec([1])), Dense.__base__)
from tf_agents.utils.value_ops import discounted_return
discounted_return(tf.ones([2, 1]), tf.ones([2, 1]), provide_all_returns=False)
"""


def test_a_program_that_imports_tensorflow_first_gets_keras_2_and_no_notices():
    with Process("-c", AFTER_TENSORFLOW) as python:
        assert python.wait() == 0, python.output
    notices = ("Gym has been unmaintained", "SyntaxWarning", "foldr")
    assert [notice for notice in notices if notice in python.output] == []


@on_current_tensorflow
@pytest.mark.parametrize("first", ["tf.keras.layers", "from tensorflow.keras import layers"])
def test_once_keras_3_is_active_the_import_says_what_to_set(first):
    program = f"import tensorflow as tf; {first}; import per_tfagents"
    with Process("-c", program) as python:
        assert python.wait() == 1
    assert "Set the environment variable TF_USE_LEGACY_KERAS=1" in python.output.splitlines()[-1]


@pytest.mark.parametrize(
    "spec",
    [
        BoundedTensorSpec([2], tf.uint8, 254, 255),
        BoundedTensorSpec([2], tf.int8, -1, 0),
        BoundedTensorSpec([2, 2], tf.int64, 0, [[1, 2], [3, 0]]),
    ],
)
def test_any_integer_spec_can_be_sampled(spec):
    values = tensor_spec.sample_spec_nest(spec, outer_dims=[500])
    assert (values.dtype, values.shape[1:]) == (spec.dtype, spec.shape)
    assert (np.min(values, 0) == spec.minimum).all()
    assert (np.max(values, 0) == spec.maximum).all()


def make(*arguments):
    return subprocess.run(
        ["make", *arguments], cwd=ROOT, capture_output=True, text=True, check=False
    )


def test_make_says_when_there_is_no_suitable_python(tmp_path):
    result = make("train", "PYTHON=false", f"VENV={tmp_path}/venv")
    assert result.returncode
    assert "No Python from 3.10 to 3.13 was found" in result.stderr


def test_make_says_in_one_line_which_stack_it_uses(tmp_path):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/python").symlink_to(sys.executable)
    (tmp_path / ".created").touch()
    (line,) = make("--no-print-directory", "stack", f"VENV={tmp_path}").stdout.splitlines()
    assert f"Python {sys.version.split()[0]} and TensorFlow 2." in line
    assert "without Reverb" in line or sys.version_info < (3, 12)


def test_the_calls_of_every_step_leave_no_memory_behind():
    """TensorFlow on Python 3.11 leaks 16 bytes or more for each eager tensor."""
    variable, calls = tf.Variable(1.0), 5000
    double = graphs.direct(lambda x: 2 * x, tf.TensorSpec([]))
    tracemalloc.start()
    try:
        for _ in range(calls):
            double(graphs.tensor(graphs.read(variable)))
        left = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert left < 8 * calls


def test_a_count_that_changes_with_every_step_is_not_cached():
    count = np.float64(1234.0)
    references = sys.getrefcount(count)
    assert graphs.tensor(count).numpy() == 1234
    assert sys.getrefcount(count) == references


ON_ONE_CORE = """
import os
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
import per_tfagents as per
import tensorflow as tf
with per.PrioritizedReverbReplayBuffer({"id": tf.TensorSpec([], tf.int32)}, capacity=9) as replay:
    tf.function(replay.add_items)({"id": tf.range(2)}, tf.ones(2))
    replay.flush()
    print("items:", int(replay.num_frames()))
"""


@pytest.mark.reverb
def test_an_op_that_waits_for_another_does_not_hang_on_one_core():
    with Process("-c", ON_ONE_CORE) as python:
        assert python.wait(120) == 0, python.output
    assert "items: 2" in python.output
