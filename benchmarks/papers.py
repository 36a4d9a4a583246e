"""Rerun the protocols of the NMFD, MC+BCF, ELMCF and MFXGB papers, and print a Markdown table for each.

DATA holds a directory for each dataset. Its train.parquet and test.parquet are concatenated and split again. Its
users.parquet and items.parquet, if any, hold attributes. MVFC has its own script, mvfc_paper.py.
"""

import argparse
import tempfile
import tomllib
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt
import pandas as pd

import sparkcf
from sparkcf.config_loader import flatten_settings

CONFIG_DIRECTORY = Path(__file__).resolve().parents[1] / "conf" / "papers"
FOLD_COUNT = 5
TEST_FRACTION = 0.3


@dataclass(frozen=True)
class Method:
    """One row of a table."""

    label: str
    algorithm: str
    config_name: str | None = None
    """A file in conf/papers, without its extension. None uses the default settings."""
    overrides: dict[str, Any] = field(default_factory=dict)
    uses_attributes: bool = False
    only_dataset: str | None = None
    """The dataset that the paper runs this method on, if it is only one."""

    def load_settings(self) -> dict[str, Any]:
        """Return the config file's settings by dotted key, with `overrides` applied."""
        if not self.config_name:
            return dict(self.overrides)
        config = tomllib.loads((CONFIG_DIRECTORY / f"{self.config_name}.toml").read_text("utf-8"))
        return {key: value for key, value in flatten_settings(config) if key != "algorithm"} | self.overrides


@dataclass(frozen=True, kw_only=True)
class Protocol:
    """A paper's experiment."""

    datasets: tuple[str, ...]
    methods: tuple[Method, ...]
    is_cross_validated: bool
    """Whether each repeat has five folds, rather than one random 70/30 split."""
    repeat_count: int = 1
    rating_range: tuple[float, float] | None = None
    """The range that ratings are first mapped to, linearly."""


BASELINE = Method("`baseline`", "baseline")
MFXGB = Method("MFXGB", "mfxgb", "mfxgb", uses_attributes=True)
MFXGB_ABLATION = replace(MFXGB, only_dataset="ml-100k")
# More clusters than ml-100k has users or items.
NO_CLUSTERING = {"mfxgb.user_clusters": 4096, "mfxgb.item_clusters": 4096}
PROTOCOLS = {
    "nmfd": Protocol(
        datasets=("ml-latest-small", "filmtrust"),
        methods=(
            Method("M1: NMFD", "nmfd", "nmfd"),
            Method("M2: NMFD, no λ", "nmfd", "nmfd-unregularised"),
            Method("M3: NMF", "nmf", "nmfd"),
            Method("M4: NMF, no λ", "nmf", "nmfd-unregularised"),
            Method("`nmfd` default", "nmfd"),
            Method("`nmf` default", "nmf"),
            BASELINE,
        ),
        is_cross_validated=True,
        repeat_count=50,
        rating_range=(0, 5),
    ),
    "mcbcf": Protocol(
        datasets=("ml-latest-small", "ml-100k", "filmtrust"),
        methods=(
            Method("MC+BCF", "mcbcf", "mcbcf"),
            Method("BCF", "bcf", "mcbcf"),
            Method("`mcbcf` default", "mcbcf"),
            Method("`bcf` default", "bcf"),
            BASELINE,
        ),
        is_cross_validated=False,
    ),
    "elmcf": Protocol(
        datasets=("ml-100k", "jester"),
        methods=(
            Method("ELMCF, observed ratings", "elmcf", "elmcf"),
            Method("ELMCF, filled columns", "elmcf", "elmcf-filled"),
            Method("LRCF", "lrcf", "elmcf"),
            Method("`elmcf` default", "elmcf"),
            Method("`lrcf` default", "lrcf"),
            BASELINE,
        ),
        is_cross_validated=False,
        repeat_count=10,
    ),
    "mfxgb": Protocol(
        datasets=("ml-100k", "ml-1m"),
        methods=(
            MFXGB,
            replace(MFXGB_ABLATION, label="MFXGB, no clustering", overrides=NO_CLUSTERING),
            replace(MFXGB_ABLATION, label="MFXGB, fill of zeros", overrides={"mfxgb.fill": "zeros"}),
            replace(MFXGB_ABLATION, label="MFXGB, no attributes", uses_attributes=False),
            Method("`mfxgb` default", "mfxgb", uses_attributes=True),
            Method("`svdpp`", "svdpp"),
            Method("`itemknn`", "itemknn"),
            Method("`userknn`", "userknn"),
            BASELINE,
        ),
        is_cross_validated=True,
    ),
}


