"""Publish a directory atomically, so that a failed or killed job never damages the previous output.

The content is written to a staging directory next to the target. On commit, an existing target is renamed to a backup
directory, the staging directory is renamed to the target, and the backup is deleted.
"""

import re
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

from sparkcf.errors import UserError, translate_disk_full, translate_write_errors
from sparkcf.io.filesystem import FileSystemPath
from sparkcf.io.manifest import (
    MARKER_FILE,
    OUTPUT_LAYOUT,
    delete_owned_entries,
    find_foreign_entries,
    read_manifest,
    write_manifest,
)
from sparkcf.io.permissions import copy_permissions, make_writable
from sparkcf.progress import logger

# The number of random hexadecimal digits that end the name of a staging directory.
STAGING_ID_LENGTH = 12


@contextmanager
def publish_directory(
    target: FileSystemPath, overwrite: bool = False, inputs: Iterable[FileSystemPath] = ()
) -> Iterator[FileSystemPath]:
    """Yield an empty staging directory, which becomes `target` if the `with` block succeeds.

    Args:
        target: The output directory. Missing parents are created, and removed again on failure.
        overwrite: Whether to replace an earlier output of sparkcf. Files of any other origin are never replaced.
        inputs: The paths that the job reads, none of which may overlap `target`.

    Raises:
        UserError: `target` must not be written. This is checked on entry, and again before the commit.
    """
    target = target.resolve()
    reject_overlap(target, inputs)
    restore_backup(target)
    _require_replaceable(target, overwrite)
    staging_directory = _choose_staging_directory(target)
    created_parents = _list_missing_parents(target)
    try:
        with translate_disk_full(target):
            with translate_write_errors(target.parent):
                _create_staging_directory(staging_directory, target)
                _delete_other_staging_directories(staging_directory, target)
            yield staging_directory
            _commit(staging_directory, target, overwrite)
    except BaseException:
        _roll_back(staging_directory, created_parents)
        raise


def reject_overlap(target: FileSystemPath, inputs: Iterable[FileSystemPath]) -> None:
    """Raise `UserError` if `target` equals, contains or lies inside any of `inputs`."""
    for input_path in inputs:
        if target.has_overlap(input_path):
            raise UserError(f"the output {target} overlaps the input {input_path}: choose another output.")


def restore_backup(target: FileSystemPath) -> None:
    """Restore `target` from its backup directory, if a job was killed between the two renames of its commit."""
    backup_directory = _get_backup_directory(target.resolve())
    if not target.exists() and _is_marked_or_empty(backup_directory):
        backup_directory.rename(target.resolve())


def _choose_staging_directory(target: FileSystemPath) -> FileSystemPath:
    """Return an unused path beside `target`."""
    return target.parent / f"{_get_staging_prefix(target)}{uuid.uuid4().hex[:STAGING_ID_LENGTH]}"


def _get_staging_prefix(target: FileSystemPath) -> str:
    """Return the prefix of the names of all staging directories for `target`."""
    return f".{target.name}.sparkcf-new-"


def _get_backup_directory(target: FileSystemPath) -> FileSystemPath:
    return target.parent / f".{target.name}.sparkcf-old"


def _list_missing_parents(path: FileSystemPath) -> list[FileSystemPath]:
    """Return the ancestors of `path` that do not exist, innermost first."""
    parent = path.parent
    if parent == path or parent.exists():
        return []
    return [parent, *_list_missing_parents(parent)]


def _create_staging_directory(staging_directory: FileSystemPath, target: FileSystemPath) -> None:
    """Create `staging_directory`, marked as incomplete, with the permissions of `target` if that exists."""
    staging_directory.make_dirs()
    if target.exists():
        copy_permissions(target, staging_directory)
        make_writable(staging_directory)
    write_manifest(staging_directory)


