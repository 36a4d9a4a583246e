"""List the data files under input paths, and reject directories that cannot be read as plain files."""

import pathlib
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress

from sparkcf.errors import UserError
from sparkcf.io.filesystem import FileSystemPath
from sparkcf.io.readers.file_formats import DataFile, inspect_file
from sparkcf.io.readers.partitions import parse_partition_values
from sparkcf.io.readers.streaming_sinks import SINK_LOG_NAME, drop_uncommitted_files

TABLE_FORMAT_BY_LOG_NAME = {"_delta_log": "Delta", ".hoodie": "Hudi"}
TABLE_MARKERS = (*TABLE_FORMAT_BY_LOG_NAME, "metadata", SINK_LOG_NAME)


def is_hidden(name: str) -> bool:
    """Return whether Spark ignores a file called `name`, or it is a desktop's lock file or thumbnail cache."""
    return re.match(r"[.]|_[^=]*$|~\$|(?i:thumbs\.db|desktop\.ini)$|.*\._COPYING_$", name) is not None


def list_data_files(input_paths: Sequence[FileSystemPath]) -> list[DataFile]:
    """Return the distinct files at and under `input_paths`, except empty text files. All must have one format."""
    sinks: set[FileSystemPath] = set()
    paths = _deduplicate_paths(path for input_path in input_paths for path in _walk_files(input_path, sinks))
    # A glob, a partition directory or a symbolic link can enter a table below the directory that holds its log.
    link_targets = [target for target, path in paths.items() if target != path]
    for directory in _list_ancestors([*input_paths, *link_targets]):
        # Permission to read a path does not imply permission to list the directories above it.
        with suppress(OSError):
            markers = {name for name in TABLE_MARKERS if (directory / name).exists()}
            if SINK_LOG_NAME in markers:
                sinks.add(directory.resolve())
            _reject_table_format(directory, markers)
    for sink in sinks:
        paths = drop_uncommitted_files(paths, sink)

    files = [inspect_file(path) for path in paths.values()]
    files = [file for file in files if file.size or file.format != "text"]
    for file in files:
        if file.format != files[0].format:
            raise UserError(
                f"{files[0].path} is {files[0].format} and {file.path} is {file.format}: "
                "select files of one format with a glob."
            )
    return files


def list_data_children(directory: FileSystemPath) -> list[FileSystemPath]:
    """Return the children of `directory` that are not hidden. Reject table formats and symbolic link loops."""
    return _select_data_children(directory, directory.list_children())


def reject_symlink_loop(path: FileSystemPath) -> None:
    """Raise UserError if `path` is a symbolic link that leads to itself or to a directory that contains it."""
    if not path.is_symlink():
        return
    # `resolve` rejects a cycle of links. A link to an ancestor resolves, but its traversal would not terminate.
    target = path.resolve()
    if any(parent.resolve().is_relative_to(target.text) for parent in pathlib.Path(path.text).parents):
        raise UserError(f"{path} is a symbolic link loop: remove the link.")


def _walk_files(path: FileSystemPath, sinks: set[FileSystemPath]) -> Iterator[FileSystemPath]:
    """Yield the files at and under `path`, and add the streaming sinks among its directories to `sinks`."""
    if not path.is_dir():
        yield path
        return
    children = path.list_children()
    if any(child.name == SINK_LOG_NAME for child in children):
        sinks.add(path.resolve())
    for child in _select_data_children(path, children):
        yield from _walk_files(child, sinks)


def _select_data_children(directory: FileSystemPath, children: list[FileSystemPath]) -> list[FileSystemPath]:
    _reject_table_format(directory, {child.name for child in children})
    visible_children = [child for child in children if not is_hidden(child.name)]
    for child in visible_children:
        reject_symlink_loop(child)
    return visible_children


def _deduplicate_paths(paths: Iterable[FileSystemPath]) -> dict[FileSystemPath, FileSystemPath]:
    """Map each resolved path to one of the `paths` that lead to it.

    The path with the most partition values is preferred, and then one with the target's name: a symbolic link such
    as `latest` has neither the partition values nor the file suffix.
    """
    aliases: dict[FileSystemPath, list[FileSystemPath]] = {}
    for path in paths:
        aliases.setdefault(path.resolve(), []).append(path)
    return {
        target: max(candidates, key=lambda path: (len(parse_partition_values(path.text)), path.name == target.name))
        for target, candidates in aliases.items()
    }


def _list_ancestors(paths: Iterable[FileSystemPath]) -> list[FileSystemPath]:
    ancestors: dict[FileSystemPath, None] = {}
    for path in paths:
        while path.name and path.parent not in ancestors:
            path = path.parent
            ancestors[path] = None
    return list(ancestors)


def _reject_table_format(directory: FileSystemPath, child_names: set[str]) -> None:
    """Raise UserError for a Delta, Hudi or Iceberg table, whose files also hold deleted and uncommitted rows."""
    formats = [TABLE_FORMAT_BY_LOG_NAME[name] for name in TABLE_FORMAT_BY_LOG_NAME.keys() & child_names]
    if child_names == {"data", "metadata"} or ("metadata" in child_names and _is_iceberg_log(directory / "metadata")):
        formats.append("Iceberg")
    if formats:
        raise UserError(f"{directory} is a table in {formats[0]} format: read it as table:NAME, or pass a DataFrame.")


def _is_iceberg_log(path: FileSystemPath) -> bool:
    return path.is_dir() and any(".metadata.json" in child.name for child in path.list_children())
