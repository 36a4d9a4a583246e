"""Open a model directory, together with the algorithms and the column settings that it needs."""

from dataclasses import replace

from sparkcf.config_loader import load_config
from sparkcf.engine.context import Context
from sparkcf.inference.fitted_model import FittedModel
from sparkcf.inference.persistence import read_header, read_model
from sparkcf.io.filesystem import PathLike, resolve_path
from sparkcf.models.registry import ALGORITHM_NAMES, load_algorithm


def load_model(path: PathLike, context: Context) -> tuple[FittedModel, Context]:
    """Return the model at `path`, and `context` with the `columns.*` settings of its training as defaults."""
    directory = resolve_path(context.spark, path)
    header = read_header(directory)
    for name in {header["algorithm"], *header["settings"].keys() & ALGORITHM_NAMES}:
        load_algorithm(name)  # Importing an algorithm's module registers its stored classes.
    # Pairs and fresh events usually have the same column names as the training log.
    column_settings = {key: value for key, value in header["settings"].items() if key.startswith("columns.")}
    if column_settings:
        context = replace(context, config=load_config({**column_settings, **context.config.overrides}))
    return read_model(directory, header, context), context
