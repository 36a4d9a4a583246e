"""The result of training: the scorer, its fallback, the id maps and the training events."""

from dataclasses import dataclass
from typing import Any, TypedDict

from sparkcf.data.attributes import EntityTable
from sparkcf.data.feedback import FeedbackRules
from sparkcf.data.schema import EventSchema
from sparkcf.data.summary import DataSummary
from sparkcf.engine.base import Shards
from sparkcf.kernels.arrays import Array
from sparkcf.kernels.block import Block
from sparkcf.scorers.base import Scorer
from sparkcf.scorers.fallback import Fallback

# The values of the `source` output column, and their indices.
SOURCES = ("model", "fallback", "fold_in")
MODEL = 0
FALLBACK = 1
FOLD_IN = 2


class ModelMetadata(TypedDict):
    """The descriptive keys of model.json."""

    algorithm: str
    settings: dict[str, Any]
    """The seed, the settings of each algorithm that was fitted, and the `columns.*` and `events.*` overrides."""
    data: DataSummary
    training: dict[str, Any]
    """What the algorithm recorded, such as its learning `curve` and the `seconds` of each phase."""


@dataclass(frozen=True)
class FittedModel:
    """Everything that inference needs, and that a model directory stores.

    Attributes:
        scorer: The fitted algorithm.
        fallback: Scores the users and items that `scorer` cannot.
        feedback_rules: Which events are positive, and which exclude an item from a list.
        users: The user ids and attributes.
        items: The item ids and attributes.
        history: The training events, in blocks of consecutive users.
        block_bounds: (blocks + 1,) the first user code of each block of `history`, and then the user count.
        user_event_counts: (users,) the number of events of each user in `history`.
        schema: The optional fields that the events have.
        metadata: The algorithm, its settings, a summary of the data and the training record.
    """

    scorer: Scorer
    fallback: Fallback
    feedback_rules: FeedbackRules
    users: EntityTable
    items: EntityTable
    history: Shards[Block]
    block_bounds: Array
    user_event_counts: Array
    schema: EventSchema
    metadata: ModelMetadata
