"""Replay consecutive nights of a real log under the default gates, and inject faults on some of them.

    python -m benchmarks.replay_nightly DATA/online-retail

Each fault is injected into a copy of the output directory, and is followed there by a clean night.
"""

import argparse
import logging
import shutil
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path
from statistics import median

import numpy as np
import pandas as pd

import sparkcf
from benchmarks.nightly_faults import FAULTS, stop_purchases
from sparkcf.settings.base import SECONDS_PER_DAY

SETTINGS = {"ials.rank": 16, "ials.iterations": 4}
BLOCKED_ITEM_COUNT = 40
SHRUNKEN_BLOCKED_ITEM_COUNT = 5
OUTAGE_NIGHTS = 6
UNCHANGED_DAYS = 3


@dataclass(frozen=True)
class Replay:
    """The whole log `events`, the directory of each night's export, and the nightly `output` directory."""

    events: pd.DataFrame
    blocked_items: pd.Series
    export_directory: Path
    output: Path

    def export_events(self, day: int) -> pd.DataFrame:
        """Return the events before `day`, which is counted from 1970-01-01."""
        return self.events[self.events.timestamp < day * SECONDS_PER_DAY]

    def run_night(self, day: int, events: pd.DataFrame, blocked_count: int = BLOCKED_ITEM_COUNT) -> str | None:
        """Run as of `day` on `events` with `blocked_count` items blocked. Return the reason for a refusal, or None."""
        events_path = self.export_directory / "events.parquet"
        block_path = self.export_directory / "block.parquet"
        events.to_parquet(events_path, index=False)
        self.blocked_items.head(blocked_count).to_frame().to_parquet(block_path, index=False)
        as_of = datetime.fromtimestamp(day * SECONDS_PER_DAY, UTC)
        try:
            sparkcf.nightly(events_path, self.output, "ials", as_of=as_of, block=block_path, settings=SETTINGS)
        except sparkcf.GateFailedError as error:
            return str(error)
        return None

    def fork(self, *, is_empty: bool = False) -> Replay:
        """Return a replay on a copy of the output directory or, if `is_empty`, on a new one."""
        output = self.output.with_name("fork")
        shutil.rmtree(output, ignore_errors=True)
        if not is_empty:
            shutil.copytree(self.output, output)
        return replace(self, output=output)


def inject_faults(replay: Replay, day: int) -> Iterator[tuple[str, bool, bool]]:
    """Yield each fault's name, whether it is refused as of `day`, and whether the next clean night is published."""
    events = replay.export_events(day)
    nights = {name: (inject(events), BLOCKED_ITEM_COUNT) for name, inject in FAULTS.items()}
    nights["The block list is empty"] = (events, 0)
    nights["The block list shrinks"] = (events, SHRUNKEN_BLOCKED_ITEM_COUNT)
    for name, (damaged_events, blocked_count) in nights.items():
        fork = replay.fork()
        is_refused = bool(fork.run_night(day, damaged_events, blocked_count))
        yield name, is_refused, not fork.run_night(day + 1, replay.export_events(day + 1))

    fork = replay.fork()
    end_day = day + OUTAGE_NIGHTS
    start_time = (day - 1) * SECONDS_PER_DAY
    reasons = [
        fork.run_night(night, stop_purchases(replay.export_events(night), start_time)) for night in range(day, end_day)
    ]
    is_recovered = not fork.run_night(end_day, replay.export_events(end_day))
    yield f"Purchases stop for {OUTAGE_NIGHTS} nights", all(reasons), is_recovered

    fork = replay.fork(is_empty=True)
    untimed_events = events.drop(columns="timestamp")
    fork.run_night(day, untimed_events)
    is_refused = bool(fork.run_night(day + UNCHANGED_DAYS, untimed_events))
    next_day = day + UNCHANGED_DAYS + 1
    is_recovered = not fork.run_night(next_day, replay.export_events(next_day).drop(columns="timestamp"))
    yield f"An export with no times is {UNCHANGED_DAYS} days old", is_refused, is_recovered


def choose_fault_days(events: pd.DataFrame, days: range, count: int) -> set[int]:
    """Return `count` evenly spaced `days` that follow a day with events, and leave time for the longest fault."""
    open_days = set(events.timestamp // SECONDS_PER_DAY)
    candidates = [day for day in days[1:-OUTAGE_NIGHTS] if day - 1 in open_days]
    return {candidates[index] for index in np.linspace(0, len(candidates) - 1, count, dtype=int)}


def main() -> None:
    """Print each refused clean night, and a Markdown table of the results."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a directory with train.parquet, whose timestamps are in seconds")
    parser.add_argument("--nights", type=int, default=60, help="number of nights, which end with the log")
    parser.add_argument("--fault-nights", type=int, default=3, help="number of nights on which faults are injected")
    options = parser.parse_args()
    logging.getLogger("sparkcf").setLevel(logging.ERROR)
    events = pd.read_parquet(options.data / "train.parquet").filter(["user", "item", "timestamp", "behavior"])
    end_day = int(events.timestamp.max() // SECONDS_PER_DAY) + 1
    days = range(end_day - options.nights + 1, end_day + 1)
    fault_days = choose_fault_days(events, days, options.fault_nights)

    refused_count = 0
    night_seconds = []
    results = defaultdict(list)
    with tempfile.TemporaryDirectory() as directory:
        blocked_items = events.item.drop_duplicates().head(BLOCKED_ITEM_COUNT)
        replay = Replay(events, blocked_items, Path(directory), Path(directory, "output"))
        for day in days:
            for name, *outcome in inject_faults(replay, day) if day in fault_days else ():
                results[name].append(outcome)
            start_time = time.perf_counter()
            reason = replay.run_night(day, replay.export_events(day))
            night_seconds.append(time.perf_counter() - start_time)
            if reason:
                refused_count += 1
                print(f"{np.datetime64(day, 'D')} was refused: {reason}", flush=True)

    print(f"\n{refused_count} of {len(days)} clean nights were refused. A night took {median(night_seconds):.1f} s.\n")
    print("| Fault | Refused | Next night published |\n| --- | ---: | ---: |")
    for name, outcomes in results.items():
        refusal_count, recovery_count = np.sum(outcomes, axis=0)
        print(f"| {name} | {refusal_count} of {len(outcomes)} | {recovery_count} of {len(outcomes)} |")


if __name__ == "__main__":
    main()
