"""Hive-style partition directories, such as `day=2026-01-31`, as columns."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from urllib.parse import unquote

import pyarrow as pa

from sparkcf.io.readers.raw_batch import RawBatch

HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"


def parse_partition_values(path: str) -> dict[str, str | None]:
    """Return the key and the decoded value of each partition directory above the file `path`."""
    pairs = (name.split("=", 1) for name in path.split("/")[:-1] if re.match(r"\w+=", name))
    return {key: None if value == HIVE_NULL else unquote(value) for key, value in pairs}


def find_partition_keys(paths: Sequence[str], roots: Sequence[str]) -> list[str]:
    """Return the keys of the partition directories between any of `roots` and the files `paths`."""
    relative_paths = (path.removeprefix(root) for root in roots for path in paths if path.startswith(root))
    return list(dict.fromkeys(key for path in relative_paths for key in parse_partition_values(path)))


def add_partition_columns(batches: Iterable[RawBatch], partition_keys: list[str]) -> Iterator[RawBatch]:
    """Add to each of `batches` a column for each of `partition_keys` that its path has and its file lacks."""
    for batch in batches:
        table = batch.table
        for key, value in parse_partition_values(batch.origin).items():
            existing_names = map(str.lower, (*table.column_names, *batch.unread_columns))
            if key in partition_keys and key.lower() not in existing_names:
                table = table.append_column(key, pa.repeat(pa.scalar(value, pa.string()), len(table)))
        yield replace(batch, table=table)
