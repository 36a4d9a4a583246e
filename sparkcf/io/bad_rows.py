"""Record the input rows that `input.bad_rows = "skip"` skipped, and write them to a job's output directory."""

from collections.abc import Iterable
from functools import cache
from itertools import islice

import pyarrow as pa

from sparkcf.engine.context import BadRow, Context
from sparkcf.io.filesystem import FileSystemPath
from sparkcf.io.formula_escaping import ESCAPED_CSV_SUFFIX
from sparkcf.io.writers.text import iterate_text_chunks
from sparkcf.redaction import redact

# Readers of the output directory skip a name that starts with an underscore.
BAD_ROWS_FILE = f"_bad_rows{ESCAPED_CSV_SUFFIX}"
MAX_BAD_ROWS = 100_000


def record_bad_rows(rows: Iterable[BadRow], context: Context) -> None:
    """Append `rows` to `context.bad_rows`, up to a total of MAX_BAD_ROWS."""
    remaining_capacity = MAX_BAD_ROWS - len(context.bad_rows)
    context.bad_rows.extend(islice(rows, remaining_capacity))


def write_bad_rows(rows: Iterable[BadRow], output_directory: FileSystemPath) -> None:
    """Write `rows`, if there are any, to a CSV file in `output_directory`, with credentials in paths redacted."""
    redact_path = cache(redact)
    records = [row._asdict() | {"file": redact_path(row.file)} for row in rows]
    if not records:
        return
    with (output_directory / BAD_ROWS_FILE).create_from_local() as local_path, local_path.open("wb") as file:
        file.writelines(iterate_text_chunks(pa.Table.from_pylist(records), "csv"))
