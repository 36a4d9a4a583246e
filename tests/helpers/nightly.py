"""A shop's log with one partition for each day, and the nightly job that runs on it."""

import json
import os
from datetime import UTC, datetime

import numpy as np
import pandas as pd

from sparkcf.settings.base import SECONDS_PER_DAY
from tests.helpers.logs import GROUP_COUNT

USER_COUNT = 400
ITEM_COUNT = 120
EVENTS_PER_DAY = 600
LOG_DAYS = range(1, 15)
RENDER_FUNCTION = "sparkcf.report.pages._render_page"


def generate_events(day, has_preferences=True):
    """Return the events of `day` of January 2024. With preferences, users choose only the items of their group."""
    rng = np.random.default_rng(day)
    users = rng.integers(0, USER_COUNT, EVENTS_PER_DAY)
    indices_in_group = rng.integers(0, ITEM_COUNT // GROUP_COUNT, EVENTS_PER_DAY)
    groups = users % GROUP_COUNT if has_preferences else rng.integers(0, GROUP_COUNT, EVENTS_PER_DAY)
    midnight = int(datetime(2024, 1, day, tzinfo=UTC).timestamp())
    columns = {
        "user": users,
        "item": indices_in_group * GROUP_COUNT + groups,
        "timestamp": midnight + rng.integers(0, SECONDS_PER_DAY, EVENTS_PER_DAY),
        "behavior": rng.choice(["buy", "view"], EVENTS_PER_DAY),
    }
    return pd.DataFrame(columns)


def generate_log(days):
    """Return the events of all `days` as one table."""
    return pd.concat(map(generate_events, days))


def create_shop(cli, directory, monkeypatch):
    """Return a `Shop` in `directory` whose runs write an empty report, since charts would dominate a test's time."""
    monkeypatch.setattr(RENDER_FUNCTION, lambda *_, **__: "")
    return Shop(cli, directory)


class Shop:
    """A log of `LOG_DAYS` in `log_directory`, and a nightly `output_directory`."""

    def __init__(self, cli, directory):
        self.cli = cli
        self.log_directory = directory / "log"
        self.output_directory = directory / "root"
        for day in LOG_DAYS:
            self.write_partition(day, generate_events(day))

    @property
    def current_id(self):
        """The id of the live run."""
        return (self.output_directory / "CURRENT").read_text().strip()

    @property
    def status(self):
        """The content of last-run.json."""
        return json.loads((self.output_directory / "last-run.json").read_text())

    @property
    def run_ids(self):
        """The sorted entries of `runs/`."""
        return sorted(os.listdir(self.output_directory / "runs"))

    def get_partition_directory(self, day):
        """Return the log's directory for `day`."""
        return self.log_directory / f"dt=2024-01-{day:02d}"

    def write_partition(self, day, events):
        """Replace the partition of `day` with `events`."""
        directory = self.get_partition_directory(day)
        directory.mkdir(parents=True, exist_ok=True)
        events.to_parquet(directory / "part-0.parquet")

    def corrupt_partition(self, day):
        """Make the partition of `day` unreadable."""
        (self.get_partition_directory(day) / "part-0.parquet").write_text("corrupt")

    def run_nightly(self, day, *arguments, **settings):
        """Run the job as of `day`, or of now for None. In the keys of `settings`, `__` stands for a dot."""
        command = ["--input", self.log_directory, "--algorithm", "ials"]
        if day is not None:
            command += ["--as-of", f"2024-01-{day:02d}"]
        settings = {"ials__rank": 4, "ials__iterations": 4, "gates__metric": "off", **settings}
        for key, value in settings.items():
            command += ["--set", f"{key.replace('__', '.')}={value}"]
        return self.run_command(*command, *arguments)

    def run_command(self, *arguments):
        """Run `nightly` on the output directory with only `arguments`, such as --rollback."""
        return self.cli("nightly", "--output", self.output_directory, "--json", *arguments)

    def get_run_directory(self, run_id=None):
        """Return the directory of `run_id`, by default the live run."""
        return self.output_directory / "runs" / (run_id or self.current_id)

    def read_record(self, run_id=None):
        """Return the run.json of `run_id`, by default the live run."""
        return json.loads((self.get_run_directory(run_id) / "run.json").read_text())

    def read_table(self, name, run_id=None):
        """Return the output table `name` of `run_id`, by default the live run."""
        return pd.read_parquet(self.get_run_directory(run_id) / name)
