"""Settings that interpret events as feedback."""

from dataclasses import dataclass
from typing import Literal

from sparkcf.settings.base import setting


@dataclass(frozen=True)
class EventSettings:
    """How behaviors and ratings are interpreted as positive feedback, and which items count as seen."""

    target: str | None = setting(
        None, "The behavior to predict. Unset: the one with a purchase name, else the only positive one."
    )
    seen: tuple[str, ...] | None = setting(
        None, "The behaviors that exclude an item from the user's list. Unset: the target. `[]` allows repeats."
    )
    weights: dict[str, float] = setting(
        {}, "Weights by behavior, which override the learned weights. The target's default weight is 1."
    )
    cancels: tuple[str, ...] | None = setting(
        None,
        "The behaviors that cancel a target event and exclude the item. Unset: those named as returns or dislikes.",
    )
    liked: float | None = setting(
        None,
        "The minimum rating that is positive feedback. Unset: the mean rating, at most 3/4 of the scale's maximum.",
    )
    values: Literal["auto", "ratings", "strengths"] = setting(
        "auto",
        "The content of the rating column. `strengths` are amounts, such as play counts. "
        "`auto`: inferred from the distribution.",
    )
    unrated: tuple[float, ...] | None = setting(
        None, "The sentinel ratings that mark an unrated event. Unset: a 0, -1 or 99 that is outside the rating scale."
    )
    outliers: tuple[Literal["ratings", "times", "users"], ...] = setting(
        ("ratings", "times", "users"), "The outlier types to exclude from training. `[]` disables outlier handling."
    )

    def __post_init__(self) -> None:
        for behavior, weight in self.weights.items():
            if weight < 0:
                raise ValueError(f"events.weights.{behavior} must be at least 0, not {weight:g}")
