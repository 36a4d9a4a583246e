"""The MVFC paper's protocol: MAE and hit rate for K from 5 to 30, against k-means and fuzzy c-means.

    python benchmarks/mvfc_paper.py DATA

DATA holds tianchi/train.parquet, and ml-100k/{train,test,items}.parquet. docs/mvfc.md defines the metrics.
"""

import argparse
import tempfile
import tomllib
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import sparkcf
from sparkcf.models.mvfc.views import saturate_counts

CONFIG_DIRECTORY = Path(__file__).parents[1] / "conf" / "papers"
CLUSTER_COUNTS = (5, 10, 15, 20, 25, 30)
CUTOFF = 10
TEST_FRACTION = 0.2
CLICK_BEHAVIOR = "pv"
PAIR_COLUMNS = ["user", "item"]

type Settings = dict[str, Any]


def load_published_settings(algorithm: str) -> Settings:
    """Return the paper's settings for `algorithm`. They collapse the clusters, so that is allowed."""
    config = tomllib.loads((CONFIG_DIRECTORY / f"{algorithm}.toml").read_text("utf-8"))
    return config[algorithm] | {"allow_collapse": True}


# Each row's algorithm and settings, by its label.
METHODS: dict[str, tuple[str, Settings]] = {
    "k-means": ("mvfc", {"clustering": "kmeans", "searched": 1}),
    "fuzzy c-means": ("mvfc", {"clustering": "fcm", "searched": 1}),
    "mvfc, one cluster searched": ("mvfc", {"searched": 1}),
    "mvkfc, one cluster searched": ("mvkfc", {"searched": 1}),
    "mvfc, as published": ("mvfc", load_published_settings("mvfc")),
    "mvkfc, as published": ("mvkfc", load_published_settings("mvkfc")),
    "mvfc, defaults": ("mvfc", {}),
    "mvkfc, defaults": ("mvkfc", {}),
}


class RatingTask:
    """Predict the ratings of an existing 80/20 split."""

    def __init__(self, dataset_directory: Path) -> None:
        self.train_path = dataset_directory / "train.parquet"
        self.test_path = dataset_directory / "test.parquet"
        self.items_path = dataset_directory / "items.parquet"

    def fit_and_evaluate(self, algorithm: str, settings: Settings) -> tuple[sparkcf.Model, float]:
        """Train `algorithm` with `settings`, and return the model and its MAE."""
        settings = settings | {"release": "year"}
        model = sparkcf.train(self.train_path, algorithm, items=self.items_path, settings={algorithm: settings})
        predictions = model.predict(self.test_path).toArrow().to_pandas()
        return model, float((predictions.prediction - predictions.rating).abs().mean())


class ClickTask:
    """Hold out a fifth of the (user, item) pairs with all their events, and predict their click view."""

    def __init__(self, dataset_directory: Path, split_directory: Path) -> None:
        events = pd.read_parquet(dataset_directory / "train.parquet")
        pair_indices = events.groupby(PAIR_COLUMNS).ngroup().to_numpy()
        is_test_pair = np.random.default_rng(0).random(pair_indices.max() + 1) < TEST_FRACTION
        is_test = is_test_pair[pair_indices]
        train = events[~is_test]
        test_clicks = events[is_test & (events.behavior == CLICK_BEHAVIOR)]

        self.train_path = split_directory / "train.parquet"
        self.test_path = split_directory / "test.parquet"
        train.to_parquet(self.train_path, index=False)
        test_clicks.groupby(PAIR_COLUMNS).size().rename("clicks").reset_index().to_parquet(self.test_path)
        views: Any = saturate_counts(train.groupby([*PAIR_COLUMNS, "behavior"]).size().unstack(fill_value=0))
        self.clicked_pair_views = views[views[CLICK_BEHAVIOR] > 0]
        self.event_settings = {"target": CLICK_BEHAVIOR, "seen": sorted(set(events.behavior))}

    def fit_and_evaluate(self, algorithm: str, settings: Settings) -> tuple[sparkcf.Model, float]:
        """Train `algorithm` with `settings`, and return the model and the MAE of its mean-preference variant."""
        model = self._train_model(algorithm, settings)
        mean_model = model
        if settings.get("preference") != "mean":
            mean_model = self._train_model(algorithm, settings | {"preference": "mean"})
        predictions = mean_model.predict(self.test_path).toArrow().to_pandas()

        # The fused preference is on a smaller scale than the click view. The training pairs give the ratio.
        view_weights = pd.Series(mean_model.summary["training"]["view_weights"])
        mean_click = self.clicked_pair_views[CLICK_BEHAVIOR].mean()
        mean_preference = (self.clicked_pair_views[view_weights.index] @ view_weights).mean()
        has_prediction = (predictions.source == "model") & (predictions.prediction > 0)
        predicted_clicks = np.where(has_prediction, predictions.prediction * mean_click / mean_preference, mean_click)
        return model, float(np.abs(predicted_clicks.clip(0, 1) - saturate_counts(predictions.clicks)).mean())

    def _train_model(self, algorithm: str, settings: Settings) -> sparkcf.Model:
        return sparkcf.train(self.train_path, algorithm, settings={algorithm: settings, "events": self.event_settings})


def compute_hit_rate(model: sparkcf.Model, test_path: Path) -> float:
    """Return the paper's hit rate, which is the precision of `model` at CUTOFF on the pairs in `test_path`."""
    test = pd.read_parquet(test_path)
    recommendations = model.recommend(CUTOFF, users=test_path).toArrow().to_pandas()
    return len(recommendations.merge(test, on=PAIR_COLUMNS)) / (CUTOFF * test.user.nunique())


def print_table(title: str, task: ClickTask | RatingTask) -> None:
    """Print the results of `task` under `title`, with a row for each method and a column for each K."""
    print(f"\n| {title}: MAE / hit rate |", " | ".join(f"K = {count}" for count in CLUSTER_COUNTS), "|")
    print("| --- " * (len(CLUSTER_COUNTS) + 1) + "|")
    for label, (algorithm, settings) in METHODS.items():
        cells = []
        for cluster_count in CLUSTER_COUNTS:
            model, mae = task.fit_and_evaluate(algorithm, settings | {"clusters": cluster_count})
            footnote = " †" if model.summary["training"]["collapsed"] else ""
            cells.append(f"{mae:.3f} / {compute_hit_rate(model, task.test_path):.3f}{footnote}")
        print(f"| {label} |", " | ".join(cells), "|", flush=True)


def main() -> None:
    """Print a Markdown table for each dataset."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, metavar="DATA")
    data_directory = parser.parse_args().data
    with tempfile.TemporaryDirectory() as split_directory:
        print_table("tianchi", ClickTask(data_directory / "tianchi", Path(split_directory)))
    print_table("ml-100k", RatingTask(data_directory / "ml-100k"))
    print("\n† The clusters collapsed.")


if __name__ == "__main__":
    main()
