"""Send SIGKILL to nightly runs at random times. CURRENT must name a complete run, and the next run must succeed.

    python benchmarks/kill_nightly.py [--kills 20] [--victim driver]

The kill times are stratified over the job's duration after start-up. Each killed run starts from the state that the
previous kill left. A copy of that state is run to completion in this process.
"""

import argparse
import json
import shutil
import subprocess
import tempfile
import time
from contextlib import redirect_stdout, suppress
from datetime import date, timedelta
from io import StringIO
from pathlib import Path

import numpy as np
import pandas as pd
import psutil

import sparkcf
from sparkcf.cli.main import main as run_cli

SUBMIT_SCRIPT = Path(__file__).parents[1] / "submit.sh"
# Each is the parent of the next.
PROCESS_NAMES = ("submit.sh", "spark-submit", "driver")
USER_COUNT = 2000
ITEM_COUNT = 300
EVENT_COUNT = 40_000
CLUSTER_COUNT = 5
# The default of the setting `top`.
FALLBACK_LENGTH = 10
START_DATE = date(2024, 1, 1)
CALIBRATION_RUNS = 2
POLL_INTERVAL_SECONDS = 0.005
EXIT_TIMEOUT_SECONDS = 10


def write_events(path: Path, rng: np.random.Generator) -> None:
    """Write events to `path` in which user u interacts only with the items of cluster u % CLUSTER_COUNT."""
    users = rng.integers(0, USER_COUNT, EVENT_COUNT)
    items = rng.integers(0, ITEM_COUNT // CLUSTER_COUNT, EVENT_COUNT) * CLUSTER_COUNT + users % CLUSTER_COUNT
    pd.DataFrame({"user": users, "item": items}).to_parquet(path)


def build_arguments(events_path: Path, output_directory: Path, day: int) -> list[str]:
    """Return the arguments of a nightly job from `events_path` to `output_directory`, `day` days after START_DATE."""
    as_of = START_DATE + timedelta(day)
    arguments = ["nightly", "--input", str(events_path), "--output", str(output_directory), "--as-of", str(as_of)]
    arguments += ["--algorithm", "ials", "--set", "ials.rank=8", "--set", "nightly.keep=2"]
    # Every night has the same input.
    return [*arguments, "--set", "gates.stale=off"]


def find_job_processes(submit: psutil.Process) -> dict[str, psutil.Process]:
    """Return `submit` and its descendants by their PROCESS_NAMES."""
    (jvm,) = submit.children()
    # The JVM may also have a zombie child, a shell that spark-submit started.
    (driver,) = (child for child in jvm.children() if child.status() != psutil.STATUS_ZOMBIE)
    return dict(zip(PROCESS_NAMES, (submit, jvm, driver), strict=True))


def read_status(output_directory: Path) -> str:
    """Return the status of the last run in `output_directory`."""
    return json.loads((output_directory / "last-run.json").read_text())["status"]


def submit_job(
    events_path: Path, output_directory: Path, day: int, *, kill_target: str | None = None, kill_delay: float = 0.0
) -> float:
    """Run a nightly job through submit.sh, and return the seconds from the end of start-up to its end or its kill.

    Args:
        events_path: The job's input.
        output_directory: The job's output.
        day: The job's date, in days after START_DATE.
        kill_target: The one of PROCESS_NAMES to kill, or None to let the job finish.
        kill_delay: The seconds from the end of start-up to the kill.
    """
    status_path = output_directory / "last-run.json"
    previous_status = status_path.read_text() if status_path.exists() else None
    command = [SUBMIT_SCRIPT, *build_arguments(events_path, output_directory, day)]
    with psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as submit:
        while not status_path.exists() or status_path.read_text() == previous_status:
            if submit.poll() is not None:
                raise SystemExit(f"the job exited before it wrote {status_path.name}")
            time.sleep(POLL_INTERVAL_SECONDS)
        start_time = time.monotonic()
        processes = find_job_processes(submit)
        if kill_target is None:
            while read_status(output_directory) == "running":
                time.sleep(POLL_INTERVAL_SECONDS)
        else:
            time.sleep(kill_delay)
            with suppress(psutil.NoSuchProcess):  # The job has already exited.
                processes[kill_target].kill()
        seconds = time.monotonic() - start_time
    psutil.wait_procs(list(processes.values()), timeout=EXIT_TIMEOUT_SECONDS)
    return seconds


def verify_current_run(output_directory: Path) -> str:
    """Read every output of the current run in `output_directory`, check their row counts, and return the run's id."""
    run_id = (output_directory / "CURRENT").read_text().strip()
    run_directory = output_directory / "runs" / run_id
    counts = json.loads((run_directory / "run.json").read_text())["counts"]
    expected = {"recommendations": counts["rows"], "similar": counts["similar_rows"], "fallback": FALLBACK_LENGTH}
    actual = {name: len(pd.read_parquet(run_directory / name)) for name in expected}
    expected["users"] = USER_COUNT
    actual["users"] = sparkcf.load(run_directory / "model").fitted_model.users.count
    if actual != expected:
        raise SystemExit(f"the current run {run_id} is incomplete: expected {expected}, got {actual}")
    return run_id


def main() -> None:
    """Print a Markdown table with a row for each kill."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=20, help="number of runs to kill")
    parser.add_argument("--victim", choices=PROCESS_NAMES, default="driver", help="process to kill")
    options = parser.parse_args()
    rng = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as directory:
        events_path = Path(directory, "events.parquet")
        output_directory = Path(directory, "output")
        write_events(events_path, rng)
        job_seconds = min(submit_job(events_path, output_directory, day) for day in range(CALIBRATION_RUNS))
        print(f"The job takes {job_seconds:.1f} s after start-up.\n")
        print("| killed after | last status | current run | next run |\n|---|---|---|---|")

        kill_delays = job_seconds * (np.arange(options.kills) + rng.random(options.kills)) / options.kills
        for day, kill_delay in enumerate(kill_delays, start=CALIBRATION_RUNS):
            submit_job(events_path, output_directory, day, kill_target=options.victim, kill_delay=kill_delay)
            status = read_status(output_directory)
            current_run = verify_current_run(output_directory)
            copy_directory = Path(shutil.copytree(output_directory, Path(directory, f"copy-{day}")))
            with redirect_stdout(StringIO()):
                exit_code = run_cli(build_arguments(events_path, copy_directory, day))
            if exit_code:
                raise SystemExit(f"the run after the kill failed with exit code {exit_code}")
            print(
                f"| {kill_delay:.2f} s | {status} | {current_run} | {verify_current_run(copy_directory)} |", flush=True
            )

        submit_job(events_path, output_directory, CALIBRATION_RUNS + options.kills)
        final_run = verify_current_run(output_directory)
        print(f"\nAfter all {options.kills} kills, a run in the same directory published {final_run}.")


if __name__ == "__main__":
    main()
