"""Build the histories and recommendations of a few users, with item names, for the report and the demo."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from sparkcf.data.attributes import EntityTable
from sparkcf.engine.context import Context
from sparkcf.evaluation.ground_truth import contains_pairs
from sparkcf.inference.explain import explain_recommendations
from sparkcf.inference.fitted_model import FALLBACK, FittedModel
from sparkcf.inference.recommend import create_recommender
from sparkcf.kernels.arrays import Array
from sparkcf.kernels.block import Block, Entries
from sparkcf.kernels.hashing import hash_keys
from sparkcf.scorers.base import UserBatch

MAX_HISTORY_LENGTH = 8
MAX_LIST_LENGTH = 10
# Users in this range are sampled first: they have enough events to show preferences, and few enough to read.
MIN_TYPICAL_EVENT_COUNT = 5
MAX_TYPICAL_EVENT_COUNT = 200
NO_ITEM = -1


@dataclass(frozen=True, kw_only=True)
class SampleRecommendation:
    """One item of a sample list.

    Attributes:
        item: The item's name, or its id if it has none.
        because: The name of the history item that contributes most to the score, or an empty string.
        is_in_history: Whether the user has an event on the item.
        is_fallback: Whether the item comes from the popularity fallback.
    """

    item: str
    because: str
    is_in_history: bool
    is_fallback: bool

    @property
    def explanation(self) -> str:
        """The text to show beside the item, which is empty if the model gives no explanation."""
        if self.is_in_history:
            return "already in their history"
        if self.is_fallback:
            return "popular"
        return f"because of {self.because}" if self.because else ""


class HistoryItem(NamedTuple):
    """An item's name, and the user's behaviors and rating on it, such as "view, buy, rated 4"."""

    item: str
    feedback: str


@dataclass(frozen=True, kw_only=True)
class SampleList:
    """One user's recommendations, with an excerpt of the history.

    Attributes:
        user: The user's id.
        event_count: The number of the user's training events.
        history: First the items that `recommendations` mention, then those with a target event, then the latest.
        recommendations: The list, in rank order.
    """

    user: str
    event_count: int
    history: list[HistoryItem]
    recommendations: list[SampleRecommendation]


def build_sample_lists(
    model: FittedModel,
    context: Context,
    *,
    count: int = 3,
    top: int = MAX_LIST_LENGTH,
    allowed_items: Array | None = None,
) -> list[SampleList]:
    """Return the lists of a few typical users. Every model of one dataset gets the same users.

    Args:
        model: The model that recommends.
        context: Supplies the `recommend.*` settings.
        count: The number of users.
        top: The length of each list, which is limited to MAX_LIST_LENGTH.
        allowed_items: For each item code, whether it may be listed. None allows all.
    """
    if not count:
        return []
    users = _collect_users(model, _sample_user_codes(model.user_event_counts, count))
    recommender = create_recommender(model, context, top=min(top, MAX_LIST_LENGTH), allowed_items=allowed_items)
    top_k, sources = recommender(users)

    # Each of these has one element per recommendation.
    rows, item_codes = top_k.to_pairs()
    is_fallback = sources[top_k.columns >= 0] == FALLBACK
    is_in_history = contains_pairs(users.events, rows, item_codes)
    because_codes = explain_recommendations(recommender.scorer.get_item_similarity(), users, rows, item_codes)
    because_codes = np.where(is_fallback, NO_ITEM, because_codes)
    item_names = _get_item_names(model.items, item_codes)
    because_names = _get_item_names(model.items, because_codes)

    samples = []
    for row, user_id in enumerate(model.users.ids.decode(users.codes).to_pylist()):
        indices = np.flatnonzero(rows == row)
        recommendations = [
            SampleRecommendation(
                item=item_names[index],
                because=because_names[index],
                is_in_history=bool(is_in_history[index]),
                is_fallback=bool(is_fallback[index]),
            )
            for index in indices
        ]
        mentioned_codes = np.concatenate([item_codes[indices], because_codes[indices]])
        sample = SampleList(
            user=str(user_id),
            event_count=int(model.user_event_counts[users.codes[row]]),
            history=_summarize_history(users.take(np.array([row])), model.items, mentioned_codes),
            recommendations=recommendations,
        )
        samples.append(sample)
    return samples


def _sample_user_codes(event_counts: Array, count: int) -> Array:
    """Return the sorted codes of `count` users, chosen by hash, preferring those with a typical event count."""
    is_atypical = (event_counts < MIN_TYPICAL_EVENT_COUNT) | (event_counts > MAX_TYPICAL_EVENT_COUNT)
    order = np.lexsort((hash_keys(0, np.arange(len(event_counts))), is_atypical))
    return np.sort(order[event_counts[order] > 0][:count]).astype(np.int32)


def _collect_users(model: FittedModel, user_codes: Array) -> UserBatch:
    """Collect the training events of the sorted `user_codes` on the driver."""
    entries = Entries.concatenate(model.history.collect(_select_user_events, user_codes))
    events = Block.from_entries(entries, 0, len(user_codes), model.items.count)
    has_new_events = np.zeros(len(user_codes), bool)
    return UserBatch(user_codes, has_new_events, events, model.feedback_rules)


def _select_user_events(events: Block, user_codes: Array) -> Entries:
    """Return the events of the sorted `user_codes`, with an index into `user_codes` as the row."""
    selected = events.filter(np.isin(events.row_codes, user_codes))
    rows = np.searchsorted(user_codes, selected.row_codes).astype(np.int32)
    return Entries(rows, selected.columns, selected.arrays)


def _summarize_history(user: UserBatch, items: EntityTable, mentioned_codes: Array) -> list[HistoryItem]:
    """Return up to MAX_HISTORY_LENGTH items of a single `user`: `mentioned_codes`, then targets, then the latest."""
    feedback_rules = user.feedback_rules
    pairs = feedback_rules.count_behaviors(user.events)
    latest_first = -pairs.timestamps if pairs.has_timestamps else np.arange(len(pairs.columns))
    lacks_target_event = pairs.behavior_counts[:, feedback_rules.target_index] == 0
    is_unmentioned = ~np.isin(pairs.columns, mentioned_codes)
    order = np.lexsort((latest_first, lacks_target_event, is_unmentioned))
    item_codes = pairs.columns[order[:MAX_HISTORY_LENGTH]]
    return [
        HistoryItem(name, _describe_feedback(user, code))
        for name, code in zip(_get_item_names(items, item_codes), item_codes, strict=True)
    ]


def _describe_feedback(user: UserBatch, item_code: int) -> str:
    """List the behaviors of a single `user` on one item, by increasing weight, and then the rating."""
    feedback_rules = user.feedback_rules
    is_on_item = user.events.columns == item_code
    behavior_indices = np.unique(feedback_rules.get_behavior_indices(user.events)[is_on_item]).tolist()
    behavior_indices.sort(key=lambda index: feedback_rules.weights[index])
    labels = [feedback_rules.behaviors[index] for index in behavior_indices]
    if user.events.has_ratings:
        labels += [f"rated {rating:g}" for rating in user.ratings.ratings[user.ratings.columns == item_code]]
    # A dataset with no behavior column has one behavior, whose name is empty.
    return ", ".join(label for label in labels if label)


def _get_item_names(items: EntityTable, codes: Array) -> list[str]:
    """Return each item's name, or its id if it has none, or an empty string for NO_ITEM."""
    ids = items.ids.decode(codes).to_pylist()
    labels = ids if items.labels is None else items.labels.take(codes.clip(0)).to_pylist()
    return ["" if item_id is None else str(label or item_id) for item_id, label in zip(ids, labels, strict=True)]
