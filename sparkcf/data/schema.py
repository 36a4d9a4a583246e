"""The optional fields of an event, and which of them a dataset has."""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from sparkcf.kernels.entry_arrays import BEHAVIOR_KEY, TIMESTAMP_KEY, VALUE_KEY


@dataclass(frozen=True, kw_only=True)
class EventField:
    """One optional field of an event, with its name in each representation.

    Attributes:
        role: Its column in a validated input table.
        key: Its array in a `Block`.
        default: The value of an event that lacks it, in the array's dtype.
        stored_column: Its column in a model's `history/` directory.
    """

    role: str
    key: str
    default: np.generic
    stored_column: pa.Field


BEHAVIOR = EventField(
    role="behavior", key=BEHAVIOR_KEY, default=np.uint8(0), stored_column=pa.field("behavior_code", pa.int16())
)
TIMESTAMP = EventField(
    role="timestamp", key=TIMESTAMP_KEY, default=np.float64(0), stored_column=pa.field("time", pa.float64())
)
RATING = EventField(
    role="rating", key=VALUE_KEY, default=np.float32(np.nan), stored_column=pa.field("rating", pa.float32())
)
EVENT_FIELDS = (BEHAVIOR, TIMESTAMP, RATING)


@dataclass(frozen=True, kw_only=True)
class EventSchema:
    """Which optional fields the events of a dataset have."""

    has_behaviors: bool
    has_timestamps: bool
    has_ratings: bool

    @staticmethod
    def from_keys(keys: Collection[str]) -> EventSchema:
        """Return the schema of events whose arrays have the names in `keys`."""
        return EventSchema(
            has_behaviors=BEHAVIOR.key in keys, has_timestamps=TIMESTAMP.key in keys, has_ratings=RATING.key in keys
        )

    @property
    def fields(self) -> tuple[EventField, ...]:
        """The fields that are present, in their stored order."""
        is_present = (self.has_behaviors, self.has_timestamps, self.has_ratings)
        return tuple(field for field, present in zip(EVENT_FIELDS, is_present, strict=True) if present)

    @property
    def keys(self) -> tuple[str, ...]:
        """The array names of `fields`."""
        return tuple(field.key for field in self.fields)
