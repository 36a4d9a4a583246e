"""Incremental training of the broad learning system, against a dense ridge regression."""

import numpy as np
import pytest

from sparkcf.engine.local import DriverExecutor
from sparkcf.engine.xgboost_training import TrainingExamples
from sparkcf.kernels.broad_learning import create_random_layer, solve_output_weights
from sparkcf.models.mcbcf.broad_learning import BroadLearningSystem

INPUT_COUNT = 4
MAPPED_COUNT = 12
ENHANCEMENT_COUNT = 20
RIDGE = 0.5
LEVELS = np.float32([1, 2, 3])

RNG = np.random.default_rng(0)
INPUTS = RNG.normal(size=(2600, INPUT_COUNT)).astype(np.float32)
LABELS = np.clip(2 + INPUTS[:, 0] * INPUTS[:, 1], 1, 3).astype(np.float32)
MAPPING_LAYER = create_random_layer(INPUT_COUNT, MAPPED_COUNT, RNG)
ENHANCEMENT_LAYER = create_random_layer(MAPPED_COUNT, ENHANCEMENT_COUNT, RNG)

MAPPED_NODES = np.maximum(INPUTS.astype(float) @ MAPPING_LAYER[:-1] + MAPPING_LAYER[-1], 0)
NODES = np.c_[MAPPED_NODES, np.maximum(MAPPED_NODES @ ENHANCEMENT_LAYER[:-1] + ENHANCEMENT_LAYER[-1], 0)]
ONE_HOT_LABELS = np.eye(len(LEVELS))[np.round(LABELS).astype(int) - 1]


def create_examples(*row_slices):
    """Return one shard of examples for each slice."""
    shards = [TrainingExamples(INPUTS[rows], LABELS[rows], LABELS[rows]) for rows in row_slices]
    return DriverExecutor(2).parallelize(shards)


def solve_from_scratch(nodes):
    return np.linalg.solve(nodes.T @ nodes + RIDGE * np.eye(nodes.shape[1]), nodes.T @ ONE_HOT_LABELS)


@pytest.mark.parametrize("adds_examples_first", [True, False])
def test_system_with_added_examples_and_nodes_matches_a_fit_from_scratch(adds_examples_first):
    old_rows = slice(0, 1500)
    new_rows = slice(1500, None)
    old_nodes, new_nodes = np.hsplit(ENHANCEMENT_LAYER, [7])
    system = BroadLearningSystem.create_untrained(LEVELS, MAPPING_LAYER, RIDGE)
    system = system.with_examples(create_examples(old_rows, slice(0, 0)))
    system = system.with_enhancement_nodes(old_nodes, create_examples(old_rows))

    if adds_examples_first:
        system = system.with_examples(create_examples(new_rows))
        assert np.allclose(system.output_weights, solve_from_scratch(NODES[:, : MAPPED_COUNT + 7]), atol=1e-4)
        system = system.with_enhancement_nodes(new_nodes, create_examples(old_rows, new_rows))
    else:
        system = system.with_enhancement_nodes(new_nodes, create_examples(old_rows))
        system = system.with_examples(create_examples(new_rows))

    expected = solve_from_scratch(NODES)
    assert np.allclose(system.output_weights, expected, atol=1e-4)
    assert np.allclose(system.compute_outputs(INPUTS), NODES @ expected, atol=1e-4)


@pytest.mark.parametrize("node_count", [1, MAPPED_COUNT, MAPPED_COUNT + ENHANCEMENT_COUNT])
def test_loss_reductions_of_the_first_nodes_give_the_loss_of_those_nodes(node_count):
    _, loss_reductions = solve_output_weights(NODES.T @ NODES, NODES.T @ ONE_HOT_LABELS, RIDGE)
    nodes = NODES[:, :node_count]
    weights = solve_from_scratch(nodes)
    expected = ((nodes @ weights - ONE_HOT_LABELS) ** 2).sum() + RIDGE * (weights**2).sum()
    assert len(LABELS) - loss_reductions[:node_count].sum() == pytest.approx(expected)
