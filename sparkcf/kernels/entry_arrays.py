"""The named arrays that hold one element for each entry of a `Block`, of `Entries` or of a `Tile`."""

from collections.abc import Mapping

from sparkcf.kernels.arrays import Array

# model.json stores the first three keys, and their alphabetical order sorts the events of one pair.
BEHAVIOR_KEY = "kind"
TIMESTAMP_KEY = "time"
VALUE_KEY = "value"
BEHAVIOR_COUNTS_KEY = "counts"


class EntryArrays:
    """Typed access to the standard keys of `arrays`. A model may add keys of its own.

    `ratings`, `strengths` and `values` read the same array. Use the name that says what the entries are.
    """

    arrays: Mapping[str, Array]

    @property
    def has_ratings(self) -> bool:
        """Whether events have `ratings`."""
        return VALUE_KEY in self.arrays

    @property
    def has_timestamps(self) -> bool:
        """Whether the entries have `timestamps`."""
        return TIMESTAMP_KEY in self.arrays

    @property
    def has_behaviors(self) -> bool:
        """Whether events have `behaviors`."""
        return BEHAVIOR_KEY in self.arrays

    @property
    def ratings(self) -> Array:
        """For events: the rating column as float32, with NaN for an event that has no rating."""
        return self.arrays[VALUE_KEY]

    @property
    def strengths(self) -> Array:
        """For positive interactions: the strength of each pair, which is 1 for one target event."""
        return self.arrays[VALUE_KEY]

    @property
    def values(self) -> Array:
        """For any matrix: the value of each cell."""
        return self.arrays[VALUE_KEY]

    @property
    def timestamps(self) -> Array:
        """Seconds since 1970, as float64. For a pair, the time of its last event."""
        return self.arrays[TIMESTAMP_KEY]

    @property
    def behaviors(self) -> Array:
        """For events: an index into the dataset's behavior names, as uint8."""
        return self.arrays[BEHAVIOR_KEY]

    @property
    def behavior_counts(self) -> Array:
        """For pairs: the number of events of each behavior, as entries × behaviors."""
        return self.arrays[BEHAVIOR_COUNTS_KEY]
