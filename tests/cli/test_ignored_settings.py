"""A setting given by `--set` that has no effect on the job is reported in one line."""

import re

import pytest

from tests.helpers.logs import generate_planted_ratings


@pytest.fixture(scope="module")
def events_path(parquet):
    return parquet(generate_planted_ratings())


@pytest.fixture
def find_ignored_keys(cli, tmp_path):
    def run_job(job, *arguments, settings):
        overrides = [word for setting in settings.split() for word in ("--set", setting)]
        outcome = cli(job, "--output", tmp_path / job, *arguments, *overrides, "--json")
        assert "used_algorithms" not in outcome.json
        return re.findall(r"sparkcf: (\S+) has no effect", outcome.err)

    return run_job


def test_train_and_recommend_report_only_ignored_overrides(find_ignored_keys, events_path, tmp_path):
    config = tmp_path / "shared.toml"
    config.write_text("[gates]\nmetric = 'off'\n[bayes]\nrank = 3\n")
    arguments = ("--input", events_path, "--algorithm", "ials", "--config", config)
    settings = "als.rank=3 nightly.keep=2 top=5 ials.rank=3 seed=1 events.liked=4"
    assert find_ignored_keys("train", *arguments, settings=settings) == ["als.rank", "nightly.keep", "top"]
    settings = "ials.rank=3 predict.interval=0.5 events.liked=3 events.seen=[] explain=true output.shape=lists top=5"
    actual = find_ignored_keys("recommend", "--model", tmp_path / "train", settings=settings)
    assert actual == ["ials.rank", "predict.interval", "events.liked"]


@pytest.mark.parametrize("job", ["train", "evaluate", "nightly"])
def test_submodel_counts_as_used(find_ignored_keys, parquet, job):
    # With equal ratings, ials is trained in place of als.
    arguments = ("--input", parquet(generate_planted_ratings().assign(rating=1.0)), "--algorithm", "als")
    assert find_ignored_keys(job, *arguments, settings="ials.rank=3 bayes.rank=3") == ["bayes.rank"]
