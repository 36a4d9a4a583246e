"""The `demo` job: generate a synthetic shop, then evaluate, train and recommend on it."""

from dataclasses import dataclass, replace

import pyarrow as pa
import pyarrow.parquet as pq

from sparkcf.config_loader import override_config
from sparkcf.data.ingest import ingest
from sparkcf.demo.shop import generate_shop
from sparkcf.engine.context import Context
from sparkcf.evaluation.comparison import compare_algorithms
from sparkcf.evaluation.results import EvaluationResult
from sparkcf.evaluation.sample_lists import SampleList, build_sample_lists
from sparkcf.inference.filters import resolve_filters
from sparkcf.inference.fitted_model import FittedModel
from sparkcf.inference.persistence import write_model
from sparkcf.inference.recommend import recommend_items
from sparkcf.io.filesystem import FileSystemPath
from sparkcf.models.training import fit_model
from sparkcf.report.output import write_evaluation

EVALUATED_ALGORITHMS = ("auto", "ials")
PRINTED_HISTORY_LENGTH = 6
PRINTED_LIST_LENGTH = 5
WRITTEN_LIST_LENGTH = 10


@dataclass(frozen=True)
class DemoResult:
    """The outputs of the demo. Its `str` is the text that the job prints.

    Attributes:
        evaluation: The metrics of EVALUATED_ALGORITHMS and of the baselines.
        model: `auto`, fitted to all the events.
        samples: Sample lists of `model`.
    """

    evaluation: EvaluationResult
    model: FittedModel
    samples: list[SampleList]

    def __str__(self) -> str:
        return "\n\n".join([str(self.evaluation), *map(_format_sample, self.samples)])

    def write(self, output_directory: FileSystemPath, context: Context) -> None:
        """Write the report, the model and every user's recommendations into `output_directory`, using `context`."""
        write_evaluation(self.evaluation, output_directory)
        model_directory = output_directory / "model"
        model_directory.make_dirs()
        write_model(self.model, model_directory, context)

        recommendation_directory = output_directory / "recommendations"
        recommendation_directory.make_dirs()
        context = replace(context, config=override_config(context.config, {"explain": True}))
        filters = resolve_filters(self.model, context, job="recommend")
        recommend_items(self.model, filters, context, top=WRITTEN_LIST_LENGTH).write(recommendation_directory)


def run_demo(output_directory: FileSystemPath, context: Context) -> DemoResult:
    """Generate the shop, evaluate on it, and fit `auto` to all its events.

    Args:
        output_directory: An empty directory, which receives events.parquet and items.parquet.
        context: Supplies the seed and the settings of the algorithms.
    """
    events_path = output_directory / "events.parquet"
    items_path = output_directory / "items.parquet"
    events, items = generate_shop(seed=context.config.seed)
    _write_table(events, events_path)
    _write_table(items, items_path)

    dataset = ingest(events_path, context, items=items_path)
    evaluation = compare_algorithms(dataset, EVALUATED_ALGORITHMS, context)
    model = fit_model("auto", dataset, context)
    return DemoResult(evaluation, model, build_sample_lists(model, context, top=PRINTED_LIST_LENGTH))


def _write_table(table: pa.Table, path: FileSystemPath) -> None:
    with path.create_from_local() as local_path:
        pq.write_table(table, local_path)


def _format_sample(sample: SampleList) -> str:
    lines = [f"Customer {sample.user}"]
    for item, feedback in sample.history[:PRINTED_HISTORY_LENGTH]:
        lines.append(f"      {item} ({feedback})")
    lines.append("  is recommended")
    name_width = max((len(recommendation.item) for recommendation in sample.recommendations), default=0)
    for rank, recommendation in enumerate(sample.recommendations, 1):
        lines.append(f"  {rank:2}. {recommendation.item:{name_width}}  {recommendation.explanation}")
    return "\n".join(lines)
