"""The accepted runs that a new run is compared with.

Each run's profile.json carries what its successor needs, so pruning old runs does not change the reference.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime

lazy import pydantic

from sparkcf.io.filesystem import FileSystemPath
from sparkcf.nightly_job.gates.profile import DailyCounts, Measures, Profile, to_day
from sparkcf.nightly_job.model_reuse import build_model_key
from sparkcf.nightly_job.records import RunRecord
from sparkcf.nightly_job.run_store import StoredRun
from sparkcf.progress import logger

PROFILE_FILE = "profile.json"
MAX_PROFILES = 3
MAX_TREND_RUNS = 14
# Scalar measures are compared with their range over this many runs.
COMPARED_RUNS = 7
RECENT_DAYS = 35


@dataclass(frozen=True)
class Reference:
    """The accepted runs before a new one.

    Attributes:
        profiles: The latest, followed by its predecessors if it failed a gate itself. A new input must agree with one
            of them, so both a promoted change and its reversal pass.
        trend: The recent ones, oldest first, with only their scalar measures.
    """

    profiles: list[Profile] = field(default_factory=list)
    trend: list[Profile] = field(default_factory=list)

    @property
    def latest(self) -> Profile | None:
        """The profile of the latest accepted run, if there is one."""
        return self.profiles[0] if self.profiles else None

    def list_compared_profiles(self) -> list[Profile]:
        """Return the runs whose scalar measures define the usual range, oldest first."""
        return self.trend[-COMPARED_RUNS:]

    def list_values(self, measure: str) -> list[tuple[float, str]]:
        """Return the value of `measure` and the run's id, for each compared run that has it, latest first."""
        profiles = reversed(self.list_compared_profiles())
        return [(profile.measures[measure], profile.run_id) for profile in profiles if measure in profile.measures]

    def link_profile(self, profile: Profile) -> Profile:
        """Return `profile` with the fields that continue those of the latest run."""
        latest = self.latest
        is_unchanged = latest is not None and latest.fingerprint == profile.fingerprint
        earlier_counts = latest.recent_counts if latest else DailyCounts()
        return replace(
            profile,
            recent_counts=profile.daily_counts.extend_backward(earlier_counts, RECENT_DAYS),
            unchanged_since=latest.unchanged_since if latest and is_unchanged else profile.as_of,
            level_change_day=latest.level_change_day if latest else None,
        )

    def add_run(self, profile: Profile, failed_gates: set[str]) -> Reference:
        """Return the reference that follows if the run with `profile` is accepted, in spite of `failed_gates`."""
        if "last_day" in failed_gates:
            profile = replace(profile, level_change_day=to_day(profile.as_of) - 1)
        profiles = [profile, *self.profiles] if failed_gates else [profile]
        summary = Profile(
            run_id=profile.run_id, as_of=profile.as_of, model_key=profile.model_key, measures=profile.measures
        )
        return Reference(profiles[:MAX_PROFILES], [*self.trend, summary][-MAX_TREND_RUNS:])


def write_reference(reference: Reference, run_directory: FileSystemPath) -> None:
    """Write `reference` to the profile.json of `run_directory`."""
    (run_directory / PROFILE_FILE).write_text(pydantic.TypeAdapter(Reference).dump_json(reference).decode())


def load_reference(previous_run: StoredRun | None, accepted_runs: Sequence[RunRecord]) -> Reference:
    """Return the reference that `previous_run` stored or, if it has none, what the records of `accepted_runs` show.

    Args:
        previous_run: The latest accepted run.
        accepted_runs: The accepted runs up to and including `previous_run`, oldest first.
    """
    if previous_run is None:
        return Reference()
    path = previous_run.directory / PROFILE_FILE
    if path.exists():
        try:
            return pydantic.TypeAdapter(Reference).validate_json(path.read_text())
        except ValueError:
            logger.warning("warning: %s is damaged, so the gates compare with the counts in run.json", path)
    profiles = [build_profile_from_record(record) for record in accepted_runs[-MAX_TREND_RUNS:]]
    return Reference(profiles[::-1][:MAX_PROFILES], profiles)


def build_profile_from_record(record: RunRecord) -> Profile:
    """Return the part of a run's profile that its run.json holds."""
    as_of = datetime.fromisoformat(record["as_of"])
    series = record.get("daily_events", {})
    day_count = max(map(len, series.values()), default=0)
    daily_counts = DailyCounts(first_day=to_day(as_of) - day_count, end_day=to_day(as_of), series=series)
    measures = record.get("profile") or extract_measures(record)
    return Profile(
        run_id=record["id"],
        as_of=as_of,
        model_key=build_model_key(record),
        measures=measures,
        daily_counts=daily_counts,
        recent_counts=daily_counts,
    )


def extract_measures(record: RunRecord) -> Measures:
    """Return the measures that are among the `counts` and `metrics` of `record`."""
    counts: dict[str, object] = dict(record["counts"])
    names = ("events", "allowed_items", "listed_users", "listed_items")
    measures: Measures = {name: count for name in names if isinstance(count := counts.get(name), int)}
    ndcg = record["metrics"].get("ndcg")
    if ndcg:
        measures |= {"ndcg": ndcg["value"], "ndcg_low": ndcg["low"], "ndcg_high": ndcg["high"], "top": record["top"]}
    return measures
