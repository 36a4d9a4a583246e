"""The gates. Each check yields the reason for every failure that it finds."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from datetime import datetime
from statistics import median

import numpy as np

from sparkcf.nightly_job.gates.daily_volume import check_first_day, check_new_days, check_past_days, count_closed_days
from sparkcf.nightly_job.gates.profile import Measures, Profile, to_day
from sparkcf.nightly_job.gates.reference import Reference
from sparkcf.nightly_job.records import GateFailure, format_time
from sparkcf.settings.base import SECONDS_PER_DAY
from sparkcf.settings.nightly import GateSettings

# The descriptions of the measures, for messages.
MEASURE_TEMPLATES = {
    "events": "the input has {:,.0f} events",
    "users": "the input has {:,.0f} users",
    "top_user_fraction": "one user has {:.1%} of the events",
    "top_item_fraction": "one item has {:.1%} of the events",
    "copies_per_event": "a typical event occurs {:.2f} times",
    "allowed_items": "the allow list has {:,.0f} of the model's items",
    "blocked_rows": "the block list has {:,.0f} rows",
    "listed_users": "{:,.0f} users have a list",
    "listed_items": "the lists hold {:,.0f} different items",
    "lists_overlap": "the lists retain {:.0%} of the previous ones",
}
# One user or item may gain this fraction of the events, whatever it had before.
MIN_CONCENTRATION_INCREASE = 0.05
MAX_COPIES_RATIO = 1.5
MIN_UNBLOCKED_ROWS = 3
MIN_OVERLAP_SAMPLE_SIZE = 10
# Without timestamps, ids may leave with their events. Until a run has measured it, the usual overlap is this.
INITIAL_UNTIMED_OVERLAP = 0.2
# Lists drift, so only runs this close in days are expected to share them.
MAX_LIST_OVERLAP_DAYS = 3
MIN_LIST_OVERLAP_RUNS = 3
MIN_DISTINCT_LISTS = 5


@dataclass(frozen=True, kw_only=True)
class GateChecker:
    """Checks one run.

    Attributes:
        profile: The run's profile.
        reference: The accepted runs before it.
        settings: The action and the thresholds of each gate.
        window_start: The start of the training window.
        newest_time: The time of the last event or partition, or None if the input has neither.
    """

    profile: Profile
    reference: Reference
    settings: GateSettings
    window_start: datetime
    newest_time: datetime | None

    def check_input(self, *, is_historical: bool) -> list[GateFailure]:
        """Return the failures that need no model. If `is_historical`, staleness only warns and no day is new."""
        failures = self._collect_failures(
            {
                "stale": self.check_staleness(),
                "input": self._check_input_statistics(),
                "last_day": () if is_historical else self._check_new_days(),
                "overlap": self._check_any_profile(self._check_id_overlap),
                "allow": self._check_allow_list(),
                "block": self._check_block_list(),
            }
        )
        for failure in failures:
            if failure["gate"] == "stale" and is_historical and failure["action"] == "refuse":
                failure["action"] = "warn"
        return failures

    def check_output(self, *, row_count: int, fallback_count: int) -> list[GateFailure]:
        """Return the failures of the metric and lists, of whose `row_count` rows `fallback_count` are fallbacks."""
        return self._collect_failures(
            {
                "metric": self._check_ndcg(),
                "coverage": self._check_coverage() if row_count else ["no user has a list"],
                "fallback": self._check_fallback(fallback_count / max(row_count, 1)),
                "overlap": self._check_list_overlap(),
            }
        )

    def check_staleness(self) -> Iterator[str]:
        """Fail if the input ends, or without times last changed, over `stale_days` open days before the run."""
        as_of = self.profile.as_of
        end_time = self.newest_time or self.profile.unchanged_since or as_of
        age_days = (as_of - end_time).total_seconds() / SECONDS_PER_DAY
        idle_days = np.arange(to_day(end_time) + 1, to_day(as_of))
        if age_days - count_closed_days(self.profile.recent_counts, idle_days) > self.settings.stale_days:
            yield (
                f"the input is stale: it {'ends at' if self.newest_time else 'has not changed since'} "
                f"{format_time(end_time)}, {age_days:.1f} days before the run "
                f"(gates.stale_days={self.settings.stale_days:g})"
            )

    def _collect_failures(self, reasons_by_gate: Mapping[str, Iterable[str]]) -> list[GateFailure]:
        """Attach to each reason the action of its gate, which is the field of `settings` with the gate's name."""
        return [
            GateFailure(gate=gate, action=getattr(self.settings, gate), reason=reason)
            for gate, reasons in reasons_by_gate.items()
            if getattr(self.settings, gate) != "off"
            for reason in reasons
        ]

    def _check_any_profile(self, check: Callable[[Profile], Iterable[str]]) -> list[str]:
        """Return the reasons of `check` against the latest accepted profile, unless it passes against any."""
        results = [list(check(accepted)) for accepted in self.reference.profiles]
        return results[0] if results and all(results) else []

    def _check_range(
        self, measure: str, *, min_ratio: float = 0, max_ratio: float = math.inf, min_increase: float = 0
    ) -> Iterator[str]:
        """Fail if `measure` is below `min_ratio` × its recent minimum, or above `max_ratio` × its recent maximum."""
        value = self.profile.measures.get(measure)
        recent_values = self.reference.list_values(measure)
        if value is None or not recent_values:
            return
        minimum = min(recent_values)
        maximum = max(recent_values)
        if value < min_ratio * minimum[0]:
            yield _describe_change(measure, value, *minimum)
        elif value > max_ratio * maximum[0] and value > maximum[0] + min_increase:
            yield _describe_change(measure, value, *maximum)

    def _check_input_statistics(self) -> Iterator[str]:
        """Check the input's size, concentration and duplicates, and that its past days are as they were."""
        min_ratio = self.settings.least_share
        # With timestamps the daily counts show an increase, and a wider window is not one.
        max_ratio = min_ratio**-2 if self.profile.first_time is None else math.inf
        yield from self._check_range("events", min_ratio=min_ratio, max_ratio=max_ratio)
        yield from self._check_range("users", min_ratio=min_ratio, max_ratio=max_ratio)
        for measure in ("top_user_fraction", "top_item_fraction"):
            yield from self._check_range(measure, max_ratio=1 / min_ratio, min_increase=MIN_CONCENTRATION_INCREASE)
        yield from self._check_range("copies_per_event", min_ratio=1 / MAX_COPIES_RATIO, max_ratio=MAX_COPIES_RATIO)
        yield from self._check_any_profile(self._check_history)

    def _check_history(self, accepted: Profile) -> Iterator[str]:
        if accepted.first_time is not None and self.profile.first_time is None:
            yield f"the input has no timestamps, and had them in {accepted.run_id}"
        yield from check_first_day(self.profile, accepted, to_day(self.window_start))
        yield from check_past_days(self.profile, accepted, self.settings)

    def _check_new_days(self) -> Iterator[str]:
        return check_new_days(self.profile, self.reference.latest, self.settings)

    def _check_id_overlap(self, accepted: Profile) -> Iterator[str]:
        """Fail for the first of users, items and pairs that has lost most of the ids that `accepted` had."""
        for name in ("users", "items", "pairs"):
            overlap = _compute_overlap(self.profile, accepted, name)
            usual_overlap = 1.0
            if self.profile.first_time is None:
                recent_overlaps = [value for value, _ in self.reference.list_values(f"{name}_overlap")]
                elapsed_days = max((self.profile.as_of - accepted.as_of).days, 1)
                usual_overlap = median(recent_overlaps) ** elapsed_days if recent_overlaps else INITIAL_UNTIMED_OVERLAP
            if overlap is not None and overlap < self.settings.least_share * usual_overlap:
                yield f"only {overlap:.0%} of the {name} of {accepted.run_id} are in the input: ids may be re-keyed"
                return

    def _check_allow_list(self) -> Iterator[str]:
        min_ratio = self.settings.least_share
        return self._check_range("allowed_items", min_ratio=min_ratio, max_ratio=min_ratio**-2)

    def _check_block_list(self) -> Iterator[str]:
        """Compare with the latest run alone, since it may have blocked much more. An increase is safe to publish."""
        latest = self.reference.latest
        row_count = self.profile.measures.get("blocked_rows")
        previous_count = latest.measures.get("blocked_rows") if latest else None
        if row_count == 0 and previous_count is None and latest and not latest.is_complete:
            yield f"the block list is empty, and its size in {latest.run_id} is unknown"
        if latest is None or row_count is None or not previous_count:
            return
        has_shrunk = row_count < self.settings.least_share * previous_count
        if not row_count or (has_shrunk and previous_count - row_count >= MIN_UNBLOCKED_ROWS):
            yield _describe_change("blocked_rows", row_count, previous_count, latest.run_id)

    def _check_ndcg(self) -> Iterator[str]:
        """Fail if NDCG is significantly and substantially outside its recent range."""
        measures = self.profile.measures
        # The NDCG of lists of another length is not comparable.
        recent = [
            profile
            for profile in self.reference.list_compared_profiles()
            if "ndcg" in profile.measures and profile.measures["top"] == measures["top"]
        ]
        if not recent:
            return
        if "ndcg" not in measures:
            if recent[-1].run_id == self.reference.trend[-1].run_id:
                yield f"NDCG could not be measured, and was {recent[-1].measures['ndcg']:.4f} in {recent[-1].run_id}"
            return
        worst = min(recent, key=lambda profile: profile.measures["ndcg"])
        best = max(recent, key=lambda profile: profile.measures["ndcg"])
        # Another model may well be much better.
        is_same_model = recent[-1].model_key == self.profile.model_key
        if _is_ndcg_lower(measures, worst.measures, 1 - self.settings.max_change):
            yield f"NDCG fell from {worst.measures['ndcg']:.4f} in {worst.run_id} to {measures['ndcg']:.4f}"
        elif is_same_model and _is_ndcg_lower(best.measures, measures, self.settings.least_share):
            yield f"NDCG rose from {best.measures['ndcg']:.4f} in {best.run_id} to {measures['ndcg']:.4f}"

    def _check_coverage(self) -> Iterator[str]:
        yield from self._check_range("listed_users", min_ratio=self.settings.least_share)
        yield from self._check_range("listed_items", min_ratio=self.settings.least_share)

    def _check_fallback(self, fallback_fraction: float) -> Iterator[str]:
        if fallback_fraction > self.settings.most_fallback:
            yield (
                f"{fallback_fraction:.0%} of the listed items have the source fallback "
                f"(gates.most_fallback={self.settings.most_fallback:g})"
            )

    def _check_list_overlap(self) -> Iterator[str]:
        """Fail if the lists change far more than in the recent runs that, like this one, trained or reused a model."""
        measures = self.profile.measures
        recent_overlaps = [
            (profile.measures["lists_overlap"], profile.run_id)
            for profile in self.reference.list_compared_profiles()
            if "lists_overlap" in profile.measures and profile.measures["is_retrained"] == measures["is_retrained"]
        ]
        overlap = measures.get("lists_overlap")
        # If all users share a few items, one change in popularity replaces every list.
        is_personalized = measures["listed_items"] >= MIN_DISTINCT_LISTS * measures["top"]
        if overlap is None or not is_personalized or len(recent_overlaps) < MIN_LIST_OVERLAP_RUNS:
            return
        if overlap < self.settings.least_share**2 * min(recent_overlaps)[0]:
            yield _describe_change("lists_overlap", overlap, *min(recent_overlaps))


