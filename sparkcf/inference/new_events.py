"""Read the events since training (`--fresh`), and encode them with a model's ids and behaviors."""

import numpy as np

from sparkcf.data.cleaning import CleaningRules, clean_events
from sparkcf.data.encoding import FactorizedBatch, ScannedTable, scan_table
from sparkcf.data.id_map import IdMap, build_id_mismatch_error
from sparkcf.data.outliers import MIN_GAP_DAYS_AFTER, get_max_event_day
from sparkcf.engine.base import Shards
from sparkcf.engine.context import Context
from sparkcf.errors import UserError
from sparkcf.inference.fitted_model import FittedModel
from sparkcf.io.readers.behavior_names import is_cancellation_name, is_negative_name, is_target_name
from sparkcf.io.readers.table_reader import Source, read_table
from sparkcf.io.readers.table_specs import NEW_EVENTS_SPEC
from sparkcf.io.readers.validation import ValidatedBatch
from sparkcf.kernels.arrays import Array
from sparkcf.kernels.block import Entries
from sparkcf.progress import logger
from sparkcf.settings.base import SECONDS_PER_DAY
from sparkcf.settings.feedback import EventSettings

# If the new events have more items than this and all are unknown, their ids differ from those of the training log.
MAX_ITEMS_WITHOUT_MATCH = 20


def read_new_events(model: FittedModel, source: Source | Shards[ValidatedBatch], context: Context) -> ScannedTable:
    """Read, scan and clean the events since training.

    Args:
        model: The fitted model, whose cleaning rules apply.
        source: A table, or batches that have already been read.
        context: The session and the settings.
    """
    batches = source if isinstance(source, Shards) else read_table(source, NEW_EVENTS_SPEC, context)
    return _clean_new_events(model, scan_table(batches), context.config.events)


def encode_new_events(model: FittedModel, new_events: ScannedTable, user_ids: IdMap) -> Shards[Entries]:
    """Return the new events whose item and behavior the model knows, as user and item codes.

    Args:
        model: The fitted model.
        new_events: The result of `read_new_events`.
        user_ids: The model's user ids, extended with those of `new_events`.

    Raises:
        UserError: The item ids or the behavior names do not match the model's.
    """
    behaviors = model.feedback_rules.behaviors
    if not model.schema.has_behaviors:
        # Every event then counts as the target behavior, which a negative one such as a return must not.
        behaviors = tuple(name for name in new_events.behaviors if not is_negative_name(name))
    _validate_behaviors(new_events, behaviors)
    _validate_items(model, new_events)
    return _encode_events(model, new_events, user_ids, behaviors)


def encode_unknown_cancellations(
    model: FittedModel, new_events: ScannedTable, user_ids: IdMap
) -> Shards[Entries] | None:
    """Return the pairs with a return or a dislike that the model has no rule for, or None if there are none.

    Args:
        model: The fitted model.
        new_events: The result of `read_new_events`.
        user_ids: The model's user ids, extended with those of `new_events`.
    """
    unknown_behaviors = set(new_events.behaviors) - set(model.feedback_rules.behaviors)
    cancellations = tuple(filter(is_cancellation_name, unknown_behaviors))
    if not cancellations:
        return None
    return _encode_events(model, new_events, user_ids, cancellations).map(_drop_arrays)


def find_last_event_times(new_events: ScannedTable, user_ids: IdMap) -> Array:
    """Return the time of the last of `new_events`, on any item, for each of `user_ids`.

    The time is +inf for a user whose events have no timestamp, and -inf for a user with no event.
    """
    last_times = np.full(len(user_ids), -np.inf)
    for batch_user_ids, batch_times in new_events.batches.stream(_find_last_times_in_batch):
        codes = user_ids.encode(batch_user_ids)
        last_times[codes] = np.maximum(last_times[codes], batch_times)
    return last_times


def _clean_new_events(model: FittedModel, new_events: ScannedTable, settings: EventSettings) -> ScannedTable:
    """Apply the model's unrated values to `new_events`, and drop those that are dated in the future."""
    last_day = np.inf
    if "times" in settings.outliers:
        last_training_day = model.metadata["data"].get("last_second", 0) // SECONDS_PER_DAY
        last_day = max(get_max_event_day(), last_training_day + MIN_GAP_DAYS_AFTER)
    rules = CleaningRules(unrated_values=model.feedback_rules.unrated_values, day_range=(-np.inf, last_day))
    cleaned_events = clean_events(new_events, rules)
    dropped_count = new_events.row_count - cleaned_events.row_count
    if dropped_count > 0:
        logger.warning("dropped %s events of the --fresh log that are dated in the future", f"{dropped_count:,}")
    return cleaned_events


def _validate_behaviors(new_events: ScannedTable, known_behaviors: tuple[str, ...]) -> None:
    """Warn about unknown behaviors, or raise UserError if one of them may be the target under another name."""
    unknown_behaviors = sorted(set(new_events.behaviors) - set(known_behaviors))
    if not unknown_behaviors:
        return
    names = ", ".join(unknown_behaviors)
    has_positive = not all(map(is_negative_name, unknown_behaviors))
    is_all_unknown = len(unknown_behaviors) == len(new_events.behaviors)
    # Ignoring another name for a purchase would recommend what was just bought.
    if has_positive and (is_all_unknown or any(map(is_target_name, unknown_behaviors))):
        raise UserError(f"the --fresh log has {names}, and the model knows {', '.join(known_behaviors)}.")
    logger.warning("the model has no weight for %s in the --fresh log: ignored until the model is retrained", names)


def _validate_items(model: FittedModel, new_events: ScannedTable) -> None:
    """Report new items, or raise UserError if many are all unknown: ignoring them would recommend seen items."""
    codes = model.items.ids.encode(new_events.items)
    is_in_catalog = codes < len(model.items.ids)
    if len(codes) > MAX_ITEMS_WITHOUT_MATCH and not is_in_catalog.any():
        mismatch = build_id_mismatch_error(NEW_EVENTS_SPEC.name, "item", new_events.items, model.items.ids)
        raise UserError(f"{mismatch} The model knows none of the {len(codes):,} items.")
    new_item_count = int((codes >= model.items.count).sum())
    if new_item_count:
        logger.info(
            "%d items in the --fresh log are new since training, and cannot be listed until the model is retrained",
            new_item_count,
        )


def _encode_events(
    model: FittedModel, new_events: ScannedTable, user_ids: IdMap, behaviors: tuple[str, ...]
) -> Shards[Entries]:
    """Encode the events that have one of `behaviors` and an item of the training log."""
    shape = (len(user_ids), model.items.count)
    return new_events.batches.map(FactorizedBatch.encode, user_ids, model.items.ids, shape, behaviors)


def _drop_arrays(entries: Entries) -> Entries:
    return Entries(entries.rows, entries.columns, {})


def _find_last_times_in_batch(batch: FactorizedBatch) -> tuple[Array, Array]:
    """Return the distinct user ids of `batch`, and the time of each one's last event."""
    entries = batch.entries
    last_times = np.full(len(batch.users), -np.inf)
    np.maximum.at(last_times, entries.rows, entries.timestamps if entries.has_timestamps else np.inf)
    return batch.users, last_times
