"""A recommender that runs as a Spark batch job.

model = sparkcf.train(events)
model.recommend(top=10).write.parquet(...)
"""

# Lazy, so that `--help` and the executors do not import the API.
from sparkcf.errors import GateFailedError, UserError
lazy from sparkcf.api import Evaluation, Model, Tuning, evaluate, load, nightly, train, tune

__version__ = "0.1.0"
__all__ = [
    "Evaluation",
    "GateFailedError",
    "Model",
    "Tuning",
    "UserError",
    "evaluate",
    "load",
    "nightly",
    "train",
    "tune",
]