def generate_splits(protocol: Protocol, row_count: int, max_folds: int) -> Iterator[tuple[int, npt.NDArray[np.bool]]]:
    """Yield the seed and the test mask over `row_count` rows for each run of `protocol`, up to `max_folds` a repeat."""
    for seed in range(protocol.repeat_count):
        quantiles = np.random.default_rng(seed).permutation(row_count) / row_count
        if protocol.is_cross_validated:
            fold_indices = (quantiles * FOLD_COUNT).astype(int)
            for fold_index in range(min(max_folds, FOLD_COUNT)):
                yield seed, fold_indices == fold_index
        else:
            yield seed, quantiles < TEST_FRACTION


def evaluate_method(method: Method, dataset_directory: Path, split_directory: Path, seed: int) -> tuple[float, float]:
    """Train a method, and return its RMSE and MAE on all the test rows.

    Args:
        method: The algorithm and its settings.
        dataset_directory: Holds the attribute tables, if there are any.
        split_directory: Holds train.parquet and test.parquet.
        seed: The setting `seed`.
    """

    def find_attributes(name: str) -> Path | None:
        path = dataset_directory / f"{name}.parquet"
        return path if method.uses_attributes and path.exists() else None

    model = sparkcf.train(
        split_directory / "train.parquet",
        method.algorithm,
        users=find_attributes("users"),
        items=find_attributes("items"),
        settings=method.load_settings() | {"seed": seed},
    )
    predictions = model.predict(split_directory / "test.parquet").toArrow()
    errors = predictions["prediction"].to_numpy() - predictions["rating"].to_numpy()
    return float(np.sqrt(np.mean(errors**2))), float(np.abs(errors).mean())


def evaluate_dataset(protocol: Protocol, dataset_directory: Path, max_folds: int) -> dict[str, str]:
    """Run `protocol` on `dataset_directory`, and return each method's mean "RMSE / MAE" by its label."""
    ratings = pd.concat([pd.read_parquet(dataset_directory / f"{split}.parquet") for split in ("train", "test")])
    ratings = ratings[["user", "item", "rating"]]
    if protocol.rating_range:
        original_range = (ratings.rating.min(), ratings.rating.max())
        ratings = ratings.assign(rating=np.interp(ratings.rating, original_range, protocol.rating_range))

    methods = [method for method in protocol.methods if method.only_dataset in (None, dataset_directory.name)]
    errors_by_label: dict[str, list[tuple[float, float]]] = {method.label: [] for method in methods}
    for seed, is_test in generate_splits(protocol, len(ratings), max_folds):
        with tempfile.TemporaryDirectory() as temporary_name:
            split_directory = Path(temporary_name)
            ratings[~is_test].to_parquet(split_directory / "train.parquet", index=False)
            ratings[is_test].to_parquet(split_directory / "test.parquet", index=False)
            for method in methods:
                errors_by_label[method.label].append(evaluate_method(method, dataset_directory, split_directory, seed))
    return {label: "{:.4f} / {:.4f}".format(*np.mean(errors, axis=0)) for label, errors in errors_by_label.items()}


def restrict_protocol(protocol: Protocol, excluded: list[str], max_repeats: int) -> Protocol:
    """Return `protocol` without the `excluded` datasets and method labels, and with at most `max_repeats` repeats."""
    return replace(
        protocol,
        datasets=tuple(name for name in protocol.datasets if name not in excluded),
        methods=tuple(method for method in protocol.methods if method.label not in excluded),
        repeat_count=min(protocol.repeat_count, max_repeats),
    )


def main() -> None:
    """Print a Markdown table for each paper, with a row for each method and a column for each dataset."""
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("data", type=Path, metavar="DATA")
    add("--papers", nargs="+", choices=PROTOCOLS, default=list(PROTOCOLS), help="papers to run (default: all)")
    add("--folds", type=int, choices=range(1, FOLD_COUNT + 1), default=FOLD_COUNT, help="number of folds to run")
    add("--repeats", type=int, default=50, help="maximum number of a paper's repeats to run")
    add("--without", nargs="+", default=[], metavar="NAME", help="datasets or method labels to skip")
    options = parser.parse_args()
    if options.repeats < 1:
        parser.error(f"--repeats must be at least 1, not {options.repeats}")

    for paper in options.papers:
        protocol = restrict_protocol(PROTOCOLS[paper], options.without, options.repeats)
        columns = {name: evaluate_dataset(protocol, options.data / name, options.folds) for name in protocol.datasets}
        print(f"\n| {paper}: RMSE / MAE | {' | '.join(columns)} |\n|{' --- |' * (len(columns) + 1)}")
        for method in protocol.methods:
            cells = [column.get(method.label, "") for column in columns.values()]
            print(f"| {method.label} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
