"""A Spark standalone master and two workers on loopback, whose Python has only the packages that kernels need."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import sysconfig
import tarfile
import time
import urllib.request
import venv
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import pyspark
import pytest

from sparkcf.engine.spark.worker_probe import REQUIRED_PACKAGES
from tests.conftest import Outcome

REPOSITORY = Path(__file__).parents[3]
SPARK_HOME = Path(pyspark.__file__).parent
# These JVMs run for seconds, and spend most of that time loading classes.
FAST_STARTUP_JVM_OPTIONS = "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC -XX:-PrintWarnings -Xverify:none"
WORKER_NAMES = ("worker-0", "worker-1")
WAIT_TIMEOUT_SECONDS = 180
JOB_TIMEOUT_SECONDS = 600
POLL_INTERVAL_SECONDS = 0.05


def create_bare_python(directory, packages):
    """Create a virtual environment in `directory` that links to only `packages` of this one, and return its Python."""
    venv.create(directory, symlinks=True)
    site_packages = next(directory.glob("lib/*/site-packages"))
    for path in Path(sysconfig.get_path("purelib")).iterdir():
        if path.name.startswith(tuple(packages)):
            (site_packages / path.name).symlink_to(path)
    return directory / "bin" / "python"


def get_clean_environment():
    """Return this process's environment variables, without those that locate sparkcf or configure PySpark."""
    return {name: value for name, value in os.environ.items() if not name.startswith(("PYTHONPATH", "PYSPARK"))}


def to_conf_options(properties):
    """Return the `--conf` options of spark-submit that set `properties`."""
    return [argument for key, value in properties.items() for argument in ("--conf", f"{key}={value}")]


def find_free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def wait_until(condition, description):
    """Poll the function `condition` until it returns true. A timeout fails the test, naming `description`."""
    deadline = time.monotonic() + WAIT_TIMEOUT_SECONDS
    while not condition():
        assert time.monotonic() < deadline, f"timed out waiting for {description}"
        time.sleep(POLL_INTERVAL_SECONDS)


@dataclass(frozen=True, kw_only=True)
class Cluster:
    """A running standalone cluster."""

    master_url: str
    directory: Path
    environment: dict[str, str]
    worker_processes: list[subprocess.Popen]

    def build_submit_options(self, extra_options):
        """Return the spark-submit options for a small application on this cluster, followed by `extra_options`."""
        properties = {
            "spark.scheduler.minRegisteredResourcesRatio": 1,
            "spark.executor.extraJavaOptions": FAST_STARTUP_JVM_OPTIONS,
            "spark.ui.enabled": "false",
            "spark.driver.host": "127.0.0.1",
        }
        options = {
            "--master": self.master_url,
            "--properties-file": REPOSITORY / "conf" / "cluster.conf",
            "--executor-cores": 1,
            "--executor-memory": "600m",
            "--driver-memory": "700m",
            "--total-executor-cores": 2,
            "--driver-java-options": FAST_STARTUP_JVM_OPTIONS,
        }
        return [*chain.from_iterable(options.items()), *to_conf_options(properties), *extra_options]

    def count_finished_tasks(self):
        """Return the number of tasks that the executors of the first worker have finished."""
        log_files = (self.directory / WORKER_NAMES[0]).glob("app-*/*/stderr")
        return sum(path.read_text().count("Finished task") for path in log_files)

    def start_process(self, command, stderr=subprocess.PIPE):
        """Start `command` in the cluster's environment, with its output piped."""
        return subprocess.Popen(
            [str(argument) for argument in command],
            env=self.environment,
            cwd=self.directory,
            stdout=subprocess.PIPE,
            stderr=stderr,
            text=True,
        )

    def wait_for_process(self, process):
        """Return the outcome of `process` once it has exited."""
        with process:
            try:
                stdout, stderr = process.communicate(timeout=JOB_TIMEOUT_SECONDS)
            finally:
                process.terminate()
        return Outcome(process.returncode, stdout, stderr)

    def submit_job(self, spark_options, job_arguments):
        """Run a job through submit.sh, with all blocks on the executors, and return its outcome."""
        command = [REPOSITORY / "submit.sh", *self.build_submit_options(spark_options), *job_arguments]
        command += ["--set", "engine=spark", "--set", "blocks=2", "--json"]
        return self.wait_for_process(self.start_process(command))


