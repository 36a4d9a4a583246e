"""Time sparkcf and its peers, one new process at a time, and print a Markdown table for each suite.

Each result is appended to WORK/results.jsonl as soon as it is measured. See docs/benchmarks.md.
"""

import argparse
import json
import os
import shutil
import sys
from datetime import UTC, datetime
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from benchmarks import table
from benchmarks.process import BenchmarkError
from benchmarks.runner import BenchmarkRunner, Measurement
from benchmarks.suites import SUITES, Case


def parse_arguments() -> argparse.Namespace:
    """Parse and validate the command line. Paths become absolute, since cases run in temporary directories."""

    def to_absolute_path(text: str) -> Path:
        return Path(text).absolute()

    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("suites", nargs="*", metavar="SUITE", help=f"suites to run (default: all): {', '.join(SUITES)}")
    add("--work", type=to_absolute_path, metavar="WORK", help="directory for the generated datasets and the results")
    add("--data", type=to_absolute_path, metavar="DATA", help="directory with ml-1m/{train,test}.parquet")
    add("--peers", default=sys.executable, metavar="PYTHON", help="interpreter that has the peers (default: this one)")
    add("--tools", type=to_absolute_path, metavar="TOOLS", help="directory with an external synth.py and mllib_als.py")
    add("--only", nargs="+", default=["*"], metavar="PATTERN", help="run only the cases that match, such as '*-1e6'")
    add("--skip", nargs="+", default=[], metavar="PATTERN", help="skip the cases that match")
    add("--resume", action="store_true", help="keep the results of the last run, and measure the remaining cases")
    add("--again", nargs="+", default=[], metavar="PATTERN", help="with --resume, measure the matching cases again")
    add("--scale", type=float, default=1.0, help="factor on the row count of generated datasets: 0.01 is a quick check")
    add("--timeout", type=float, default=1800, metavar="SECONDS", help="kill a process after this many seconds")
    add("--list", action="store_true", help="print the selected cases and exit")
    options = parser.parse_args()

    unknown_suites = set(options.suites) - set(SUITES)
    if unknown_suites:
        parser.error(f"unknown suite '{min(unknown_suites)}'. Known: {', '.join(SUITES)}.")
    if not options.work and not options.list:
        parser.error("--work is required.")
    peer_python = shutil.which(options.peers)
    if not peer_python:
        parser.error(f"--peers: {options.peers} is not an executable.")
    options.peers = os.path.abspath(peer_python)
    return options


def matches_any(name: str, patterns: list[str]) -> bool:
    """Return whether `name` matches one of the glob `patterns`."""
    return any(fnmatch(name, pattern) for pattern in patterns)


def select_cases(options: argparse.Namespace) -> dict[str, list[Case]]:
    """Return the cases that `options` selects, by suite. Suites with no selected case are omitted."""
    cases_by_suite = {}
    for suite in options.suites or SUITES:
        cases = [
            case
            for case in SUITES[suite]
            if matches_any(case.name, options.only) and not matches_any(case.name, options.skip)
        ]
        if cases:
            cases_by_suite[suite] = cases
    return cases_by_suite


def read_last_run(results_path: Path, inputs: dict[str, Any]) -> list[Any]:
    """Return the records of the latest run in `results_path` whose datasets were generated with `inputs`."""
    if not results_path.exists():
        return []
    records = [json.loads(line) for line in results_path.read_text().splitlines()]
    records = [record for record in records if record["inputs"] == inputs]
    return [record for record in records if record["run"] == records[-1]["run"]]


def run_suites(cases_by_suite: dict[str, list[Case]], options: argparse.Namespace) -> dict[str, Measurement]:
    """Measure and print `cases_by_suite` as `options` specifies, and return the measurements by case name."""
    options.work.mkdir(parents=True, exist_ok=True)
    runner = BenchmarkRunner(
        work_directory=options.work,
        data_directory=options.data,
        tools_directory=options.tools,
        peer_python=options.peers,
        scale=options.scale,
        timeout=options.timeout,
    )
    results_path = options.work / "results.jsonl"
    inputs = {"scale": options.scale, "tools": bool(options.tools)}
    previous_records = read_last_run(results_path, inputs) if options.resume else []
    run_id = previous_records[0]["run"] if previous_records else datetime.now(UTC).isoformat(timespec="seconds")
    results: dict[str, Measurement] = {
        record["case"]: record
        for record in previous_records
        if "error" not in record and not matches_any(record["case"], options.again)
    }

    for suite, cases in cases_by_suite.items():
        print(f"\n### {suite}\n\n{table.HEADER}", flush=True)
        for case in cases:
            if case.name not in results:
                try:
                    results[case.name] = runner.measure_case(case)
                except BenchmarkError as error:
                    print(f"{case.name}: {error}", file=sys.stderr)
                    results[case.name] = {"error": str(error)}
                record = {"run": run_id, "inputs": inputs, "case": case.name, **results[case.name]}
                with results_path.open("a") as results_file:
                    print(json.dumps(record), file=results_file)
            print(table.format_row(case, results), flush=True)
    return results


def main() -> int:
    """Run the selected cases, and return 1 if any failed."""
    options = parse_arguments()
    cases_by_suite = select_cases(options)
    if not cases_by_suite:
        sys.exit("No case matches --only and --skip.")
    if options.list:
        for suite, cases in cases_by_suite.items():
            print(f"{suite}: {' '.join(case.name for case in cases)}")
        return 0
    results = run_suites(cases_by_suite, options)
    return 1 if any("error" in measurement for measurement in results.values()) else 0


if __name__ == "__main__":
    sys.exit(main())
