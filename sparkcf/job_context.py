"""What the Python API and the CLI both do around a job: create its context, and publish its output."""

import os
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager

from pyspark.sql import DataFrame, SparkSession

from sparkcf.config_loader import Settings, load_config
from sparkcf.engine.context import Context
from sparkcf.engine.spark.session import get_or_create_session
from sparkcf.errors import UserError
from sparkcf.io.atomic_directory import publish_directory
from sparkcf.io.bad_rows import write_bad_rows
from sparkcf.io.filesystem import FileSystemPath, PathLike, resolve_path
from sparkcf.io.readers.table_reader import TABLE_PREFIX, Source, resolve_input_paths


def create_context(
    settings: Settings | None, spark: SparkSession | None = None, source: Source | None = None
) -> Context:
    """Validate the settings, and only then find or start Spark.

    Args:
        settings: The user's settings.
        spark: The session to use. Unset: that of `source`, else the active one, else a new one.
        source: The job's input, which may be a DataFrame.
    """
    config = load_config(settings)
    return Context(get_or_create_session(spark or getattr(source, "sparkSession", None)), config)


@contextmanager
def open_output(
    output: PathLike, overwrite: bool, inputs: Iterable[Source | None], context: Context
) -> Iterator[FileSystemPath]:
    """Yield an empty staging directory, which becomes `output`, with the job's bad rows, if the block succeeds.

    Args:
        output: The directory to publish.
        overwrite: Whether an existing output of sparkcf may be replaced.
        inputs: The job's inputs, which `output` must not overlap.
        context: The job's context.
    """
    input_paths = resolve_all_input_paths(inputs, context)
    with publish_directory(resolve_path(context.spark, output), overwrite, input_paths) as staging_directory:
        yield staging_directory
        write_bad_rows(context.bad_rows, staging_directory)


@contextmanager
def name_sources(sources: Mapping[str, Source | None], scope: str, context: Context) -> Iterator[dict[str, str]]:
    """Yield a path or a `table:NAME` for each of `sources` that is not None. DataFrames become temporary views.

    Args:
        sources: Paths and DataFrames, by option name.
        scope: With the option, it determines a view's name, which is therefore the same in every run.
        context: The session of the DataFrames.
    """
    paths = {}
    with ExitStack() as exit_stack:
        for option, source in sources.items():
            if isinstance(source, DataFrame):
                view_name = f"sparkcf_{option}_{zlib.crc32(scope.encode()):08x}"
                source.createOrReplaceTempView(view_name)
                exit_stack.callback(context.spark.catalog.dropTempView, view_name)
                paths[option] = TABLE_PREFIX + view_name
            elif isinstance(source, str | os.PathLike):
                paths[option] = os.fspath(source)
            elif source is not None:
                raise UserError(f"'{option}' must be a path or a Spark DataFrame, not a {type(source).__name__}.")
        yield paths


def resolve_all_input_paths(sources: Iterable[Source | None], context: Context) -> tuple[FileSystemPath, ...]:
    """Return the files and directories behind those of `sources` that are not None."""
    return tuple(path for source in sources if source is not None for path in resolve_input_paths(source, context))
