"""The accuracy lost by approximating two quadratic steps: the search for similar users, and the scoring of all items.

    python -m benchmarks.narrowing [--panel SPLIT] [--lists SPLIT]

A SPLIT holds train.parquet and test.parquet, with ratings from 1 to 5.
"""

import argparse
from pathlib import Path

import pandas as pd

import sparkcf
from benchmarks.fold_in import CUTOFF, compute_mean_ndcg
from benchmarks.papers import Method, evaluate_method

POOL_FRACTIONS = (1.0, 0.25, 0.05)
POOL_ALGORITHMS = ("userknn", "mcbcf")
RERANKING_ALGORITHMS = ("itemknn", "userknn", "elmcf", "mcbcf", "mfxgb", "stack")
MIN_RELEVANT_RATING = 4
UNLIMITED_RATINGS = 10**12


def print_pool_table(split_directory: Path) -> None:
    """Print the RMSE on `split_directory` when only a fraction of the users, the most active, can be neighbors."""
    user_count = pd.read_parquet(split_directory / "train.parquet")["user"].nunique()
    print(f"\n| RMSE, panel of | {' | '.join(f'{fraction:.0%}' for fraction in POOL_FRACTIONS)} |")
    print(f"|{' --- |' * (len(POOL_FRACTIONS) + 1)}")
    for algorithm in POOL_ALGORITHMS:
        cells = []
        for fraction in POOL_FRACTIONS:
            limits = {"panel_users": round(fraction * user_count), "panel_ratings": UNLIMITED_RATINGS}
            method = Method(algorithm, algorithm, overrides={algorithm: limits})
            rmse, _ = evaluate_method(method, split_directory, split_directory, seed=0)
            cells.append(f"{rmse:.4f}")
        print(f"| `{algorithm}` | {' | '.join(cells)} |", flush=True)


def print_candidates_table(split_directory: Path, algorithms: list[str]) -> None:
    """Compare reranking candidates with scoring every item, for each of `algorithms` on `split_directory`."""
    train_path = split_directory / "train.parquet"
    item_count = pd.read_parquet(train_path)["item"].nunique()
    test = pd.read_parquet(split_directory / "test.parquet")
    relevant = test[test["rating"] >= MIN_RELEVANT_RATING]
    print(f"\n| | Candidates | NDCG@{CUTOFF} | Scoring every item | Items in both lists |\n|{' --- |' * 5}")
    for algorithm in algorithms:
        default_model = sparkcf.train(train_path, algorithm)
        exact_model = sparkcf.train(train_path, algorithm, settings={f"{algorithm}.candidates": item_count})
        approximate = default_model.recommend(CUTOFF).toArrow().to_pandas()
        exact = exact_model.recommend(CUTOFF).toArrow().to_pandas()
        overlap = len(approximate.merge(exact, on=["user", "item"])) / len(exact)
        cells = [
            f"`{algorithm}`",
            str(default_model.summary["settings"][algorithm]["candidates"]),
            f"{compute_mean_ndcg(approximate, relevant):.4f}",
            f"{compute_mean_ndcg(exact, relevant):.4f}",
            f"{overlap:.0%}",
        ]
        print(f"| {' | '.join(cells)} |", flush=True)


def main() -> None:
    """Print a Markdown table for each requested step."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--panel", type=Path, metavar="SPLIT", help="measure the RMSE with smaller neighbor pools")
    parser.add_argument("--lists", type=Path, metavar="SPLIT", help="measure the NDCG with and without candidates")
    parser.add_argument(
        "--algorithms", nargs="+", choices=RERANKING_ALGORITHMS, default=list(RERANKING_ALGORITHMS), help="for --lists"
    )
    options = parser.parse_args()
    if not (options.panel or options.lists):
        parser.error("--panel or --lists is required")
    if options.panel:
        print_pool_table(options.panel)
    if options.lists:
        print_candidates_table(options.lists, options.algorithms)


if __name__ == "__main__":
    main()
