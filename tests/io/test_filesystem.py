"""Path resolution and file operations, on the local disk and through Hadoop."""

import os

import pytest

from sparkcf.errors import UserError
from sparkcf.io.filesystem import HadoopPath, LocalPath, resolve_path


@pytest.fixture(params=["local", "remote"])
def directories(request, spark, remote, tmp_path):
    """An empty directory as a `FileSystemPath`, and the local directory that backs it."""
    if request.param == "local":
        return resolve_path(spark, tmp_path), tmp_path
    remote_uri, remote_directory = remote
    backing_directory = remote_directory / tmp_path.name
    backing_directory.mkdir()
    return resolve_path(spark, f"{remote_uri}/{tmp_path.name}"), backing_directory


def test_resolve_path_interprets_paths_like_spark(spark, remote):
    remote_uri, _ = remote
    assert resolve_path(spark, "a/../b") == LocalPath(os.path.abspath("b"))
    assert resolve_path(spark, "file:///x/y") == LocalPath("/x/y")
    assert resolve_path(spark, "file:/x/y") == LocalPath("/x/y")
    assert isinstance(resolve_path(spark, remote_uri), HadoopPath)


def test_resolve_path_with_unknown_scheme_raises(spark):
    with pytest.raises(UserError, match="nosuch"):
        resolve_path(spark, "nosuch:/x")


def test_write_text_leaves_no_auxiliary_file_and_allows_manual_edits(directories):
    directory, backing_directory = directories
    for text in ("one", "twö"):
        (directory / "CURRENT").write_text(text)
        assert (directory / "CURRENT").read_text() == text
    assert os.listdir(backing_directory) == ["CURRENT"]
    (backing_directory / "CURRENT").write_text("edited")
    assert (directory / "CURRENT").read_text() == "edited"


def test_rename_to_existing_directory_raises_and_moves_nothing(directories):
    directory, backing_directory = directories
    (directory / "source").make_dirs()
    (directory / "target").make_dirs()
    with pytest.raises(OSError):
        (directory / "source").rename(directory / "target")
    assert sorted(os.listdir(backing_directory)) == ["source", "target"]
    assert os.listdir(backing_directory / "target") == []


def test_expand_glob_matches_patterns_and_prefers_literal_names(directories):
    directory, backing_directory = directories
    for name in ("a1", "a2", "b[1]"):
        (backing_directory / name).write_text(name)
    assert [path.name for path in (directory / "a*").expand_glob()] == ["a1", "a2"]
    assert [path.name for path in (directory / "b[1]").expand_glob()] == ["b[1]"]
    assert (directory / "c*").expand_glob() == []


def test_has_overlap_follows_symlinks_and_compares_whole_components(tmp_path):
    (tmp_path / "events").mkdir()
    (tmp_path / "link").symlink_to(tmp_path / "events")
    root = LocalPath(str(tmp_path))
    assert root.has_overlap(root / "events")
    assert (root / "link" / "output").has_overlap(root / "events")
    assert not (root / "events").has_overlap(root / "events2")
