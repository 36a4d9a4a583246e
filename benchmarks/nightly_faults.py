"""Faults of an event export. Each function takes a log with timestamps in seconds, and returns a damaged copy."""

from collections.abc import Callable

import numpy as np
import pandas as pd

from sparkcf.settings.base import SECONDS_PER_DAY

BOTS_PER_USER = 7
MISSING_DAY_COUNT = 12
WEEK_SECONDS = 7 * SECONDS_PER_DAY
ID_OFFSET = 10**9


def add_bots(events: pd.DataFrame) -> pd.DataFrame:
    """Add `BOTS_PER_USER` new users for each real one, who all buy the rarest item with the last event."""
    bot_ids = ID_OFFSET + np.arange(BOTS_PER_USER * events.user.nunique())
    rarest_item = events.item.value_counts().index[-1]
    bots = pd.DataFrame({"user": bot_ids, "item": rarest_item, "timestamp": events.timestamp.max(), "behavior": "buy"})
    return pd.concat([events, bots[events.columns]])


def rekey_users(events: pd.DataFrame) -> pd.DataFrame:
    """Give every user a new id."""
    return events.assign(user=events.user + ID_OFFSET)


def rekey_items(events: pd.DataFrame) -> pd.DataFrame:
    """Reassign the existing item ids at random, so that the set of ids is unchanged."""
    codes, item_ids = pd.factorize(events.item)
    return events.assign(item=np.random.default_rng(0).permutation(np.asarray(item_ids))[codes])


def drop_days(events: pd.DataFrame) -> pd.DataFrame:
    """Remove `MISSING_DAY_COUNT` consecutive days, up to a week before the last event."""
    end_time = events.timestamp.max() - WEEK_SECONDS
    return events[~events.timestamp.between(end_time - MISSING_DAY_COUNT * SECONDS_PER_DAY, end_time)]


def double_rows(events: pd.DataFrame) -> pd.DataFrame:
    """Repeat every row."""
    return pd.concat([events, events])


def anonymize_week(events: pd.DataFrame) -> pd.DataFrame:
    """Put the events of the last week but one under the user `NULL`."""
    end_time = events.timestamp.max() - WEEK_SECONDS
    is_in_week = events.timestamp.between(end_time - WEEK_SECONDS, end_time)
    return events.assign(user=events.user.astype(str).mask(is_in_week, "NULL"))


def stop_purchases(events: pd.DataFrame, start_time: float) -> pd.DataFrame:
    """Remove the purchases from `start_time` on. Without behaviors, every event is a purchase."""
    is_purchase = events.behavior == "buy" if "behavior" in events else True
    return events[~(is_purchase & (events.timestamp >= start_time))]


# The faults of a single night.
FAULTS: dict[str, Callable[[pd.DataFrame], pd.DataFrame]] = {
    "Bots buy one item": add_bots,
    "User ids are re-keyed": rekey_users,
    "Item ids are permuted": rekey_items,
    "12 days are missing": drop_days,
    "The log is doubled": double_rows,
    "A week is under user `NULL`": anonymize_week,
}
