"""The nightly output directory: its runs, and the file CURRENT, which holds the id of the live run.

A run is written in place, since an object store cannot rename a directory atomically. Its run.json is written last
and deleted first, so a run that has one is complete.
"""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from typing import NamedTuple, cast

from sparkcf.errors import UserError, translate_write_errors
from sparkcf.io.filesystem import FileSystemPath
from sparkcf.io.manifest import (
    MARKER_FILE,
    RUN_LAYOUT,
    delete_owned_entries,
    find_foreign_entries,
    read_manifest,
    write_manifest,
)
from sparkcf.io.permissions import make_restricted_directory
from sparkcf.nightly_job.records import PUBLISHED, ROLLED_BACK, RunRecord, format_current_time, has_model, write_json
from sparkcf.progress import logger

CURRENT_FILE = "CURRENT"
RECORD_FILE = "run.json"
# The as-of date and the attempt number, such as 2026-01-31-001.
_RUN_ID_PATTERN = r"\d{4}-\d\d-\d\d-\d{3,}"
_LIST_DIRECTORIES = ("recommendations/", "similar/", "fallback/")
# A run.json without these keys is another program's.
_REQUIRED_KEYS = {"status", "as_of", "started", "algorithm", "counts"}


class StoredRun(NamedTuple):
    """A complete run's record and directory."""

    record: RunRecord
    directory: FileSystemPath


def read_current_id(root: FileSystemPath) -> str | None:
    """Return the id of the live run in the output directory `root`, or None. This needs no lock."""
    path = root / CURRENT_FILE
    return path.read_text().strip() if path.exists() else None


