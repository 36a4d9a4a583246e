"""Reuse the previous run's model, with newer events folded in (`nightly.retrain_days`)."""

import hashlib
import json
from dataclasses import replace
from datetime import datetime

import numpy as np
import pyarrow as pa

from sparkcf.data.dataset import Dataset
from sparkcf.data.id_map import IdMap
from sparkcf.engine.base import Shards
from sparkcf.inference.fitted_model import FittedModel
from sparkcf.io.readers.validation import ValidatedBatch
from sparkcf.kernels.arrays import Array
from sparkcf.kernels.block import Block
from sparkcf.nightly_job.records import InputRecord, RunRecord
from sparkcf.redaction import redact_json

# The prefixes of the settings that do not affect a trained model.
INFERENCE_SETTINGS = (
    "nightly.", "gates.", "output.", "predict.", "recommend.", "evaluate.", "tune.", "explain", "engine", "blocks"
)  # fmt: skip


def build_model_key(record: InputRecord) -> str:
    """Return a text that is equal for runs with the same algorithm, list length, training settings and input paths."""
    # run.json is redacted too. A rotated password therefore does not count as another input.
    record = redact_json(record)
    settings = {key: str(value) for key, value in record["settings"].items() if not key.startswith(INFERENCE_SETTINGS)}
    input_paths = [record["inputs"].get(option) for option in ("input", "users", "items")]
    description = json.dumps([record["algorithm"], record["top"], settings, input_paths], sort_keys=True)
    return hashlib.sha256(description.encode()).hexdigest()


def can_reuse_model(previous_run: RunRecord, inputs: InputRecord, as_of: datetime, retrain_days: int) -> bool:
    """Return whether the previous run's model is recent enough, and was trained as the new run would train it.

    Args:
        previous_run: The run that holds the model.
        inputs: The arguments and data of the new run.
        as_of: The as-of time of the new run.
        retrain_days: The age, in calendar days, at which a model is retrained.
    """
    training_date = datetime.fromisoformat(previous_run["trained"]["as_of"]).date()
    age_days = (as_of.date() - training_date).days
    if not 0 <= age_days < retrain_days:
        return False
    has_same_behaviors = list(previous_run["data"].get("behaviors", ())) == list(inputs["data"].get("behaviors", ()))
    return has_same_behaviors and build_model_key(previous_run) == build_model_key(inputs)


def drop_absent_users(model: FittedModel, dataset: Dataset) -> FittedModel:
    """Return `model` without the history of the users that `dataset` lacks, such as erased ones. They get no list."""
    is_present = dataset.users.ids.encode(model.users.ids.values[: model.users.count]) < dataset.users.count
    if is_present.all():
        return model
    history = model.history.map(_select_user_events, is_present).cache()
    return replace(model, history=history, user_event_counts=np.where(is_present, model.user_event_counts, 0))


def select_trained_user_events(events: Shards[ValidatedBatch], dataset: Dataset) -> Shards[ValidatedBatch]:
    """Return the `events` of the users that `dataset` keeps, so that a reused model lists the users a new one would."""
    return events.map(_filter_users, dataset.users.ids, dataset.users.count)


def _select_user_events(events: Block, is_present: Array) -> Block:
    return events.filter(is_present[events.row_codes])


def _filter_users(batch: ValidatedBatch, user_ids: IdMap, user_count: int) -> ValidatedBatch:
    """Keep the rows of the first `user_count` of `user_ids`."""
    is_kept = user_ids.encode(batch.table["user"]) < user_count
    return replace(batch, table=batch.table.filter(pa.array(is_kept)))
