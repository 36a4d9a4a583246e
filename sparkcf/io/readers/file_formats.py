"""Detect the format and the compression codec of a data file from its name and its magic bytes."""

import pathlib
import re
from dataclasses import dataclass
from typing import Literal

from sparkcf.errors import UserError
from sparkcf.io.filesystem import FileSystemPath, LocalPath

type FileFormat = Literal["parquet", "orc", "text"]

CODEC_BY_SUFFIX = {"gz": "gzip", "gzip": "gzip", "bz2": "bz2", "zst": "zstd"}
FORMAT_BY_SUFFIX: dict[str, FileFormat] = {
    "parquet": "parquet",
    "orc": "orc",
    **dict.fromkeys(("csv", "tsv", "json", "jsonl", *CODEC_BY_SUFFIX), "text"),
}
MAGIC_LENGTH = 4
GZIP_MAGIC = b"\x1f\x8b"
FORMAT_BY_MAGIC: dict[bytes, FileFormat] = {b"PAR1": "parquet", b"ORC\n": "orc", b"ORC\0": "orc"}
UNSUPPORTED_FORMAT_BY_MAGIC = {
    b"PK\x03\x04": "a zip archive or a workbook",
    b"\xd0\xcf\x11\xe0": "a workbook",
    b"Obj\x01": "an Avro file",
}
UNSUPPORTED_ARCHIVE_PATTERN = r"(?i)\.(tar(\.\w+)?|tgz|xz|7z|rar|snappy|deflate|lz4)$"


@dataclass(frozen=True)
class DataFile:
    """An input file, with its size in bytes."""

    path: FileSystemPath
    size: int
    format: FileFormat


def inspect_file(path: FileSystemPath) -> DataFile:
    """Return the size and the format of `path`. Raise UserError if the format is not supported."""
    # A pipe has size 0, so it would be skipped as an empty file.
    if isinstance(path, LocalPath) and pathlib.Path(path.text).is_fifo():
        raise UserError(f"{path} is a pipe: save it to a file first.")
    size = path.get_size()
    is_archive = re.search(UNSUPPORTED_ARCHIVE_PATTERN, path.name) is not None
    file_format = FORMAT_BY_SUFFIX.get(_get_suffix(path.text))
    # pandas' documentation names Parquet files like df.parquet.gzip.
    if file_format is None or (file_format == "text" and ".parquet." in path.name):
        magic = path.read_prefix(MAGIC_LENGTH)
        if magic in UNSUPPORTED_FORMAT_BY_MAGIC:
            raise UserError(
                f"{path} is {UNSUPPORTED_FORMAT_BY_MAGIC[magic]}: save it as CSV, JSON Lines, Parquet or ORC."
            )
        if magic.startswith(GZIP_MAGIC) and not get_codec(path.text) and not is_archive:
            raise UserError(f"{path} is compressed with gzip, and its name must end in .gz.")
        file_format = FORMAT_BY_MAGIC.get(magic, "text")
    if file_format == "text" and is_archive:
        raise UserError(
            f"{path} has an unsupported archive or compression format: unpack it, or use .gz, .bz2 or .zst."
        )
    return DataFile(path, size, file_format)


def get_codec(path: str) -> str | None:
    """Return the Arrow compression codec that the suffix of `path` denotes, or None."""
    return CODEC_BY_SUFFIX.get(_get_suffix(path))


def _get_suffix(path: str) -> str:
    return path.rsplit(".", 1)[-1].lower()
