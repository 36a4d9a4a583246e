"""Select the committed files of a Spark Structured Streaming file sink."""

import json
import re
from urllib.parse import unquote

from sparkcf.errors import UserError
from sparkcf.io.filesystem import FileSystemPath
from sparkcf.progress import logger

SINK_LOG_NAME = "_spark_metadata"


def drop_uncommitted_files(
    paths: dict[FileSystemPath, FileSystemPath], sink: FileSystemPath
) -> dict[FileSystemPath, FileSystemPath]:
    """Return `paths`, which is keyed by resolved path, without the files under `sink` that its log does not list."""
    prefix = sink.text.rstrip("/") + "/"
    relative_paths = {path: path.text.removeprefix(prefix) for path in paths if path.text.startswith(prefix)}
    # The log holds absolute URIs, which are stale once the sink has been moved or mounted elsewhere.
    depths = {path.count("/") + 1 for path in relative_paths.values()}
    committed_uris = _read_committed_uris(sink / SINK_LOG_NAME)
    committed = {"/".join(uri.split("/")[-depth:]) for uri in committed_uris for depth in depths}
    uncommitted = {path for path, relative_path in relative_paths.items() if relative_path not in committed}
    if uncommitted:
        file_count = f"{len(uncommitted):,}"
        logger.warning("%s: skipped %s files that are not committed in %s", sink, file_count, SINK_LOG_NAME)
    return {target: path for target, path in paths.items() if target not in uncommitted}


def _read_committed_uris(log_directory: FileSystemPath) -> list[str]:
    batch_paths = {
        int(path.name.removesuffix(".compact")): path
        for path in log_directory.list_children()
        if re.fullmatch(r"\d+(\.compact)?", path.name)
    }
    if not batch_paths:
        raise UserError(f"{log_directory} has no committed batch, so no file of this streaming sink can be read.")
    # A compacted batch replaces all earlier ones.
    first_id = max((batch_id for batch_id, path in batch_paths.items() if path.name.endswith(".compact")), default=0)
    action_by_uri: dict[str, str] = {}
    for batch_id in sorted(batch_id for batch_id in batch_paths if batch_id >= first_id):
        try:
            _version, *lines = batch_paths[batch_id].read_text().strip().splitlines()
            action_by_uri |= {entry["path"]: entry.get("action", "add") for entry in map(json.loads, lines)}
        except ValueError, KeyError, TypeError:
            raise UserError(f"{batch_paths[batch_id]} is not a valid log file of a streaming sink.") from None
    return [unquote(uri) for uri, action in action_by_uri.items() if action == "add"]
