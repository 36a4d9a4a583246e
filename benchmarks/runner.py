"""Measure one case: find or generate its dataset, run its processes, and evaluate its predictions."""

import json
import os
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TypedDict

import numpy as np
import pyarrow.parquet as pq

from benchmarks import synthetic_data
from benchmarks.process import BenchmarkError, Command, run_command
from benchmarks.suites import Case

BENCHMARKS_DIRECTORY = Path(__file__).resolve().parent
REPOSITORY_DIRECTORY = BENCHMARKS_DIRECTORY.parent
SPARKCF_COMMAND = [sys.executable, "-m", "sparkcf"]


class Measurement(TypedDict, total=False):
    """The result of a case, as stored in results.jsonl. A failed case has only `error`."""

    seconds: dict[str, float]
    """By phase."""
    peak_mb: dict[str, int]
    """By process type: "python" or "java"."""
    rmse: float
    parts: dict[str, float]
    """The seconds of the fit, by component algorithm."""
    error: str


@dataclass(frozen=True, kw_only=True)
class BenchmarkRunner:
    """Runs cases with the options of the command line."""

    work_directory: Path
    data_directory: Path | None
    tools_directory: Path | None
    peer_python: str
    scale: float
    timeout: float

    def measure_case(self, case: Case) -> Measurement:
        """Run the processes of `case` in a temporary directory. Raise BenchmarkError if one fails."""
        dataset_directory = self._prepare_dataset(case.dataset) if case.dataset else self.work_directory
        measurement: Measurement = {"seconds": {}, "peak_mb": {}}
        with tempfile.TemporaryDirectory(dir=self.work_directory, prefix="case-") as temporary_name:
            case_directory = Path(temporary_name)
            for command in self._build_commands(case, dataset_directory):
                result = run_command(
                    command,
                    cwd=case_directory,
                    env=_build_environment(case),
                    timeout=self.timeout,
                    expected_exit_code=case.expected_exit_code,
                )
                if case.interface == "command":
                    reported = Measurement(seconds={"whole": result.seconds})
                else:
                    reported = _parse_measurement(result.stdout)
                measurement = _merge_measurements(measurement, reported, result.peak_mb)
            if (case_directory / "predict").exists():
                measurement["rmse"] = _compute_rmse(case_directory / "predict")
        return measurement

    def _prepare_dataset(self, name: str) -> Path:
        """Return the directory of a dataset's `train` and `test` files. A generated one is cached across runs."""
        if name not in synthetic_data.DATASET_NAMES:
            if not self.data_directory or not (self.data_directory / name).is_dir():
                raise BenchmarkError(f"requires --data with a subdirectory {name}")
            return self.data_directory / name

        source_name = synthetic_data.DERIVED_DATASETS.get(name)
        is_standard = (source_name or name) in synthetic_data.STANDARD_DATASETS
        tools_directory = self.tools_directory if is_standard else None
        suffix = "-tools" if tools_directory else ""
        directory = self.work_directory / "logs" / f"{name}{suffix}-x{self.scale:g}"
        if directory.exists():
            return directory

        staging_directory = directory.with_name(f"{directory.name}.staging")
        arguments: Command = [BENCHMARKS_DIRECTORY / "synthetic_data.py", name, staging_directory, self.scale]
        if source_name:
            arguments = [*arguments, self._prepare_dataset(source_name)]
        elif tools_directory:
            row_count = int(synthetic_data.STANDARD_DATASETS[name].row_count * self.scale)
            arguments = [tools_directory / "synth.py", staging_directory, row_count]
        run_command([sys.executable, *arguments], cwd=self.work_directory, env=os.environ, timeout=self.timeout)
        staging_directory.rename(directory)
        return directory

    def _build_commands(self, case: Case, dataset_directory: Path) -> Iterator[Command]:
        train_path = next(dataset_directory.glob("train.*"), dataset_directory)
        test_path = dataset_directory / "test.parquet"
        case_json = json.dumps(asdict(case) | {"train": str(train_path), "test": str(test_path)})
        if case.interface == "command":
            yield [*SPARKCF_COMMAND, *case.jobs]
        elif case.algorithm == "mllib" and self.tools_directory and case.dataset in synthetic_data.STANDARD_DATASETS:
            yield [self.peer_python, self.tools_directory / "mllib_als.py", dataset_directory]
        elif case.interface == "peer":
            yield [self.peer_python, BENCHMARKS_DIRECTORY / "peers.py", case_json]
        elif case.interface in ("api", "dataframe"):
            yield [sys.executable, BENCHMARKS_DIRECTORY / "api_jobs.py", case_json]
        else:
            yield from _build_job_commands(case, train_path, test_path)


def _build_job_commands(case: Case, train_path: Path, test_path: Path) -> Iterator[Command]:
    """Yield a CLI or submit.sh command for each job. A job's output directory is named after the job."""
    program = SPARKCF_COMMAND if case.interface == "cli" else [str(REPOSITORY_DIRECTORY / "submit.sh")]
    training_arguments = ["--input", str(train_path), "--algorithm", case.algorithm]
    model_arguments = ["--model", "train"]
    arguments_by_job = {
        "predict": [*model_arguments, "--input", str(test_path)],
        "recommend": model_arguments,
        "similar": model_arguments,
        "nightly": [*training_arguments, "--as-of", synthetic_data.END_DATE],
    }
    settings = [f"--set={key}={value}" for key, value in case.settings.items()]
    for job in case.jobs:
        yield [*program, job, *arguments_by_job.get(job, training_arguments), "--output", job, *settings, "--json"]


def _build_environment(case: Case) -> dict[str, str]:
    environment = dict(os.environ)
    if case.interface == "peer":
        return environment
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(REPOSITORY_DIRECTORY), os.getenv("PYTHONPATH")]))
    environment["PYSPARK_PYTHON"] = sys.executable
    if case.driver_memory:
        environment["SPARK_DRIVER_MEMORY"] = case.driver_memory
    return environment


def _parse_measurement(stdout: str) -> Measurement:
    """Parse the JSON on the last line of output of a job, api_jobs.py, peers.py or mllib_als.py."""
    report = json.loads(stdout.splitlines()[-1])
    if "fit_s" in report:  # mllib_als.py
        return {"seconds": {"fit": report["fit_s"], "recommend": report["top10_s"]}, "rmse": report["rmse"]}
    # A CLI job calls its main phase "run".
    seconds = {report["job"] if phase == "run" else phase: value for phase, value in report["seconds"].items()}
    if "training" in report:
        return {"seconds": seconds, "parts": report["training"]["seconds"]}
    return {"seconds": seconds}


def _merge_measurements(total: Measurement, reported: Measurement, peak_mb: dict[str, int]) -> Measurement:
    """Add one process's results to `total`. For a repeated phase, such as start-up, the first time is kept."""
    merged = reported | total
    merged["seconds"] = dict(total["seconds"])
    for phase, seconds in reported["seconds"].items():
        merged["seconds"].setdefault(phase, seconds)
    merged["peak_mb"] = dict(total["peak_mb"])
    for process_type, size in peak_mb.items():
        merged["peak_mb"][process_type] = max(total["peak_mb"].get(process_type, 0), size)
    return merged


def _compute_rmse(predictions_path: Path) -> float:
    predictions = pq.read_table(predictions_path, columns=["rating", "prediction"])
    errors = predictions["prediction"].to_numpy().astype(float) - predictions["rating"].to_numpy()
    return float(np.sqrt(np.mean(errors**2)))
