"""The checks that precede a Spark session."""

import subprocess
import sys

import pyspark
import pytest

from sparkcf.engine.spark.session import get_or_create_session
from sparkcf.errors import UserError


@pytest.mark.parametrize("version", ["3.5.6", "4.2.9"])
def test_get_or_create_session_rejects_older_pyspark(monkeypatch, version):
    monkeypatch.setattr(pyspark, "__version__", version)
    with pytest.raises(UserError, match=rf"Spark 4\.3 or later is required, and .* is version {version}:"):
        get_or_create_session()


@pytest.mark.parametrize("version", ["4.3.0.dev1", "4.10.0"])
def test_get_or_create_session_accepts_supported_pyspark(spark, monkeypatch, version):
    monkeypatch.setattr(pyspark, "__version__", version)
    assert get_or_create_session() is spark


def test_modules_used_before_spark_starts_do_not_import_pyspark():
    program = (
        "import sys, sparkcf.engine.spark.session, sparkcf.engine.context, sparkcf.io.filesystem\n"
        "print(sorted({'pyspark', 'py4j'} & sys.modules.keys()))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "[]"