def measure_overlaps(profile: Profile, reference: Reference) -> Measures:
    """Return the fraction of the latest accepted run's ids, pairs and comparable lists that `profile` retains."""
    latest = reference.latest
    if latest is None:
        return {}
    names = ["users", "items", "pairs"]
    is_recent = (profile.as_of - latest.as_of).days <= MAX_LIST_OVERLAP_DAYS
    # The lists of a run that failed a gate may be the unusual ones.
    has_passed_gates = len(reference.profiles) == 1
    if latest.model_key == profile.model_key and is_recent and has_passed_gates:
        names.append("lists")
    overlaps = {f"{name}_overlap": _compute_overlap(profile, latest, name) for name in names}
    return {name: overlap for name, overlap in overlaps.items() if overlap is not None}


def _compute_overlap(profile: Profile, accepted: Profile, name: str) -> float | None:
    """Return the fraction of the sketch `name` of `accepted` that `profile` retains, or None if too little compares."""
    if name not in profile.sketches or name not in accepted.sketches:
        return None
    # Ids whose events all precede the new input have left the window.
    start_time = -math.inf
    if name != "lists" and profile.first_time is not None and accepted.first_time is not None:
        start_time = profile.first_time
    is_retained = accepted.sketches[name].mark_retained(profile.sketches[name], start_time)
    return float(is_retained.mean()) if len(is_retained) >= MIN_OVERLAP_SAMPLE_SIZE else None


def _is_ndcg_lower(first: Measures, second: Measures, max_ratio: float) -> bool:
    """Return whether the NDCG of `first` is under `max_ratio` × that of `second`, with disjoint intervals."""
    return first["ndcg"] < max_ratio * second["ndcg"] and first["ndcg_high"] < second["ndcg_low"]


def _describe_change(measure: str, value: float, accepted_value: float, accepted_run_id: str) -> str:
    template = MEASURE_TEMPLATES[measure]
    number_format = template[template.index("{") : template.index("}") + 1]
    return f"{template.format(value)}, against {number_format.format(accepted_value)} in {accepted_run_id}"