@dataclass(frozen=True)
class RunStore:
    """The runs of one output directory. Only the holder of the directory's lock may use it.

    Attributes:
        root: The output directory.
        confirm_lock: Raises LockError if the lock has been lost. It is called before each commit.
    """

    root: FileSystemPath
    confirm_lock: Callable[[], None]

    def get_run_directory(self, run_id: str) -> FileSystemPath:
        """Return the directory of the run `run_id`, which may not exist."""
        return self.root / "runs" / run_id

    def list_complete_runs(self) -> list[RunRecord]:
        """Return the records of the complete runs, in order of their as-of times and then of their start times."""
        records = [self._read_record(directory.name) for directory in self._list_run_directories()]
        return sorted(filter(None, records), key=lambda run: (run["as_of"], run["started"]))

    def load_live_run(self) -> RunRecord | None:
        """Return the run that CURRENT names, after marking it as published if it is not, or None without CURRENT.

        If that run's record is damaged, the run that was published before it is returned instead.
        """
        run_id = read_current_id(self.root)
        if run_id is None:
            return None
        run = self._read_record(run_id)
        if run is None and (self.get_run_directory(run_id) / RECORD_FILE).exists():
            logger.warning("warning: the %s of the live run %s is damaged, so that run is skipped", RECORD_FILE, run_id)
            return self.find_rollback_run()
        if run is None or not has_model(run):
            raise UserError(f"{self.root}/CURRENT names '{run_id}', which is not a complete run: use --promote ID.")
        if run["status"] != PUBLISHED:
            # A job was killed just after it wrote CURRENT, or CURRENT was edited by hand.
            return self._mark_published(run)
        return run

    def find_rollback_run(self) -> RunRecord | None:
        """Return the most recently published run that is neither live nor rolled back, and still has its lists."""
        live_id = read_current_id(self.root)
        candidates = [run for run in self.list_complete_runs() if run["status"] == PUBLISHED and run["id"] != live_id]
        candidates.sort(key=lambda run: run["published"], reverse=True)
        return next((run for run in candidates if not self._find_missing_output(run["id"])), None)

    def create_run(self, as_of: datetime) -> str:
        """Delete the incomplete runs of killed jobs, create a directory for the date of `as_of`, and return its id."""
        date = as_of.date().isoformat()
        directories = self._list_run_directories()
        existing_ids = [directory.name for directory in directories if directory.name.startswith(date)]
        last_attempt = max((int(run_id.rpartition("-")[2]) for run_id in existing_ids), default=0)
        for directory in directories:
            if _is_abandoned_run(directory):
                self.delete_run(directory.name)
        run_id = f"{date}-{last_attempt + 1:03d}"
        run_directory = self.get_run_directory(run_id)
        with translate_write_errors(self.root):
            make_restricted_directory(self.root / "runs")
            make_restricted_directory(run_directory)
            write_manifest(run_directory)
        return run_id

    def record_entries(self, run_id: str) -> None:
        """List in the marker of the run `run_id` what the job wrote, and the run.json that it is about to write."""
        directory = self.get_run_directory(run_id)
        foreign_entries = find_foreign_entries(directory, (), RUN_LAYOUT)
        write_manifest(directory, sorted({*directory.list_entries(), RECORD_FILE} - set(foreign_entries)))

    def delete_run(self, run_id: str) -> None:
        """Delete the files that sparkcf wrote in the run `run_id`, and its directory unless it holds others."""
        directory = self.get_run_directory(run_id)
        manifest: set[str] = set()
        with suppress(UserError, OSError):  # Without a readable marker, the layout identifies the files.
            manifest = read_manifest(directory)
        foreign_entries = find_foreign_entries(directory, manifest, RUN_LAYOUT)
        (directory / RECORD_FILE).delete()
        delete_owned_entries(directory, foreign_entries)
        if foreign_entries:
            logger.warning("%s is kept: it holds %s, which sparkcf did not write", directory, foreign_entries[0])

    def clear_outputs(self, run_id: str) -> None:
        """Delete the files that sparkcf wrote in the run `run_id`, except its run.json and its marker."""
        directory = self.get_run_directory(run_id)
        delete_owned_entries(directory, [*find_foreign_entries(directory, (), RUN_LAYOUT), RECORD_FILE, MARKER_FILE])

    def save(self, run: RunRecord) -> RunRecord:
        """Write `run` to its run.json, and return it."""
        self.confirm_lock()
        write_json(self.get_run_directory(run["id"]) / RECORD_FILE, run)
        return run

    def publish(self, run: RunRecord) -> RunRecord:
        """Make the saved `run` live, and return its updated record."""
        self._write_current_id(run["id"])
        return self._mark_published(run)

    def load_run(self, run_id: str) -> RunRecord:
        """Return the record of the complete run `run_id`, or raise UserError."""
        run = self._read_record(run_id)
        if run is None:
            known_runs = ", ".join(f"{other['id']} ({other['status']})" for other in self.list_complete_runs())
            raise UserError(f"{self.root} has no complete run '{run_id}'. It has: {known_runs or 'none'}.")
        return run

    def promote(self, run: RunRecord) -> RunRecord:
        """Publish `run` whatever its status, and return its updated record. Raise UserError if its lists are gone."""
        missing_output = self._find_missing_output(run["id"])
        if missing_output:
            raise UserError(f"the run {run['id']} cannot be published: its {missing_output} is missing.")
        return self.publish(run)

    def roll_back(self) -> RunRecord:
        """Mark the live run as rolled back, make the run that was published before it live, and return that one."""
        live_run = self.load_live_run()
        rollback_run = self.find_rollback_run()
        if live_run is None or rollback_run is None:
            raise UserError(f"{self.root} has no earlier published run to roll back to.")
        if live_run["id"] != rollback_run["id"]:
            self.save(live_run | {"status": ROLLED_BACK})
        self._write_current_id(rollback_run["id"])
        return rollback_run

    def prune(self, keep_count: int, new_run_id: str) -> None:
        """Delete all but the `keep_count` runs with the latest dates, the new, live and rollback runs, and links.

        A failure is only logged: it does not affect the new run, and the next job tries again.
        """
        try:
            rollback_run = self.find_rollback_run()
            rollback_id = rollback_run["id"] if rollback_run else None
            for run in self.list_complete_runs()[:-keep_count]:
                is_protected = run["id"] in (new_run_id, read_current_id(self.root), rollback_id)
                if not is_protected and not self.get_run_directory(run["id"]).is_symlink():
                    self.confirm_lock()
                    self.delete_run(run["id"])
        except OSError as error:
            logger.warning("an old run could not be deleted: %s", error)

    def _find_missing_output(self, run_id: str) -> str | None:
        """Return a list directory or file that the run `run_id` wrote and no longer has, or None if it has them all."""
        directory = self.get_run_directory(run_id)
        entries = set(directory.list_entries())
        expected_entries = set(_LIST_DIRECTORIES)
        with suppress(UserError, OSError):
            expected_entries |= {entry for entry in read_manifest(directory) if entry.startswith(_LIST_DIRECTORIES)}
        missing_entries = [entry for entry in expected_entries - entries if not entry.endswith((".crc", "_SUCCESS"))]
        if not any(entry.startswith("recommendations/part-") for entry in entries):
            missing_entries.append("recommendations/")
        return min(missing_entries, default=None)

    def _mark_published(self, run: RunRecord) -> RunRecord:
        return self.save(run | {"status": PUBLISHED, "published": format_current_time()})

    def _write_current_id(self, run_id: str) -> None:
        self.confirm_lock()
        (self.root / CURRENT_FILE).write_text(run_id + "\n")

    def _list_run_directories(self) -> list[FileSystemPath]:
        runs_directory = self.root / "runs"
        if not runs_directory.is_dir():
            return []
        return [child for child in runs_directory.list_children() if re.fullmatch(_RUN_ID_PATTERN, child.name)]

    def _read_record(self, run_id: str) -> RunRecord | None:
        """Return the record of `run_id`, or None if its run.json is missing, damaged or another program's."""
        path = self.get_run_directory(run_id) / RECORD_FILE
        if not re.fullmatch(_RUN_ID_PATTERN, run_id) or not path.exists():
            return None
        with suppress(ValueError):
            content = json.loads(path.read_text())
            if isinstance(content, dict) and content.keys() >= _REQUIRED_KEYS:
                return cast(RunRecord, content | {"id": run_id})
        return None


def _is_abandoned_run(directory: FileSystemPath) -> bool:
    """Return whether a killed job left `directory`, as opposed to a complete run or another program's directory."""
    if not directory.is_dir() or directory.is_symlink() or (directory / RECORD_FILE).exists():
        return False
    if (directory / MARKER_FILE).exists():
        with suppress(UserError):
            manifest = read_manifest(directory)
            # Any other manifest is that of another job's output, such as train's.
            return not manifest or RECORD_FILE in manifest
        return False
    if (directory / "model" / MARKER_FILE).exists():
        return False
    # Without a marker, the write order identifies a run: it starts with the model, which ends with its model.json.
    model_header_path = directory / "model" / "model.json"
    with suppress(OSError, ValueError, TypeError):
        return "sparkcf" in json.loads(model_header_path.read_text())
    has_only_model = all(
        child.name == "model" or child.name.startswith(f".{MARKER_FILE}") for child in directory.list_children()
    )
    is_foreign_model = model_header_path.exists()
    return has_only_model and not is_foreign_model and not find_foreign_entries(directory, (), RUN_LAYOUT)
