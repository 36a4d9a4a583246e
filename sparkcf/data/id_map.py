"""The mapping between external ids and dense integer codes."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparkcf.errors import UserError
from sparkcf.io.arrow_types import FLOAT_ID_PATTERN, FLOAT_SUFFIX, is_text, to_id_text, unify_id_types
from sparkcf.kernels.arrays import Array

# The code of an unknown id. It exceeds the length of every array, so a bounds check detects it.
UNKNOWN = np.iinfo(np.int32).max

# An integer of up to 20 digits with no leading zero, and a type that holds all of those.
_CANONICAL_INTEGER_PATTERN = r"^(0|-?[1-9][0-9]{0,19})$"
_CANONICAL_INTEGER_TYPE = pa.decimal128(20, 0)


@dataclass(frozen=True)
class IdMap:
    """A bidirectional map between ids and codes. Ids are compared by their text, so 42, 42.0 and "42" are equal.

    Attributes:
        values: The id of each code, in the input's Arrow type.
    """

    values: pa.Array

    @staticmethod
    def from_distinct(distinct_ids: pa.Array) -> IdMap:
        """Assign codes to `distinct_ids` independently of the file format: integers by value, then other text."""
        if not is_text(distinct_ids.type):
            return IdMap(distinct_ids.sort())
        is_integer = pc.match_substring_regex(distinct_ids, _CANONICAL_INTEGER_PATTERN)
        integer_ids = distinct_ids.filter(is_integer)
        integer_order = pc.sort_indices(integer_ids.cast(_CANONICAL_INTEGER_TYPE))
        other_ids = distinct_ids.filter(pc.invert(is_integer))
        return IdMap(pa.concat_arrays([integer_ids.take(integer_order), other_ids.sort()]))

    def __len__(self) -> int:
        return len(self.values)

    def encode(self, ids: pa.Array | pa.ChunkedArray) -> Array:
        """Return the int32 code of each of `ids`, or UNKNOWN."""
        query_ids, known_ids = unify_id_types([ids, self.values])
        codes = pc.index_in(query_ids, known_ids)
        if codes.null_count and self._float_id_count:
            # The reader removes the suffix from a column of `12000.0`, but this map may have been stored with it.
            suffixed_ids = _add_float_suffix(query_ids)
            is_other_id = pc.is_in(suffixed_ids, query_ids)
            suffixed_codes = pc.if_else(is_other_id, None, pc.index_in(suffixed_ids, known_ids))
            codes = pc.coalesce(codes, suffixed_codes)
        return codes.fill_null(UNKNOWN).to_numpy().astype(np.int32, copy=False)

    def decode(self, codes: Array) -> pa.Array:
        """Return the id of each of `codes`, or null for a negative code."""
        return self.values.take(pa.array(codes, mask=codes < 0))

    def extend(self, ids: pa.Array, table_name: str) -> IdMap:
        """Return a map with the same codes and id type, followed by the new ids in sorted order.

        Args:
            ids: Known and new ids. They can repeat.
            table_name: The source of `ids`, for the error if a new id does not convert to this map's type.
        """
        new_ids = pc.unique(ids.filter(pa.array(self.encode(ids) == UNKNOWN)))
        if new_ids.type != self.values.type:
            new_ids = _cast_ids(new_ids, self.values.type, table_name)
        if len(new_ids) and 0 < self._float_id_count == len(self):
            new_ids = pc.unique(_add_float_suffix(new_ids))
        return IdMap(pa.concat_arrays([self.values, IdMap.from_distinct(new_ids).values]))

    @cached_property
    def _float_id_count(self) -> int:
        """The number of text ids that are an integer with the suffix `.0`."""
        if not is_text(self.values.type):
            return 0
        suffixed_ids = self.values.filter(pc.ends_with(self.values, FLOAT_SUFFIX))
        return pc.match_substring_regex(suffixed_ids, FLOAT_ID_PATTERN).true_count


def _cast_ids(ids: pa.Array, dtype: pa.DataType, table_name: str) -> pa.Array:
    """Cast `ids` to `dtype`, or raise UserError if that fails or changes the text of an id."""
    texts = to_id_text(ids)
    try:
        ids = texts.cast(dtype)
        # Arrow parses 007 as 7, which would merge two ids.
        invalid_ids = texts.filter(pc.not_equal(to_id_text(ids), texts))
    except pa.ArrowInvalid:
        # Non-integers sort first, so the message shows one of them if there is any.
        invalid_ids = texts.take(pc.sort_indices(pc.match_substring_regex(texts, _CANONICAL_INTEGER_PATTERN)))
    if len(invalid_ids):
        raise UserError(f"{table_name} has the id '{invalid_ids[0]}', but the log's ids are of type {dtype}.")
    return ids


def _add_float_suffix(ids: pa.Array | pa.ChunkedArray) -> pa.Array | pa.ChunkedArray:
    return pc.replace_substring_regex(ids, _CANONICAL_INTEGER_PATTERN, rf"\1{FLOAT_SUFFIX}")


def build_id_mismatch_error(table_name: str, role: str, ids: pa.Array, known_ids: IdMap) -> UserError:
    """Return the error for a table that has no id in common with the training log.

    Args:
        table_name: How the message names the table, such as "the --test table".
        role: `user` or `item`.
        ids: The table's ids. The first is shown as an example.
        known_ids: The ids of the training log.
    """
    cause = "it is empty"
    if len(ids):
        cause = f"its ids are like '{ids[0]!s:.80}', and the log's like '{known_ids.values[0]!s:.80}'"
    return UserError(f"{table_name} has no {role} id in common with the training log: {cause}.")
