"""Identify the entries of a directory that sparkcf wrote. No other entry is ever deleted.

An entry is a relative path, which ends in "/" for a directory. A complete directory lists its entries, the manifest,
in the marker file. For an incomplete directory, and below a subdirectory that a manifest lists only by name, a layout
decides: a regular expression for the entries that sparkcf's writers create.
"""

import json
import re
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import PurePosixPath

from sparkcf.errors import UserError
from sparkcf.io.bad_rows import BAD_ROWS_FILE
from sparkcf.io.filesystem import FileSystemPath

# Readers of Parquet skip names that start with an underscore.
MARKER_FILE = "_SPARKCF"

# The part files of sparkcf's own writers, and then the files of Spark's.
_TABLE_ENTRIES = (
    r"part-\d{5,}(\.parquet|\.json|\.sparkcf\.csv)"
    r"|part-\d{5,}-[0-9a-f-]{36}[-.]c\d{3}(\.\w+)?\.(parquet|txt)|_SUCCESS|_temporary/.*"
)
_ARRAY_FILES = r"(scorer|fallback|meaning)(\.\w+)*\.parquet"
_MODEL_ENTRIES = rf"model\.json|(users|items)\.parquet|arrays/({_ARRAY_FILES})?|history/({_TABLE_ENTRIES})?"
_COMMON_ENTRIES = rf"{MARKER_FILE}|{re.escape(BAD_ROWS_FILE)}|report\.html|model/({_MODEL_ENTRIES})?"

# The output directory of any command except `nightly`.
OUTPUT_LAYOUT = (
    rf"{_COMMON_ENTRIES}|{_MODEL_ENTRIES}|{_TABLE_ENTRIES}|recommendations/({_TABLE_ENTRIES})?"
    r"|metrics\.json|best\.toml|events\.parquet"
)
# The directory of one nightly run.
RUN_LAYOUT = rf"{_COMMON_ENTRIES}|(run|profile)\.json|(recommendations|similar|fallback|seen)/({_TABLE_ENTRIES})?"

_ARRAY_DIRECTORIES = ("arrays/", "model/arrays/")
# Hadoop's checksum file, or the temporary file of `FileSystemPath.write_text`. Group 1 is the main file's name.
_AUXILIARY_FILE_NAME = re.compile(r"(?<![^/])\.([^/]+)\.(?:crc|[0-9a-f]{32}\.tmp)$")


def write_manifest(directory: FileSystemPath, entries: Iterable[str] = ()) -> None:
    """Write the marker of `directory`. An empty list of `entries` marks the directory as incomplete."""
    (directory / MARKER_FILE).write_text(json.dumps(list(entries)))


def read_manifest(directory: FileSystemPath) -> set[str]:
    """Return the entries in the marker of `directory`. Raises `UserError` if the marker is damaged."""
    with suppress(ValueError, IsADirectoryError):
        entries = json.loads((directory / MARKER_FILE).read_text())
        if isinstance(entries, list) and all(isinstance(entry, str) for entry in entries):
            return set(entries)
    raise UserError(
        f"{directory / MARKER_FILE} is empty or damaged, so the files that sparkcf wrote in {directory} cannot be "
        "identified: remove the directory, or choose another output."
    )


def find_foreign_entries(directory: FileSystemPath, manifest: Collection[str], layout: str) -> list[str]:
    """Return the entries that sparkcf did not write.

    Args:
        directory: The directory to list recursively.
        manifest: The entries in its marker. Empty if the directory is incomplete.
        layout: `OUTPUT_LAYOUT` or `RUN_LAYOUT`.
    """
    array_entries_by_directory = {prefix: _list_array_entries(directory, prefix) for prefix in _ARRAY_DIRECTORIES}

    def is_owned(entry: str) -> bool:
        if entry in manifest or entry == MARKER_FILE or PurePosixPath(entry).name == ".DS_Store":
            return True
        if _AUXILIARY_FILE_NAME.search(entry):
            main_entry = _AUXILIARY_FILE_NAME.sub(r"\1", entry)
            return is_owned(main_entry)
        top_level_name = entry.partition("/")[0]
        if manifest and top_level_name not in manifest:
            return False
        directory_entry = entry.rpartition("/")[0] + "/"
        array_entries = array_entries_by_directory.get(directory_entry)
        if array_entries:
            return entry in array_entries
        return re.fullmatch(layout, entry) is not None

    return [entry for entry in directory.list_entries() if not is_owned(entry)]


def delete_owned_entries(directory: FileSystemPath, foreign_entries: Collection[str]) -> None:
    """Delete everything in `directory` except `foreign_entries`, and the directory itself if there are none."""
    # The marker is deleted last, so that the next job can finish an interrupted deletion.
    for child in sorted(directory.list_children(), key=lambda child: child.name == MARKER_FILE):
        prefix = f"{child.name}/"
        if child.name in foreign_entries or prefix in foreign_entries:
            continue
        nested_entries = [entry.removeprefix(prefix) for entry in foreign_entries if entry.startswith(prefix)]
        if nested_entries:
            delete_owned_entries(child, nested_entries)
        else:
            child.delete()
    if not foreign_entries:
        directory.delete()


def _list_array_entries(directory: FileSystemPath, prefix: str) -> set[str]:
    """Return the entries of the array directory `prefix` that the adjacent model.json refers to, if it is readable."""
    header_path = directory / f"{prefix.removesuffix('arrays/')}model.json"
    file_names = []
    with suppress(OSError, ValueError):
        if header_path.exists():
            file_names = re.findall(r'"table":\s*"([^"]+)"', header_path.read_text())
    if not file_names:
        return set()
    return {prefix} | {prefix + file_name for file_name in file_names}
