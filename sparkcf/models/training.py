"""Train any algorithm on a dataset, and add the fallback, history and metadata that every model has."""

from sparkcf.data.dataset import Dataset
from sparkcf.data.distributed_matrix import USERS
from sparkcf.data.summary import summarize_dataset
from sparkcf.engine.context import Context, limit_blas_threads
from sparkcf.engine.memory_check import require_memory
from sparkcf.inference.fitted_model import FittedModel, ModelMetadata
from sparkcf.models.base import TrainingContext
from sparkcf.models.registry import load_algorithm
from sparkcf.progress import logger
from sparkcf.scorers.base import Scorer
from sparkcf.scorers.composite import CompositeScorer
from sparkcf.scorers.fallback import Fallback

# The memory estimate assumes this rank for an algorithm that has no `rank` setting.
DEFAULT_RANK = 32
FLOAT32_BYTES = 4
# A model stores the overrides of these sections, so that later jobs read events as training did.
INHERITED_SETTING_PREFIXES = ("columns.", "events.")


def fit_model(name: str, dataset: Dataset, context: Context) -> FittedModel:
    """Train an algorithm, and return a model that is ready for inference and saving.

    Args:
        name: The algorithm's name in the registry.
        dataset: The events. Outlier users are downsampled for training, and the model's history keeps all events.
        context: The job's configuration and Spark session.
    """
    algorithm = load_algorithm(name)
    training = TrainingContext(context.config, load_algorithm)
    if algorithm.needs_ratings:
        dataset.require_ratings(name)
    engine_name = dataset.events.executor.name
    require_memory(context.spark, _estimate_model_bytes(name, dataset, training), on_executors=engine_name == "spark")

    feedback_rules = dataset.feedback_rules
    training_dataset = dataset.capped
    fallback = Fallback.fit(training_dataset)
    if feedback_rules.median_amount is not None and not algorithm.needs_ratings:
        # The rating column holds amounts, such as play counts, which weight the interactions instead.
        training_dataset = training_dataset.without_ratings()

    logger.info("training %s on the %s engine", name, engine_name)
    with limit_blas_threads():
        if algorithm.needs_ratings and not training_dataset.ratings.statistics.std:
            scorer = _fit_constant_ratings(training_dataset, training)
        else:
            scorer = training.fit(name, training_dataset)

    return FittedModel(
        scorer=scorer,
        fallback=fallback,
        feedback_rules=feedback_rules,
        users=dataset.users,
        items=dataset.items,
        history=dataset.events,
        block_bounds=dataset.statistics.block_bounds,
        user_event_counts=dataset.statistics.degrees[USERS],
        schema=dataset.schema,
        metadata=_build_metadata(name, dataset, training),
    )


def _estimate_model_bytes(name: str, dataset: Dataset, training: TrainingContext) -> int:
    """Return the size of the factors and a bias for every user and item."""
    rank = getattr(training.get_settings(name), "rank", None) or DEFAULT_RANK
    return FLOAT32_BYTES * (rank + 1) * sum(dataset.shape)


def _fit_constant_ratings(dataset: Dataset, training: TrainingContext) -> Scorer:
    """Replace a rating model, which would score all items equally, with `baseline` for ratings and `ials` for lists."""
    logger.info("all ratings are equal, so lists treat the events as implicit feedback")
    return CompositeScorer(training.fit("baseline", dataset), training.fit("ials", dataset))


def _build_metadata(name: str, dataset: Dataset, training: TrainingContext) -> ModelMetadata:
    inherited_settings = {
        key: value for key, value in training.config.overrides.items() if key.startswith(INHERITED_SETTING_PREFIXES)
    }
    return {
        "algorithm": name,
        "settings": {"seed": training.seed, **training.used_settings, **inherited_settings},
        "data": summarize_dataset(dataset),
        "training": training.notes.get(name, {}) | {"seconds": training.seconds},
    }
