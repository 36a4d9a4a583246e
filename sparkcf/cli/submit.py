"""The implementation of submit.sh: validate a job's arguments, then run it through spark-submit."""

import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from sparkcf.cli.arguments import build_parser
from sparkcf.cli.main import RESULT_FILE_VARIABLE, SUBMITTER_PID_VARIABLE, run_with_error_reporting
from sparkcf.cli.request import build_request, is_remote, to_local_path
from sparkcf.cli.spark_options import ENVIRONMENT_OPTION, SparkOptions, find_spark_home, split_command_line
from sparkcf.engine.spark.session import (
    LOCAL_JVM_OPTIONS,
    SPARK_CONNECT_ERROR_MESSAGE,
    get_local_heap_size,
    is_local,
    require_java,
    zip_package,
)
from sparkcf.errors import UserError
from sparkcf.progress import logger
from sparkcf.redaction import redact, register_credentials

QUIET_LOGGING_OPTION = f"-Dlog4j2.configurationFile={Path(__file__).with_name('log4j2.properties').as_uri()}"
SUPPRESSED_LINE_PREFIXES = ("WARNING: Using incubator modules", "Setting Spark log level")
RESULT_FILE_NAME = "result.json"
# Success, a user error and a failed gate. Any other code, such as the JVM's for a signal, becomes 1.
DOCUMENTED_EXIT_CODES = (0, 2, 3)


def submit_job(jobs_directory: Path, argv: list[str]) -> int:
    """Run the submit.sh command line `argv` with the entry points in `jobs_directory`, and return the exit code."""
    for argument in argv:
        register_credentials(argument)
    with tempfile.TemporaryDirectory(prefix="sparkcf-") as temporary_directory:
        command, environment = build_submit_command(jobs_directory, argv, Path(temporary_directory))
        exit_code = _run_and_relay_output(command, environment)
        result_file = Path(temporary_directory, RESULT_FILE_NAME)
        if result_file.exists():
            print(result_file.read_text(), end="")
    return exit_code if exit_code in DOCUMENTED_EXIT_CODES else 1


def build_submit_command(
    jobs_directory: Path, argv: list[str], temporary_directory: Path
) -> tuple[list[str], dict[str, str]]:
    """Validate a submit.sh command line, and return the spark-submit command and its environment variables.

    Args:
        jobs_directory: The directory of the jobs' entry points, inside the checkout.
        argv: The spark-submit options, then the job's name and its arguments.
        temporary_directory: Receives the zipped package and the `--json` object.
    """
    options, job_argv = split_command_line(argv)
    config_path = _validate_job(job_argv, options)
    submit_argv = options.to_argv()
    environment = {"SPARK_HOME": str(find_spark_home()), **os.environ}
    jvm_options = []

    if options.properties["spark.submit.deployMode"] == "cluster":
        logger.info("the driver runs on the cluster, so its summary and exit code stay there")
        if config_path and not is_remote(config_path):
            submit_argv += options.append_path("--files", str(to_local_path(config_path).absolute()))
            job_argv = [*job_argv, "--config", to_local_path(config_path).name]
    else:
        environment[RESULT_FILE_VARIABLE] = str(temporary_directory / RESULT_FILE_NAME)
        environment[SUBMITTER_PID_VARIABLE] = str(os.getpid())
        if not options.has_flag("--verbose", "-v"):
            jvm_options.append(QUIET_LOGGING_OPTION)
        if "spark.pyspark.driver.python" not in options.properties:
            submit_argv += ["--conf", f"spark.pyspark.driver.python={sys.executable}"]

    master = options.properties["spark.master"]
    # YARN and Kubernetes have their own Python. The machines of a standalone cluster are usually set up alike.
    if not master.startswith(("yarn", "k8s")):
        environment.setdefault("PYSPARK_PYTHON", sys.executable)
    if is_local(master):
        # Both have the lowest precedence in spark-submit, so any property or option overrides them.
        environment.setdefault("SPARK_DRIVER_MEMORY", get_local_heap_size())
        jvm_options.append(LOCAL_JVM_OPTIONS)
    else:
        submit_argv += options.append_path("--py-files", str(zip_package(temporary_directory)))
        submit_argv += _build_packed_environment_options(options)
        # YARN would pass this checkout's path on to its containers.
        python_paths = environment.get("PYTHONPATH", "").split(os.pathsep)
        environment["PYTHONPATH"] = os.pathsep.join(path for path in python_paths if path != str(jobs_directory.parent))
    environment["SPARK_SUBMIT_OPTS"] = " ".join([*jvm_options, os.getenv("SPARK_SUBMIT_OPTS", "")])

    job, *job_arguments = job_argv
    entry_point = jobs_directory / f"{job}.py"
    return [str(find_spark_home() / "bin/spark-submit"), *submit_argv, str(entry_point), *job_arguments], environment


def _validate_job(job_argv: list[str], options: SparkOptions) -> str | None:
    """Raise UserError for a job that cannot run, before Spark starts. Return its `--config` path, if any."""
    job_options = vars(build_parser().parse_args(job_argv))
    if not is_remote(job_options["config"]):  # A remote file can be read only once Spark has started.
        build_request(job_options)
    properties = options.properties
    if "spark.remote" in properties or properties.get("spark.api.mode") == "connect" or os.getenv("SPARK_REMOTE"):
        raise UserError(SPARK_CONNECT_ERROR_MESSAGE)
    require_java()
    return job_options["config"]


def _build_packed_environment_options(options: SparkOptions) -> list[str]:
    """Return the options that ship the `--environment` archive, if any, and make it the executors' Python."""
    archive = options.get_value(ENVIRONMENT_OPTION)
    if not archive:
        return []
    if not is_remote(archive) and not to_local_path(archive).is_file():
        raise UserError(f"the packed environment {archive} does not exist.")
    python_property = "spark.pyspark.python=./environment/bin/python"
    return [*options.append_path("--archives", f"{archive}#environment"), "--conf", python_property]


def _run_and_relay_output(command: list[str], environment: dict[str, str]) -> int:
    """Run `command`, copy both of its streams to standard error without credentials, and return its exit code."""
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
        signal.signal(signal.SIGTERM, lambda *_: process.terminate())
        for line in process.stdout or ():
            text = line.decode(errors="surrogateescape")
            if not text.startswith(SUPPRESSED_LINE_PREFIXES):
                sys.stderr.buffer.write(redact(text).encode(errors="surrogateescape"))
                sys.stderr.flush()
    return process.returncode


if __name__ == "__main__":
    sys.exit(run_with_error_reporting(lambda: submit_job(Path(sys.argv[1]), sys.argv[2:])))
