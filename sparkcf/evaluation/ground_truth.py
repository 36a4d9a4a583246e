"""Derive the test ratings and the relevant items from held-out events, and count them."""

from collections import Counter
from dataclasses import dataclass
from typing import TypedDict

import numpy as np

from sparkcf.data.feedback import FeedbackRules
from sparkcf.kernels.arrays import Array
from sparkcf.kernels.block import Block

IS_NEW_KEY = "is_new"


@dataclass(frozen=True, kw_only=True)
class GroundTruth:
    """The held-out data of one block of users. Row i of each field is the same user.

    Attributes:
        rated_events: The held-out events that have a rating.
        relevant_pairs: The (user, item) pairs that count as hits, with the array IS_NEW_KEY.
        user_groups: For each user, the group for `MetricAccumulator`.
    """

    rated_events: Block
    relevant_pairs: Block
    user_groups: Array

    @property
    def is_new(self) -> Array:
        """For each relevant pair, whether the user has no training event on the item."""
        return self.relevant_pairs.arrays[IS_NEW_KEY]

    def find_users_with_relevant_items(self) -> Array:
        """Return the rows of the users that ranking metrics are averaged over."""
        return np.flatnonzero(self.relevant_pairs.row_degrees)


class HeldOutCounts(TypedDict, total=False):
    """The size of a test set. These are JSON keys, and a count of 0 is omitted.

    Attributes:
        ratings: Held-out ratings.
        wanted: Relevant (user, item) pairs.
        wanted_new: Relevant pairs that have no training event.
        wanted_seen: Relevant pairs that `events.seen` excludes from lists.
        wanted_unknown: Relevant pairs whose item has no training event.
        list_users: Users with a relevant item.
        users: Users with a relevant item or a held-out rating.
        new_users: Those of `users` that have no training event.
    """

    ratings: int
    wanted: int
    wanted_new: int
    wanted_seen: int
    wanted_unknown: int
    list_users: int
    users: int
    new_users: int


class HeldOutSummary(HeldOutCounts):
    """The `held_out` object of `--json`: the first split's counts and `description`, and the number of `splits`."""

    description: str
    splits: int


def build_ground_truth(shard: tuple[Block, Block], feedback_rules: FeedbackRules, user_groups: Array) -> GroundTruth:
    """Return the ground truth of one block of users.

    Args:
        shard: The users' training events and their held-out events.
        feedback_rules: Decides which held-out events make an item relevant.
        user_groups: The group of every user of the split, by user code.
    """
    history, held_out = shard
    is_rated = ~np.isnan(held_out.ratings) if held_out.has_ratings else np.zeros(len(held_out.columns), bool)
    relevant_pairs = feedback_rules.select_relevant(held_out)
    is_new = ~contains_pairs(history, relevant_pairs.rows, relevant_pairs.columns)
    return GroundTruth(
        rated_events=held_out.filter(is_rated),
        relevant_pairs=relevant_pairs.with_arrays(**{IS_NEW_KEY: is_new}),
        user_groups=user_groups[held_out.row_slice],
    )


def count_held_out(shard: tuple[Block, GroundTruth], feedback_rules: FeedbackRules) -> Counter[str]:
    """Return the nonzero `HeldOutCounts` of one block of users.

    Args:
        shard: The users' training events and their ground truth.
        feedback_rules: Decides which training events make an item seen.
    """
    history, ground_truth = shard
    relevant_pairs = ground_truth.relevant_pairs
    seen_pairs = feedback_rules.select_seen(history)
    is_test_user = ground_truth.rated_events.row_degrees + relevant_pairs.row_degrees > 0
    counts = {
        "ratings": len(ground_truth.rated_events.columns),
        "wanted": len(relevant_pairs.columns),
        "wanted_new": ground_truth.is_new.sum(),
        "wanted_seen": contains_pairs(seen_pairs, relevant_pairs.rows, relevant_pairs.columns).sum(),
        "wanted_unknown": (relevant_pairs.columns >= history.column_count).sum(),
        "list_users": (relevant_pairs.row_degrees > 0).sum(),
        "users": is_test_user.sum(),
        "new_users": (is_test_user & (history.row_degrees == 0)).sum(),
    }
    return Counter({key: int(count) for key, count in counts.items() if count})


def contains_pairs(block: Block, rows: Array, columns: Array) -> Array:
    """Return whether `block` has an entry at each (`rows[i]`, `columns[i]`). Rows count from the block's first."""
    return block.find_entries(rows, columns) < len(block.columns)
