import numpy as np
import pytest
import tensorflow as tf
from tf_agents.networks import sequential
from tf_agents.specs import tensor_spec
from tf_agents.trajectories import time_step as ts

from per_tfagents.agents.bdqn.fourier import MlpFourierFeatures
from per_tfagents.agents.bdqn.networks import MinAtarFeatures, MlpFeatures, NatureDqnFeatures
from tests.agents.bdqn.bdqn_helpers import first_steps, items, make_agent, values, windows

FRAMES = tensor_spec.BoundedTensorSpec([84, 84, 4], tf.uint8, 0, 255)
NEST = {"grid": tf.TensorSpec([2, 3], tf.bool), "speed": tf.TensorSpec([], tf.float64)}
CASES = [
    (MlpFeatures, NEST, 128, 8 * 128 + 129 * 128),
    (MinAtarFeatures, tf.TensorSpec([10, 10, 4], tf.bool), 128, 37 * 16 + 1025 * 128),
    (NatureDqnFeatures, FRAMES, 512, 257 * 32 + 513 * 64 + 577 * 64 + 3137 * 512),
]


def ones(spec, *outer):
    return tf.nest.map_structure(lambda s: tf.ones([*outer, *s.shape], s.dtype), spec)


@pytest.mark.parametrize(("make", "spec", "num_features", "num_parameters"), CASES)
def test_shapes_and_copies_under_a_q_head(make, spec, num_features, num_parameters):
    network = make(spec)
    assert network.create_variables().shape == [num_features]
    assert network.count_params() == num_parameters
    assert network(ones(spec, 2, 3))[0].shape == [2, 3, num_features]

    q_network = sequential.Sequential([network, tf.keras.layers.Dense(5)])
    copy = q_network.copy()
    assert q_network.create_variables(spec) == copy.create_variables(spec) == tf.TensorSpec([5])
    assert not {v.ref() for v in copy.variables} & {v.ref() for v in q_network.variables}


@pytest.mark.parametrize(("make", "spec"), [case[:2] for case in CASES])
def test_an_agent_trains_refits_and_acts(make, spec):
    agent = make_agent(network=make(spec, seed=0), time_step_spec=ts.time_step_spec(spec))
    experience = windows(ones(spec, 2, 2), [0, 1], [0.0, 5.0], 0.0)
    assert np.isfinite(agent.train(experience).loss)
    agent.fit_posterior(items(experience))
    assert agent.policy.action(first_steps(ones(spec, 1))).action == 1


def test_frames_are_scaled_to_one():
    network = NatureDqnFeatures(FRAMES)
    network.create_variables()
    for kernel in network.variables[::2]:  # Every unit then averages its inputs.
        kernel.assign(tf.ones_like(kernel) / kernel.shape[:-1].num_elements())
    np.testing.assert_allclose(network(ones(FRAMES, 1) * 255)[0], 1, rtol=1e-3)


def test_fourier_features_weigh_recent_training_batches_no_more_than_early_ones():
    """Otherwise they would never settle, and would follow the replay scheme's latest choices."""
    random = np.random.default_rng(0)
    batches = np.float32(random.normal(np.arange(20)[:, None, None], size=(20, 8, 2)))

    def features_after(training_batches):
        network = MlpFourierFeatures(tf.TensorSpec([2]), (8,), 8, seed=0)
        for batch in training_batches:
            network(batch, training=True)
        return network(batches[0])[0]

    in_order = features_after(batches)
    np.testing.assert_allclose(features_after(batches[::-1]), in_order, atol=1e-4)
    assert not np.allclose(features_after(batches[:10]), in_order, atol=0.01)


def test_initial_weights_follow_the_seed():
    def kernel(global_seed=None, seed=None):
        tf.random.set_seed(global_seed)
        network = MlpFeatures(NEST, (4,), seed=seed)
        network.create_variables()
        return values(network.variables)[0].tolist()

    assert kernel(1) == kernel(1) != kernel(2)
    assert kernel(seed=1) == kernel(seed=1) != kernel(seed=2)
    assert kernel() != kernel()


@pytest.mark.parametrize("spec", [NEST, tf.TensorSpec([84, 84]), tf.TensorSpec([4, 84, 84])])
def test_convolutions_refuse_what_is_not_a_channels_last_image(spec):
    with pytest.raises(ValueError, match=r"\[height, width, channels\], at least 36"):
        NatureDqnFeatures(spec)
