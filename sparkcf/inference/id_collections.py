"""Accept a Python collection of ids, such as a list or a pandas Series, in place of a filter's table."""

import os
import re
from collections.abc import Mapping, Sequence, Set
from numbers import Number
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparkcf.data.id_map import IdMap
from sparkcf.engine.context import Context
from sparkcf.errors import UserError
from sparkcf.inference.id_matching import mark_known_ids, sample_ids
from sparkcf.io.arrow_types import is_text
from sparkcf.io.filesystem import FileSystemPath, resolve_path
from sparkcf.io.readers.table_reader import Source

DATA_FILE_PATTERN = r"(?i)\.(csv|tsv|txt|jsonl?|parquet|orc|gz|bz2|zst)$"


def convert_id_collection(source: Any, role: str, id_maps: Sequence[IdMap], context: Context) -> Source:
    """Return a collection of ids as a table, a collection of paths as a list, and any other source unchanged.

    Args:
        source: The value of a filter argument.
        role: `user` or `item`, the name of the table's column.
        id_maps: The known ids of `role`, starting with the model's. They tell ids from paths.
        context: The session, which resolves paths.
    """
    is_vector = isinstance(source, np.ndarray) or getattr(source, "ndim", None) == 1
    is_collection = is_vector or isinstance(source, Sequence | Set)
    if not is_collection or isinstance(source, str | bytes | Mapping):
        return source
    values = source.tolist() if is_vector else list(source)
    value_types = set(map(type, values))
    if any(issubclass(value_type, os.PathLike | FileSystemPath) for value_type in value_types):
        return values
    if not all(issubclass(value_type, str | Number) for value_type in value_types):
        raise UserError(f"a list of ids must hold only integers or text, not {values!r:.60}. Pass pairs as a table.")
    try:
        ids = pa.array(values)
    except pa.ArrowException, OverflowError:  # Integers are mixed with text, or exceed int64.
        ids = pa.array(map(str, values), pa.string())
    is_unknown_text = is_text(ids.type) and not mark_known_ids(ids, id_maps).any()
    if is_unknown_text and _is_path(ids[0].as_py(), id_maps[0], context):
        return values
    return pa.table({role: ids})


def _is_path(text: str, model_ids: IdMap, context: Context) -> bool:
    """Return whether the unknown id `text` is a path. A missing file must be reported, and not be taken for an id."""
    has_file_extension = re.search(DATA_FILE_PATTERN, text) is not None
    if "/" in text:
        model_ids_have_slashes = pc.any(pc.match_substring(sample_ids(model_ids.values), "/")).as_py()
        return not model_ids_have_slashes or has_file_extension or os.path.exists(text)
    if has_file_extension:
        return True
    if not text.strip() or ":" in text:
        return False
    return bool(resolve_path(context.spark, text).expand_glob())
