"""The root of the settings tree: the general settings, and one field for each section."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from sparkcf.settings.base import setting
from sparkcf.settings.evaluation import EvaluateSettings, TuneSettings
from sparkcf.settings.feedback import EventSettings
from sparkcf.settings.inference import PredictSettings, RecommendSettings
from sparkcf.settings.nightly import GateSettings, NightlySettings
from sparkcf.settings.tables import ColumnSettings, InputSettings, OutputSettings


@dataclass(frozen=True, kw_only=True)
class Config:
    """Settings for every job."""

    engine: Literal["auto", "spark", "driver"] = setting(
        "auto", "Where blocks are computed: on Spark executors, or in driver threads. `auto` selects by data size."
    )
    blocks: int | None = setting(
        None, "The number of user blocks and of item blocks. Unset: derived from the data size.", ge=1, le=65536
    )
    seed: int = setting(0, "The seed of all random number generation.", ge=0, lt=2**32)
    explain: bool = setting(
        False, "Add the column `because` to recommendations: the history item that contributes most to the score."
    )

    columns: ColumnSettings = field(default_factory=ColumnSettings)
    input: InputSettings = field(default_factory=InputSettings)
    events: EventSettings = field(default_factory=EventSettings)
    predict: PredictSettings = field(default_factory=PredictSettings)
    recommend: RecommendSettings = field(default_factory=RecommendSettings)
    output: OutputSettings = field(default_factory=OutputSettings)
    evaluate: EvaluateSettings = field(default_factory=EvaluateSettings)
    tune: TuneSettings = field(default_factory=TuneSettings)
    nightly: NightlySettings = field(default_factory=NightlySettings)
    gates: GateSettings = field(default_factory=GateSettings)

    algorithms: Mapping[str, Any] = field(default_factory=dict)
    """The settings object of each algorithm that has an override, by algorithm name."""
    overrides: Mapping[str, Any] = field(default_factory=dict)
    """The user's values before validation, by dotted key."""
