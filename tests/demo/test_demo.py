"""The `demo` job."""

import tempfile

import pyarrow.parquet as pq

import sparkcf


def test_demo_with_output_writes_dataset_model_lists_and_report(cli, tmp_path):
    output_directory = tmp_path / "demo"

    outcome = cli("demo", "--output", output_directory, "--json")

    metrics = outcome.json["metrics"]["auto"]
    assert metrics["rmse_minus_baseline"]["high"] < 0
    assert metrics["ndcg_minus_history"]["low"] > 0
    assert metrics["ndcg_new_minus_popular"]["low"] > 0
    item_names = pq.read_table(output_directory / "items.parquet")["name"].to_pylist()
    assert outcome.err.count("Customer ") == 3
    assert any(f"because of {name}" in outcome.err for name in item_names)
    assert sparkcf.load(output_directory / "model").algorithm == "auto"
    assert pq.read_table(output_directory / "recommendations").num_rows == 10 * outcome.json["data"]["users"]
    assert "Sample lists" in (output_directory / "report.html").read_text("utf-8")


def test_demo_without_output_leaves_no_files(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))

    outcome = cli("demo", "--set", "bayes.sweeps=4", "--set", "ranker.trees=2", "--set", "ranker.sources=popular")

    assert outcome.code == 0
    assert "is recommended" in outcome.out
    assert "Nothing was kept" in outcome.out
    assert not list(tmp_path.iterdir())
