"""The `Scorer` interface between a fitted model and inference, and the types of its arguments."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from sparkcf.data.feedback import FeedbackRules, select_ratings
from sparkcf.kernels.arrays import Array, Sparse
from sparkcf.kernels.block import Block
from sparkcf.kernels.top_k import TopK


@dataclass(frozen=True)
class UserBatch:
    """A batch of users to score, with their events. Local row r of each of its blocks is the user `codes[r]`.

    Attributes:
        codes: The user codes. A code beyond the end of a model's arrays is a user that was not in the training data.
        has_new_events: A mask of the users with events since training, whom a scorer folds in from `events`.
        events: All events of these users.
        feedback_rules: Derives the positive interactions from `events`.
        weighted_interactions: Overrides `positive_interactions`, for a model with its own behavior weights.
    """

    codes: Array
    has_new_events: Array
    events: Block
    feedback_rules: FeedbackRules
    weighted_interactions: Block | None = None

    @staticmethod
    def from_block(events: Block, feedback_rules: FeedbackRules, has_new_events: Array | None = None) -> UserBatch:
        """Return the users of a block.

        Args:
            events: A block of the user × item event matrix.
            feedback_rules: Derives the positive interactions from `events`.
            has_new_events: A mask over the users of all blocks. By default no user has new events.
        """
        codes = np.arange(events.row_slice.start, events.row_slice.stop, dtype=np.int32)
        block_mask = np.zeros(len(codes), bool) if has_new_events is None else has_new_events[events.row_slice]
        return UserBatch(codes, block_mask, events, feedback_rules)

    def __len__(self) -> int:
        return len(self.codes)

    def take(self, rows: Array) -> UserBatch:
        """Return the users at the indices `rows`, without `weighted_interactions`."""
        return UserBatch(self.codes[rows], self.has_new_events[rows], self.events.take_rows(rows), self.feedback_rules)

    @cached_property
    def ratings(self) -> Block:
        """The rating of each rated (user, item) pair."""
        return select_ratings(self.events)

    @cached_property
    def positive_interactions(self) -> Block:
        """The strength of each (user, item) pair with positive feedback."""
        if self.weighted_interactions is not None:
            return self.weighted_interactions
        return self.feedback_rules.select_positive(self.events)


@dataclass(frozen=True)
class Pairs:
    """The (user, item) pairs to score.

    Attributes:
        rows: Each pair's user, as an index into a `UserBatch`.
        items: Each pair's item code.
        timestamps: Each pair's time in seconds since 1970, if it is known.
    """

    rows: Array
    items: Array
    timestamps: Array | None = None

    @staticmethod
    def from_block(block: Block) -> Pairs:
        """Return one pair for each entry of `block`."""
        timestamps = block.timestamps if block.has_timestamps else None
        return Pairs(block.rows, block.columns, timestamps)

    def __len__(self) -> int:
        return len(self.rows)

    def take(self, selection: Array | slice) -> Pairs:
        """Return the pairs at `selection`, which is an index array, a mask or a slice."""
        timestamps = None if self.timestamps is None else self.timestamps[selection]
        return Pairs(self.rows[selection], self.items[selection], timestamps)


@dataclass(frozen=True)
class ItemFilter:
    """The items that may be recommended to a `UserBatch`, in the form that `sparkcf.kernels.top_k` takes.

    Attributes:
        excluded: A user × item matrix with an entry at each pair that must not be recommended.
        allowed: A mask of the items that may be recommended to any user, or None for all items.
    """

    excluded: Sparse
    allowed: Array | None = None

    def take(self, rows: Array | slice) -> ItemFilter:
        """Return the filter of the users at `rows`."""
        return ItemFilter(self.excluded[rows], self.allowed)


@dataclass(frozen=True)
class ItemSimilarity:
    """A model's item-to-item similarity, from which `similar` and the `because` column are computed.

    Attributes:
        vectors: Item embeddings, which are compared by cosine.
        weights: An item × item matrix whose row j is the contribution of item j to the scores of other items. It
            takes precedence over `vectors`.
    """

    vectors: Array | None = None
    weights: Sparse = None


class Scorer(ABC):
    """The parameters of a fitted model, and its scoring methods.

    A subclass is a frozen dataclass of arrays, decorated with `@stored`. Each executor receives a complete copy.
    """

    @property
    def predicts_ratings(self) -> bool:
        """Whether the scores are predicted ratings. Otherwise they only rank items."""
        return False

    @property
    def supports_cold_start(self) -> bool:
        """Whether `score` accepts ids that were not in the training data. Otherwise the fallback scores them."""
        return False

    @property
    def has_sparse_scores(self) -> bool:
        """Whether only items linked to a user's history get a score, so `select_top_k` does not scan all items."""
        return False

    @abstractmethod
    def score(self, users: UserBatch, pairs: Pairs) -> Array:
        """Return an unclipped float32 score for each of the `pairs` of `users`. NaN selects the fallback."""

    @abstractmethod
    def select_top_k(self, users: UserBatch, k: int, item_filter: ItemFilter) -> TopK:
        """Return each user's top items. The caller fills the remaining positions by popularity.

        Args:
            users: The users to recommend to.
            k: The number of items per user.
            item_filter: The eligible items, with one row per user.
        """

    def prepare(self, users: UserBatch) -> Scorer:
        """Return a scorer for exactly these `users`, with the work common to `score` and `select_top_k` done."""
        return self

    def estimate_cost(self, users: UserBatch) -> Array:
        """Return, for each of `users`, an upper bound on the number of scores that `prepare` keeps in memory."""
        return np.zeros(len(users))

    def predict_interval(
        self, users: UserBatch, pairs: Pairs, scores: Array, level: float
    ) -> tuple[Array, Array] | None:
        """Return the lower and upper bounds of each pair's rating, or None if the model has no uncertainty estimate.

        Args:
            users: The users that `pairs.rows` refers to.
            pairs: The pairs to predict.
            scores: The score of each pair.
            level: The probability that a rating is within its bounds.
        """
        return None

    def get_item_similarity(self) -> ItemSimilarity | None:
        """Return the model's item-to-item similarity, or None if it has none."""
        return None

    def get_prediction_scorer(self) -> Scorer:
        """Return the component that `predict` uses."""
        return self

    def get_ranking_scorer(self) -> Scorer:
        """Return the component that `recommend` and `similar` use."""
        return self
