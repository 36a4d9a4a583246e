"""Atomic publication of an output directory, on the local disk and through Hadoop."""

import os

import pytest

from sparkcf.errors import UserError
from sparkcf.io.atomic_directory import publish_directory, restore_backup
from sparkcf.io.filesystem import LocalPath, resolve_path


@pytest.fixture(params=["local", "remote"])
def target(request, spark, remote, tmp_path):
    """The path of an output directory that does not exist yet."""
    remote_uri, _ = remote
    parent = tmp_path if request.param == "local" else f"{remote_uri}/{tmp_path.name}"
    return resolve_path(spark, parent) / "output"


def publish_text(target, text, *, overwrite=True):
    """Publish a directory whose file `data` holds `text`."""
    with publish_directory(target, overwrite) as staging_directory:
        (staging_directory / "data").write_text(text)


def test_publish_replaces_existing_output_only_with_overwrite(target):
    publish_text(target, "old", overwrite=False)
    with pytest.raises(UserError, match="--overwrite"):
        publish_text(target, "new", overwrite=False)
    assert (target / "data").read_text() == "old"
    publish_text(target, "new")
    assert (target / "data").read_text() == "new"
    assert target.parent.list_children() == [target]


def test_publish_after_failure_preserves_old_output(target):
    publish_text(target, "old")
    with pytest.raises(ZeroDivisionError), publish_directory(target, overwrite=True) as staging_directory:
        (staging_directory / "data").write_text("new")
        raise ZeroDivisionError
    assert (target / "data").read_text() == "old"
    assert target.parent.list_children() == [target]


def test_publish_never_replaces_foreign_files(target):
    publish_text(target, "old")
    (target / "notes").write_text("foreign")
    with pytest.raises(UserError, match="contains notes"):
        publish_text(target, "new")
    with pytest.raises(UserError, match="did not write it"):
        publish_text(target.parent, "new")
    assert (target / "notes").read_text() == "foreign"


def test_publish_by_concurrent_jobs_commits_only_later_job(target):
    with pytest.raises(UserError, match="another job"), publish_directory(target, overwrite=True):
        publish_text(target, "later")
    assert (target / "data").read_text() == "later"


def test_restore_backup_after_kill_between_renames_recovers_old_output(tmp_path, monkeypatch):
    target = LocalPath(str(tmp_path / "output"))
    publish_text(target, "old")
    original_rename = os.rename

    def interrupt_rename_to_target(source, destination):
        if destination == target.text:
            raise KeyboardInterrupt
        original_rename(source, destination)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(os, "rename", interrupt_rename_to_target)
        publish_text(target, "new")
    assert not target.exists()
    restore_backup(target)
    assert (target / "data").read_text() == "old"