def _delete_other_staging_directories(staging_directory: FileSystemPath, target: FileSystemPath) -> None:
    """Delete what other jobs have staged for `target`, except any files that sparkcf did not write."""
    for sibling in target.parent.list_children():
        if sibling == staging_directory or not _is_staging_directory(sibling, target):
            continue
        make_writable(sibling)
        retained_entries = find_foreign_entries(sibling, manifest=(), layout=OUTPUT_LAYOUT)
        # If its job is still running, that job must fail to commit, and never publish a partly deleted directory.
        (sibling / MARKER_FILE).delete()
        if retained_entries:
            delete_owned_entries(sibling, retained_entries)
        else:
            discarded_directory = _choose_staging_directory(target)
            sibling.rename(discarded_directory)
            discarded_directory.delete()


def _is_staging_directory(path: FileSystemPath, target: FileSystemPath) -> bool:
    prefix = _get_staging_prefix(target)
    if not path.name.startswith(prefix) or not path.is_dir() or path.is_symlink():
        return False
    has_staging_id = re.fullmatch(f"[0-9a-f]{{{STAGING_ID_LENGTH}}}", path.name.removeprefix(prefix)) is not None
    return has_staging_id or (path / MARKER_FILE).exists()


def _commit(staging_directory: FileSystemPath, target: FileSystemPath, overwrite: bool) -> None:
    """Mark `staging_directory` as complete, and rename it to `target`."""
    if not (staging_directory / MARKER_FILE).exists():
        raise UserError(f"another job began to write {target} while this one was running.")
    write_manifest(staging_directory, staging_directory.list_entries())
    _require_replaceable(target, overwrite)
    backup_directory = _get_backup_directory(target)
    if target.exists():
        _delete_backup(backup_directory)
        copy_permissions(target, staging_directory)
        new_mode = staging_directory.get_mode()
        if new_mode != target.get_mode():
            logger.warning("warning: the group of %s cannot be preserved, so its mode becomes %o", target, new_mode)
        target.rename(backup_directory)
    try:
        staging_directory.rename(target)
    finally:
        restore_backup(target)
    with suppress(UserError):  # The output is published. The next overwrite reports a backup that cannot be deleted.
        _delete_backup(backup_directory)


def _roll_back(staging_directory: FileSystemPath, created_parents: list[FileSystemPath]) -> None:
    """Delete `staging_directory`, and those of `created_parents` that are then empty."""
    if staging_directory.exists():
        make_writable(staging_directory)
        staging_directory.delete()
    for parent in created_parents:
        if parent.is_dir() and not parent.list_children():
            parent.delete()


def _delete_backup(backup_directory: FileSystemPath) -> None:
    """Delete `backup_directory` if it exists. Raises `UserError` if it contains foreign entries."""
    if backup_directory.exists():
        _require_owned(backup_directory)
        with suppress(OSError):  # A group member may delete the entries without owning the directory.
            make_writable(backup_directory)
        delete_owned_entries(backup_directory, foreign_entries=())


def _require_replaceable(target: FileSystemPath, overwrite: bool) -> None:
    """Raise `UserError` unless `target` is missing, empty, or an output of sparkcf and `overwrite` is set."""
    if not target.exists():
        return
    if not overwrite and (target / MARKER_FILE).exists():
        raise UserError(f"{target} exists: pass --overwrite to replace it.")
    _require_owned(target)
    backup_directory = _get_backup_directory(target)
    if backup_directory.exists() or backup_directory.is_symlink():
        _require_owned(backup_directory)


def _require_owned(directory: FileSystemPath) -> None:
    """Raise `UserError` unless sparkcf wrote everything in `directory`."""
    if not _is_marked_or_empty(directory):
        raise UserError(
            f"{directory} exists and sparkcf did not write it, so it is never replaced: choose another output."
        )
    if not directory.list_children():
        return
    manifest = read_manifest(directory) | {MARKER_FILE}
    foreign_entries = find_foreign_entries(directory, manifest, OUTPUT_LAYOUT)
    if foreign_entries:
        raise UserError(
            f"{directory} contains {foreign_entries[0]}, which sparkcf did not write: "
            "move it out, or choose another output."
        )


def _is_marked_or_empty(path: FileSystemPath) -> bool:
    """Return whether `path` is a directory, not a link to one, that has a marker file or no entries."""
    if not path.is_dir() or path.is_symlink():
        return False
    return (path / MARKER_FILE).exists() or not path.list_children()
