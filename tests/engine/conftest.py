"""Executors for the engine tests."""

import pytest

from sparkcf.engine.local import DriverExecutor
from sparkcf.engine.spark.executor import SparkExecutor


@pytest.fixture(scope="session")
def spark_executor(spark):
    return SparkExecutor(spark)


@pytest.fixture(params=["driver", "spark"])
def executor(request):
    """Run the test once on each engine."""
    if request.param == "driver":
        return DriverExecutor(thread_count=2)
    return request.getfixturevalue("spark_executor")
