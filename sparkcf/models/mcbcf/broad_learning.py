"""A broad learning system (BLS) that classifies rating levels, and can be trained incrementally.

With the mapped nodes Z = relu(inputs · W_z), the enhancement nodes H = relu(Z · W_h), A = [Z | H] and the one-hot
labels Y, the output weights solve (AᵀA + ridge·I) W = AᵀY.

The executors sum AᵀA and AᵀY, and the driver solves the equations. The system stores both sums, so adding examples
or nodes gives the same weights as a fit from scratch.
"""

from dataclasses import dataclass, field, replace

import numpy as np

from sparkcf.engine.base import Shards
from sparkcf.engine.xgboost_training import TrainingExamples
from sparkcf.io.serialization import stored
from sparkcf.kernels.arrays import Array
from sparkcf.kernels.broad_learning import compute_nodes, compute_normal_equations, solve_output_weights


@stored("broad")
@dataclass(frozen=True)
class BroadLearningSystem:
    """The random layers, the normal equations and their solution. The last row of each layer holds its biases."""

    levels: Array
    """The sorted rating levels. A rating's label is the nearest level."""
    mapping_layer: Array = field(metadata={"stored_name": "mapping"})
    """W_z, (inputs + 1) × mapped nodes."""
    enhancement_layer: Array = field(metadata={"stored_name": "enhancing"})
    """W_h, (mapped nodes + 1) × enhancement nodes."""
    ridge: float
    gram: Array
    """AᵀA, nodes × nodes."""
    moments: Array
    """AᵀY, nodes × levels."""
    output_weights: Array = field(metadata={"stored_name": "weights"})
    """W, nodes × levels."""

    @staticmethod
    def create_untrained(levels: Array, mapping_layer: Array, ridge: float) -> BroadLearningSystem:
        """Return a system with the nodes of `mapping_layer`, no enhancement nodes and no examples."""
        node_count = mapping_layer.shape[1]
        zeros = np.zeros((node_count, len(levels)))
        return BroadLearningSystem(
            levels=levels,
            mapping_layer=mapping_layer,
            enhancement_layer=np.zeros((node_count + 1, 0), np.float32),
            ridge=ridge,
            gram=np.zeros((node_count, node_count)),
            moments=zeros,
            output_weights=zeros,
        )

    def with_examples(self, examples: Shards[TrainingExamples]) -> BroadLearningSystem:
        """Return the system trained on `examples` too. Earlier examples are not read again."""
        gram, moments = examples.sum(_sum_equations, self.levels, self.mapping_layer, self.enhancement_layer, 0)
        return self._with_equations(self.gram + gram, self.moments + moments)

    def with_enhancement_nodes(self, layer: Array, examples: Shards[TrainingExamples]) -> BroadLearningSystem:
        """Return the system with more enhancement nodes. Only the new nodes' equations are computed.

        Args:
            layer: (Mapped nodes + 1) × new nodes.
            examples: All the examples that the system has been trained on.
        """
        old_node_count = len(self.gram)
        enhancement_layer = np.hstack([self.enhancement_layer, layer])
        new_gram_rows, new_moments = examples.sum(
            _sum_equations, self.levels, self.mapping_layer, enhancement_layer, old_node_count
        )
        gram = np.block([[self.gram, new_gram_rows[:, :old_node_count].T], [new_gram_rows]])
        moments = np.vstack([self.moments, new_moments])
        return replace(self, enhancement_layer=enhancement_layer)._with_equations(gram, moments)

    def compute_outputs(self, inputs: Array) -> Array:
        """Return A W for `inputs`, as rows × levels: approximately the probability of each level."""
        weights = self.output_weights.astype(np.float32)
        batches = compute_nodes(inputs, self.mapping_layer, self.enhancement_layer)
        return np.vstack([nodes @ weights for _, nodes in batches])

    def _with_equations(self, gram: Array, moments: Array) -> BroadLearningSystem:
        output_weights, _ = solve_output_weights(gram, moments, self.ridge)
        return replace(self, gram=gram, moments=moments, output_weights=output_weights)


def _sum_equations(
    examples: TrainingExamples, levels: Array, mapping_layer: Array, enhancement_layer: Array, start_node: int
) -> tuple[Array, Array]:
    """Return a shard's rows of AᵀA and AᵀY, from node `start_node` on."""
    midpoints = (levels[1:] + levels[:-1]) / 2
    one_hot_labels = np.eye(len(levels))[np.searchsorted(midpoints, examples.labels)]
    return compute_normal_equations(examples.features, one_hot_labels, mapping_layer, enhancement_layer, start_node)
