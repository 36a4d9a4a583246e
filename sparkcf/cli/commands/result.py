"""What a job returns to the command line."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True, kw_only=True)
class JobResult:
    """A finished job.

    Attributes:
        fields: The job's members of the `--json` object. The summary is formatted from them too.
        text: More lines for the summary, which `--json` omits.
        seconds: The duration of each phase. If empty, the whole job is reported as `run`.
        used_algorithms: Names that include every algorithm that the job trained, to find settings with no effect.
    """

    fields: Mapping[str, object]
    text: str = ""
    seconds: Mapping[str, float] = field(default_factory=dict)
    used_algorithms: Collection[str] = ()


def compute_source_fractions(*, row_count: int, fallback_count: int, fold_in_count: int) -> dict[str, float]:
    """Return `fallback_count` and `fold_in_count` as fractions of `row_count`, under their `--json` keys."""
    denominator = max(row_count, 1)
    return {"fallback_share": fallback_count / denominator, "fold_in_share": fold_in_count / denominator}
