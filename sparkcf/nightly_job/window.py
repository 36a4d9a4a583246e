"""The time range of the events that a run trains on."""

import math
from collections import Counter
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta

import pyarrow as pa

from sparkcf.data.schema import TIMESTAMP
from sparkcf.engine.base import Shards
from sparkcf.engine.context import Context
from sparkcf.io.readers.table_reader import Source, read_table
from sparkcf.io.readers.table_specs import EVENTS_SPEC
from sparkcf.io.readers.validation import ValidatedBatch
from sparkcf.settings.nightly import NightlySettings

# The key of `dropped` for the rows that a window excludes.
OUTSIDE_WINDOW = "outside the window"


@dataclass(frozen=True)
class Window:
    """The half-open time range [start, end)."""

    start: datetime
    end: datetime

    @staticmethod
    def from_settings(as_of: datetime, settings: NightlySettings) -> Window:
        """Return the `settings.window_days` days before `as_of`, or all time before it if that is unset."""
        if not settings.window_days:
            return Window(datetime.min.replace(tzinfo=UTC), as_of)
        return Window(as_of - timedelta(days=settings.window_days), as_of)

    def overlaps(self, other: Window) -> bool:
        """Return whether this range and `other` have a time in common."""
        return other.end > self.start and other.start < self.end

    def read_until_end(self, source: Source, context: Context) -> Shards[ValidatedBatch]:
        """Read lazily the rows of `source` before `end`, including those before `start`, under `context`'s settings."""
        return read_table(source, EVENTS_SPEC, context).map(_filter_by_time, -math.inf, self.end.timestamp())

    def select_rows(self, events: Shards[ValidatedBatch]) -> Shards[ValidatedBatch]:
        """Return the rows of `events` that are in the window."""
        return events.map(_filter_by_time, self.start.timestamp(), self.end.timestamp())


def _filter_by_time(batch: ValidatedBatch, start: float, end: float) -> ValidatedBatch:
    """Keep the rows with a timestamp in [start, end), and count the others as dropped. Without timestamps, keep all."""
    if TIMESTAMP.role not in batch.table.column_names:
        return batch
    timestamps = batch.table[TIMESTAMP.role].to_numpy()
    is_inside = (timestamps >= start) & (timestamps < end)
    if is_inside.all():
        return batch
    dropped = batch.dropped + Counter({OUTSIDE_WINDOW: int((~is_inside).sum())})
    return replace(batch, table=batch.table.filter(pa.array(is_inside)), dropped=dropped)
