import gc
import os
import platform
import signal
import sys

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")

# The tests' programs are compiled far more than they are run.
os.environ.setdefault(
    "XLA_FLAGS",
    "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true "
    "--xla_backend_extra_options=xla_cpu_disable_new_fusion_emitters=true"
    # Newer TensorFlow splits each program into parts, whose memory mappings it never frees. The
    # suite would then pass Linux's limit for a process. Its passes over loops are also slow.
    + (
        " --xla_cpu_parallel_codegen_split_count=1"
        " --xla_disable_hlo_passes=simplify-while-loops,while-loop-invariant-code-motion"
        if sys.version_info >= (3, 12)
        else ""
    ),
)
# Tracing and compiling make many small objects. This takes effect in pytest's workers.
os.environ.setdefault("GLIBC_TUNABLES", "glibc.malloc.hugetlb=1:glibc.malloc.tcache_count=1000")
# The tests run in a process for each core.
os.environ.setdefault("TF_NUM_INTRAOP_THREADS", "1")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import gin
import hypothesis
import pytest
import tensorflow as tf

import per_tfagents as per
from tests import episodes

gc.set_threshold(100_000, 20, 100)
# A shell starts a background job with Ctrl-C ignored, which the tests' processes would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)
# Two devices for the strategy tests. It has to be said before TensorFlow starts.
tf.config.set_logical_device_configuration(
    tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 2
)
hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=15, database=None
)
hypothesis.settings.load_profile("seeded")


# This goes by the platform, so that a broken Reverb fails its tests instead of skipping them.
CAN_HAVE_REVERB = sys.version_info < (3, 12) and (sys.platform, platform.machine()) == (
    "linux",
    "x86_64",
)


def pytest_collection_modifyitems(items):
    for item in items:
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        if "reverb_buffer" in item.fixturenames or parameters.get("any_buffer") == "reverb":
            item.add_marker(pytest.mark.reverb)
        if item.get_closest_marker("reverb") and not CAN_HAVE_REVERB:
            item.add_marker(pytest.mark.skip(reason="Reverb needs Python 3.10 or 3.11 on Linux."))


@pytest.fixture(autouse=True)
def _clean_up():
    yield
    gin.clear_config()


def pytest_runtest_logfinish():
    # What TensorFlow keeps of earlier tests would make each later collection slower. By now
    # pytest has dropped the test's fixtures, so they are freed and not kept with the rest.
    gc.collect()
    gc.freeze()


def _maker(buffer_class, **defaults):
    made = []

    def make(spec=episodes.SPEC, **options):
        if "server_address" not in options:
            options.setdefault("capacity", 100)
        if buffer_class is per.PrioritizedReverbReplayBuffer:
            options.pop("batch_size", None)
        else:
            options.pop("uniform_view", None)
        made.append(buffer_class(spec, **{**defaults, **options}))
        return made[-1]

    yield make
    for replay in reversed(made):
        replay.close()


@pytest.fixture
def reverb_buffer():
    yield from _maker(per.PrioritizedReverbReplayBuffer, timeout=20)


@pytest.fixture
def in_graph_buffer():
    yield from _maker(per.PrioritizedTFReplayBuffer, seed=0)


@pytest.fixture(params=["reverb", "in_graph"])
def any_buffer(request):
    """Makes buffers of each kind in turn, dropping the arguments that only the other takes."""
    return request.getfixturevalue(f"{request.param}_buffer")