@contextmanager
def run_daemon(class_name, arguments, environment, log_path):
    """Run the Spark daemon `class_name` in a new process group, which is killed on exit."""
    command = [SPARK_HOME / "bin/spark-class", f"org.apache.spark.deploy.{class_name}", "--host", "127.0.0.1"]
    with open(log_path, "w") as log_file:
        process = subprocess.Popen(
            [str(argument) for argument in [*command, *arguments]],
            env=environment,
            stdout=log_file,
            stderr=log_file,
            start_new_session=True,
        )
        try:
            yield process
        finally:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def count_alive_workers(web_ui_port):
    """Return the number of workers that the master reports, or None if it does not respond yet."""
    opener_without_proxy = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with opener_without_proxy.open(f"http://127.0.0.1:{web_ui_port}/json/") as response:
            return json.load(response)["aliveworkers"]
    except OSError, ValueError:
        return None


def create_cluster_environment(directory):
    """Create a Python without sparkcf in `directory`, and return the environment variables that select it."""
    python = create_bare_python(directory / "python", REQUIRED_PACKAGES)
    environment = get_clean_environment() | {
        "SPARK_HOME": str(SPARK_HOME),
        "SPARK_LOCAL_IP": "127.0.0.1",
        "SPARK_LOCAL_DIRS": str(directory),
        "SPARK_DAEMON_MEMORY": "256m",
        "SPARK_DAEMON_JAVA_OPTS": FAST_STARTUP_JVM_OPTIONS,
        "PYSPARK_PYTHON": str(python),
        "PYSPARK_DRIVER_PYTHON": sys.executable,
    }
    probe = subprocess.run([python, "-c", "import sparkcf"], env=environment, cwd=directory, capture_output=True)
    assert b"No module named 'sparkcf'" in probe.stderr
    return environment


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    directory = tmp_path_factory.mktemp("cluster")
    environment = create_cluster_environment(directory)
    master_port = find_free_port()
    web_ui_port = find_free_port()
    master_url = f"spark://127.0.0.1:{master_port}"
    master_log_path = directory / "master.log"

    with ExitStack() as daemons:
        master_arguments = ["--port", master_port, "--webui-port", web_ui_port]
        master = daemons.enter_context(run_daemon("master.Master", master_arguments, environment, master_log_path))

        def has_worker_count(expected_count):
            assert master.poll() is None, master_log_path.read_text()
            return count_alive_workers(web_ui_port) == expected_count

        wait_until(lambda: has_worker_count(0), "the master to start")
        worker_processes = []
        for name in WORKER_NAMES:
            arguments = ["--cores", 1, "--memory", "1g", "--webui-port", 0, "--work-dir", directory / name, master_url]
            worker = run_daemon("worker.Worker", arguments, environment, directory / f"{name}.log")
            worker_processes.append(daemons.enter_context(worker))
        wait_until(lambda: has_worker_count(len(WORKER_NAMES)), "the workers to register")
        yield Cluster(
            master_url=master_url, directory=directory, environment=environment, worker_processes=worker_processes
        )


@pytest.fixture(scope="module")
def environment_archive(cluster):
    """A packed Python environment that creates the file `archive-was-used` when it runs.

    A real archive contains the packages. This one holds only a script that runs the cluster's Python.
    """
    staging_directory = cluster.directory / "archive-staging"
    python_script = staging_directory / "bin" / "python"
    python_script.parent.mkdir(parents=True)
    python_script.write_text(
        f'#!/bin/sh\ntouch {cluster.directory}/archive-was-used\nexec {cluster.directory}/python/bin/python "$@"'
    )
    python_script.chmod(0o755)
    archive_path = cluster.directory / "environment.tar.gz"
    with tarfile.open(archive_path, "w:gz") as archive:
        archive.add(python_script.parent, "bin")
    shutil.rmtree(staging_directory)
    return archive_path
