import json
from dataclasses import dataclass
from itertools import count

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from sparkcf.cli.main import main
from sparkcf.engine.spark.internals import get_hadoop_configuration
from sparkcf.engine.spark.session import get_or_create_session


@pytest.fixture(scope="session")
def spark():
    """The Spark session of all tests in this process."""
    session = get_or_create_session()
    session.conf.set("spark.sql.shuffle.partitions", "2")
    return session


@pytest.fixture(scope="session")
def parquet(tmp_path_factory, spark):
    """A function that writes an Arrow table, a data frame or a dict of columns to a new file, and returns its path."""
    directory = tmp_path_factory.mktemp("tables")
    file_numbers = count()

    def write_table(table, **options):
        if isinstance(table, pd.DataFrame):
            table = pa.Table.from_pandas(table, preserve_index=False)
        path = directory / f"{next(file_numbers)}.parquet"
        pq.write_table(pa.table(table), path, **options)
        return str(path)

    return write_table


@pytest.fixture(scope="session")
def remote(tmp_path_factory, spark):
    """A Hadoop file system other than `file:`, as its URI and the local directory behind it."""
    directory = tmp_path_factory.mktemp("remote")
    get_hadoop_configuration(spark.sparkContext).set("fs.viewfs.mounttable.test.link./data", directory.as_uri())
    return "viewfs://test/data", directory


@dataclass
class Outcome:
    """The exit code, standard output and standard error of a command."""

    code: int
    out: str
    err: str

    @property
    def json(self):
        """The `--json` object of a command that succeeded."""
        assert self.code == 0, self.err
        return json.loads(self.out)


@pytest.fixture
def cli(spark, capsys):
    """A function that runs a command line in this process, and returns its `Outcome`."""

    def run_command(*argv):
        capsys.readouterr()
        exit_code = main([str(argument) for argument in argv])
        return Outcome(exit_code, *capsys.readouterr())

    return run_command


def pytest_collection_modifyitems(items):
    """Start the slowest files first, so that no worker is left with one of them at the end."""
    slow_paths = ("tests/integration/", "tests/models/test_contract.py", "tests/cli/", "tests/demo/", "tests/nightly")
    items.sort(key=lambda item: not item.nodeid.startswith(slow_paths))
