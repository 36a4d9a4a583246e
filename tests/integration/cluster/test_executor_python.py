"""What sparkcf requires of the executors' Python. These tests use bare virtual environments, but no cluster."""

import subprocess
import weakref

import pytest
from pyspark import cloudpickle

from sparkcf.engine.spark import workers
from sparkcf.engine.spark.worker_probe import REQUIRED_PACKAGES, probe_worker
from tests.helpers.logs import generate_planted_ratings
from tests.integration.cluster.conftest import REPOSITORY, create_bare_python, get_clean_environment

SPARK_PACKAGES = ["pyspark", "py4j"]


def list_module_names():
    """Return the name of every module and package in sparkcf."""
    paths = [path.relative_to(REPOSITORY).with_suffix("") for path in REPOSITORY.glob("sparkcf/**/*.py")]
    return [".".join(path.parts).removesuffix(".__init__") for path in paths]


def is_driver_only(module_name):
    """`__main__` runs the CLI on import, and the modules that render the report need Jinja or Matplotlib."""
    renders_report = module_name.startswith("sparkcf.report.") and module_name != "sparkcf.report.output"
    return renders_report or module_name == "sparkcf.__main__"


@pytest.fixture
def train_with_python(cli, spark, parquet, tmp_path, monkeypatch):
    """A function that runs `train` on Spark with another Python for the workers, and returns the outcome."""

    def run_train(python):
        monkeypatch.setattr(spark.sparkContext, "pythonExec", str(python))
        monkeypatch.setattr(workers, "_prepared_contexts", weakref.WeakSet())
        events_path = parquet(generate_planted_ratings())
        return cli("train", "--input", events_path, "--output", tmp_path / "model", "--set", "engine=spark")

    return run_train


def test_modules_import_with_only_executor_packages(tmp_path):
    """A worker imports a kernel's module, and with it everything that the module imports eagerly."""
    python = create_bare_python(tmp_path, [*REQUIRED_PACKAGES, *SPARK_PACKAGES])
    module_names = [name for name in list_module_names() if not is_driver_only(name)]
    assert "sparkcf.report.output" in module_names
    program = f"import {', '.join(module_names)}"
    process = subprocess.run([python, "-c", program], cwd=REPOSITORY, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr


def test_probe_worker_runs_without_sparkcf_and_reports_missing_package(tmp_path):
    python = create_bare_python(tmp_path / "python", [*REQUIRED_PACKAGES.keys() - {"scipy"}, *SPARK_PACKAGES])
    program = "import pickle, sys; print(pickle.load(sys.stdin.buffer)(0)[1:])"
    output = subprocess.check_output(
        [python, "-c", program], input=cloudpickle.dumps(probe_worker), cwd=tmp_path, env=get_clean_environment()
    )
    expected_problems = ["cannot import scipy (No module named 'scipy')"]
    assert output.decode().strip() == repr((expected_problems, False))


# The next two causes are parsed from the text of Spark's error, which differs between its releases.
def test_executor_python_of_other_version_is_reported_with_fix(train_with_python, tmp_path):
    python = create_bare_python(tmp_path / "python", REQUIRED_PACKAGES)
    site_packages = next(tmp_path.glob("python/lib/*/site-packages"))
    (site_packages / "fake_version.pth").write_text(
        "import collections, sys; sys.version_info = collections.namedtuple('Version', 'major minor micro')(3, 99, 0)"
    )
    outcome = train_with_python(python)
    assert outcome.code == 2
    assert "is version 3.99, and must be the driver's" in outcome.err
    assert "--environment" in outcome.err


def test_missing_executor_python_is_reported_with_fix(train_with_python, tmp_path):
    outcome = train_with_python(tmp_path / "missing")
    assert outcome.code == 2
    assert f"({tmp_path / 'missing'}) was not found" in outcome.err
    assert "--environment" in outcome.err
