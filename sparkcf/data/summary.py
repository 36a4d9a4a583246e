"""Summarize a dataset as the `data` object of model.json, run.json and `--json`."""

from collections.abc import Iterator
from datetime import UTC, datetime
from typing import TypedDict

import numpy as np

from sparkcf.data.dataset import Dataset
from sparkcf.data.distributed_matrix import USERS
from sparkcf.data.feedback import normalize_behavior_name
from sparkcf.io.readers.behavior_names import is_target_name

MAX_NAMED_USERS = 10


class RatingSummary(TypedDict):
    """The distribution of the ratings. `liked` is the positive threshold, or None for amounts."""

    count: int
    low: float
    high: float
    mean: float
    liked: float | None


class BehaviorSummary(TypedDict):
    """One behavior's event count and weight."""

    events: int
    weight: float


class DataSummary(TypedDict, total=False):
    """The counts, ranges and inferred rules of a dataset. The keys from `ratings` to `decisions` are optional."""

    rows_read: int
    dropped: dict[str, int]
    events: int
    users: int
    items: int
    ratings: RatingSummary
    target: str
    behaviors: dict[str, BehaviorSummary]
    first_second: float
    first_time: str
    last_second: float
    last_time: str
    outlier_users: list[str]
    decisions: list[str]
    attributes: dict[str, list[str]]


def summarize_dataset(dataset: Dataset) -> DataSummary:
    """Return the counts, ranges and inferred rules of `dataset`, as plain JSON."""
    statistics = dataset.statistics
    rules = dataset.feedback_rules
    summary = DataSummary(
        rows_read=dataset.rows_read,
        dropped=dict(dataset.dropped),
        events=statistics.event_count,
        users=dataset.users.count,
        items=dataset.items.count,
    )
    if dataset.has_ratings:
        ratings = dataset.ratings.statistics
        summary["ratings"] = RatingSummary(
            count=ratings.entry_count,
            low=ratings.minimum,
            high=ratings.maximum,
            mean=ratings.mean,
            liked=rules.positive_threshold,
        )
    if dataset.schema.has_behaviors:
        summary["target"] = rules.behaviors[rules.target_index]
        behaviors = zip(dataset.behaviors, statistics.behavior_counts.tolist(), rules.weights, strict=False)
        summary["behaviors"] = {name: BehaviorSummary(events=count, weight=weight) for name, count, weight in behaviors}
    if dataset.has_timestamps:
        summary["first_second"] = statistics.first_time
        summary["first_time"] = _format_iso_time(statistics.first_time)
        summary["last_second"] = statistics.last_time
        summary["last_time"] = _format_iso_time(statistics.last_time)
    if len(dataset.outlier_users):
        summary["outlier_users"] = [
            str(user_id) for user_id in dataset.users.ids.decode(dataset.outlier_users).to_pylist()
        ]
    decisions = [
        *dataset.cleaning_rules.decisions,
        *_describe_behavior_defaults(dataset),
        *_describe_outlier_users(dataset),
    ]
    if decisions:
        summary["decisions"] = decisions
    tables = {"users": dataset.users.table, "items": dataset.items.table}
    summary["attributes"] = {role: table.column_names for role, table in tables.items() if table is not None}
    return summary


def _format_iso_time(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="seconds")


def _describe_behavior_defaults(dataset: Dataset) -> Iterator[str]:
    """Yield a summary line for each rule that was inferred from the names of the behaviors."""
    rules = dataset.feedback_rules
    settings = dataset.config.events
    target = rules.behaviors[rules.target_index]
    if target and settings.target is None and not is_target_name(target):
        yield f"{target} is the only positive behavior, so it is the target (events.target overrides)"
    if rules.cancel_indices and settings.cancels is None:
        names = ", ".join(rules.behaviors[index] for index in rules.cancel_indices)
        yield f"negative, and excluded from the user's list: {names} (events.cancels overrides)"
    weighted_names = {normalize_behavior_name(name) for name in settings.weights}
    zero_weight_names = [
        name
        for index, name in enumerate(rules.behaviors)
        if not rules.weights[index] and index not in rules.cancel_indices and name not in weighted_names
    ]
    if zero_weight_names:
        yield f"not positive: {', '.join(zero_weight_names)} (events.weights overrides)"


def _describe_outlier_users(dataset: Dataset) -> Iterator[str]:
    """Yield a summary line that names the most active of the users whose events were sampled."""
    if not len(dataset.outlier_users):
        return
    event_counts = dataset.statistics.degrees[USERS]
    codes = dataset.outlier_users[np.argsort(-event_counts[dataset.outlier_users], kind="stable")][:MAX_NAMED_USERS]
    user_ids = dataset.users.ids.decode(codes).to_pylist()
    names = [
        f"{user_id!s:.60} ({count:,} events)" for user_id, count in zip(user_ids, event_counts[codes], strict=True)
    ]
    unnamed_count = len(dataset.outlier_users) - len(codes)
    if unnamed_count:
        names.append(f"{unnamed_count:,} more")
    omitted_count = dataset.statistics.event_count - dataset.capped.statistics.event_count
    yield (
        f"outlier users, such as guest ids or crawlers: {', '.join(names)}. Training omits "
        f"{omitted_count:,} of their events (events.outliers overrides)"
    )
