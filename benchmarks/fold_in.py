"""NDCG@10 of users who are excluded from training and folded in, against the same users when trained on.

    python benchmarks/fold_in.py SPLIT [--algorithm ials,auto]

SPLIT holds train.parquet and test.parquet. Both models are evaluated on the same users' test rows.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

import sparkcf
from sparkcf.kernels.ranking_metrics import compute_ndcg

FOLD_IN_FRACTION = 0.2
CUTOFF = 10


def compute_mean_ndcg(recommendations: pd.DataFrame, test: pd.DataFrame) -> float:
    """Return the mean NDCG of `recommendations` over the users of `test`, all of whose rows are relevant."""
    relevant_counts = test.groupby("user").size()
    hits = recommendations.merge(test[["user", "item"]])
    user_indices = relevant_counts.index.get_indexer(hits["user"])
    positions = hits["rank"].to_numpy() - 1
    is_relevant = np.ones(len(hits), bool)
    return float(compute_ndcg(user_indices, positions, is_relevant, relevant_counts.to_numpy(), CUTOFF).mean())


def main() -> None:
    """Print a Markdown table with a row for each algorithm."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("split", type=Path, metavar="SPLIT")
    parser.add_argument("--algorithm", default="ials,auto", help="comma-separated algorithm names")
    options = parser.parse_args()
    train_path = options.split / "train.parquet"
    train = pd.read_parquet(train_path)
    new_users = train["user"].drop_duplicates().sort_values().sample(frac=FOLD_IN_FRACTION, random_state=0)
    is_new_user = train["user"].isin(new_users)
    test = pd.read_parquet(options.split / "test.parquet")
    test = test[test["user"].isin(new_users)]

    with tempfile.TemporaryDirectory() as directory:
        old_users_path = Path(directory, "old_users.parquet")
        new_users_path = Path(directory, "new_users.parquet")
        train[~is_new_user].to_parquet(old_users_path, index=False)
        train[is_new_user].to_parquet(new_users_path, index=False)
        print(f"{test['user'].nunique():,} test users\n")
        print("| algorithm | trained on | folded in | ratio |\n|---|---|---|---|")
        for algorithm in options.algorithm.split(","):
            trained = sparkcf.train(train_path, algorithm).recommend(CUTOFF, users=new_users_path)
            folded = sparkcf.train(old_users_path, algorithm).recommend(
                CUTOFF, users=new_users_path, fresh=new_users_path
            )
            trained_ndcg = compute_mean_ndcg(trained.toArrow().to_pandas(), test)
            folded_ndcg = compute_mean_ndcg(folded.toArrow().to_pandas(), test)
            ratio = folded_ndcg / trained_ndcg
            print(f"| {algorithm} | {trained_ndcg:.4f} | {folded_ndcg:.4f} | {ratio:.1%} |", flush=True)


if __name__ == "__main__":
    main()
