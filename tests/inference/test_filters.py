"""--allow, --block and --for either apply as written or stop the job."""

import uuid

import numpy as np
import pandas as pd
import pytest

import sparkcf
from tests.helpers.logs import generate_planted_ratings, to_item_lists, to_pandas

# The last item has attributes and no events.
ITEMS = pd.DataFrame({"item": [f"sku-{code}" for code in range(81)], "line_id": 7, "country": "FR", "in_stock": True})
UUIDS = [str(uuid.uuid5(uuid.NAMESPACE_OID, str(index))) for index in range(30)]


@pytest.fixture(scope="module")
def model(parquet):
    events = generate_planted_ratings()
    events["user"] = "u" + events["user"].astype(str)
    events["item"] = "sku-" + events["item"].astype(str)
    return sparkcf.train(parquet(events), "itemknn", items=parquet(ITEMS))


@pytest.fixture(scope="module")
def model_directory(model, tmp_path_factory):
    directory = tmp_path_factory.mktemp("filters") / "model"
    model.save(directory)
    return directory


@pytest.fixture
def write_csv(tmp_path):
    def write(text, name="filter.csv"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        return path

    return write


@pytest.fixture
def run_job(cli, model_directory, tmp_path):
    def run(job, *arguments):
        return cli(job, "--model", model_directory, "--output", tmp_path / "out", "--overwrite", *arguments)

    return run


def get_listed_items(model, **filters):
    return set(to_pandas(model.recommend(80, **filters))["item"])


@pytest.mark.parametrize("job", ["recommend", "similar"])
@pytest.mark.parametrize(
    "text",
    [
        "item\nSKU-1\nSKU-2\n",
        "<html>\n<body>Bad gateway</body>\n</html>\n",
        "sku-16,recalled\n",
        "sku-1,sku-2\n",
        "item,similar_item\nsku-1,SKU-2\n",
    ],
)
def test_block_without_match_exits_2(run_job, write_csv, job, text):
    outcome = run_job(job, "--block", write_csv(text))
    assert outcome.code == 2
    assert "--block" in outcome.err


@pytest.mark.parametrize("text", ["", "item\n", "email,item\n", "item\nsku-80\n", "user,item\nu900,sku-1\n"])
def test_block_empty_or_with_new_ids_is_accepted(run_job, write_csv, text):
    assert run_job("recommend", "--block", write_csv(text)).code == 0


@pytest.mark.parametrize("user", ["U1", "u001", "1", "sku-1", "ann@example.com"])
def test_users_of_another_form_are_rejected(model, write_csv, user):
    with pytest.raises(sparkcf.UserError, match=f"--for .*'{user}'"):
        model.recommend(users=write_csv(f"user\n{user}\n"))
    with pytest.raises(sparkcf.UserError, match=f"--block .*'{user}'"):
        model.recommend(block=write_csv(f"user,item\n{user},sku-1\n"))


def test_users_known_only_from_fresh_are_matched(model, write_csv):
    fresh = write_csv("user,item\nguest-a,sku-2\n", "fresh.csv")
    block = write_csv("user,item\nguest-a,sku-1\n")
    lists = to_item_lists(model.recommend(80, users=["guest-a"], fresh=fresh, block=block))
    assert len(lists["guest-a"]) == 78
    assert to_pandas(model.similar(block=block)).equals(to_pandas(model.similar()))


@pytest.mark.parametrize(
    ("known_ids", "new_id", "foreign_id"),
    [
        (UUIDS, str(uuid.UUID(int=7**45)), "12345"),
        (["ann@a.com", "bob@b.org", "carl.x@c.net"], "dorothea2@d.io", "dora"),
        (["ann", "bob", "carl"], "dorothea", "ANN"),
        (["001", "002", "003"], "004", "1"),
        ([1, 2, 3], 900_001, "u1"),
    ],
)
def test_for_with_only_new_users_needs_known_id_form(parquet, known_ids, new_id, foreign_id):
    model = sparkcf.train(parquet({"user": known_ids, "item": range(100, 100 + len(known_ids))}), "popular")
    assert list(to_item_lists(model.recommend(users=parquet({"user": [new_id]})))) == [new_id]
    with pytest.raises(sparkcf.UserError, match="--for"):
        model.recommend(users=parquet({"user": [foreign_id]}))


def test_summary_counts_matches(run_job, write_csv):
    filters = ["--allow", write_csv("sku-1\nsku-2\nsku-2\nsku-999\n", "allow.csv")]
    filters += ["--block", write_csv("user,item\nu1,sku-1\nu900,sku-1\n")]
    users = write_csv("u1\nu2\nu900\n", "for.csv")
    assert run_job("recommend", *filters, "--for", users, "--json").json["filters"] == {
        "allow": {"items": 3, "matched_items": 2},
        "block": {"items": 1, "matched_items": 1, "users": 2, "matched_users": 1},
        "for": {"users": 3, "matched_users": 2},
    }
    summary = run_job("similar", *filters).out
    assert "--allow: 2 of 3 items matched" in summary
    assert "do not apply to similar" in summary


@pytest.mark.parametrize("file_system", ["local", "hadoop"])
@pytest.mark.parametrize("file_format", ["csv", "parquet"])
def test_filter_partitions_are_only_below_its_path(model, remote, file_system, file_format):
    remote_url, remote_directory = remote
    filter_path = f"client=acme/country=DE/{file_system}-{file_format}"
    file = remote_directory / filter_path / f"user=u1/part.{file_format}"
    file.parent.mkdir(parents=True)
    getattr(pd.DataFrame({"item": ["sku-2"]}), f"to_{file_format}")(file, index=False)
    path = f"{remote_directory if file_system == 'local' else remote_url}/{filter_path}"
    for source in (f"{path}/user=u1", f"{path}/user=u1/{file.name}", f"{path}/user=u1/*"):
        assert "sku-2" not in get_listed_items(model, block=source)
        assert get_listed_items(model, allow=source) == {"sku-2"}
    for source in (path, f"{path}/user=*"):
        assert "sku-2" in get_listed_items(model, block=source)
        assert "sku-2" not in get_listed_items(model, block=source, users=["u1"])


def test_for_under_partition_directory_is_read(model, write_csv):
    assert list(to_item_lists(model.recommend(users=write_csv("id\nu1\n", "client=acme/for.csv")))) == ["u1"]


@pytest.mark.parametrize("option", ["allow", "block"])
@pytest.mark.parametrize(
    ("column", "values"),
    [
        ("email", ["a@example.com", "b@example.com"]),
        ("country", ["DE", "DE"]),
        ("Store Name", ["Main Street North", "Old Town Square"]),
        ("in_stock", [True, False]),
        ("is_live", [1, 0]),
        ("buyerId", [7, 8]),
        ("buyer_name", ["Ann Lee", "Bob Ray"]),
        ("kunde", ["k7", "k8"]),
        ("valid_until", ["2026-01-01", "2026-02-01"]),
    ],
)
def test_filter_with_condition_column_is_rejected(model, parquet, write_csv, option, column, values):
    table = pd.DataFrame({column: values, "item": ["sku-1", "sku-2"]})
    for source in (parquet(table), write_csv(table.to_csv(index=False))):
        with pytest.raises(sparkcf.UserError, match=f"--{option} .*'{column}'"):
            model.recommend(**{option: source})


def test_filter_with_user_or_partition_condition_is_rejected(model, write_csv, tmp_path):
    with pytest.raises(sparkcf.UserError, match="'user'"):
        model.recommend(allow=write_csv("user,item\nu1,sku-1\n"))
    with pytest.raises(sparkcf.UserError, match="'active'"):
        model.recommend(block=write_csv("user,item,active\nu1,sku-1,no\nu2,sku-1,yes\n"))
    write_csv("item\nsku-1\n", "block/market=DE/part.csv")
    with pytest.raises(sparkcf.UserError, match="'market'"):
        model.recommend(block=tmp_path / "block")


def test_filter_with_descriptive_columns_is_applied(model, parquet, write_csv):
    table = ITEMS.iloc[1:3].assign(
        title="Pen", productName="Pen", block_reason="recall", price=3, blocked_at="2026-01-01", rank=1, source="model"
    )
    table = table.assign(preis=[1.5, 2.0], stand="2026-01-01", bezeichnung=["Ein roter Stift", "Ein blauer Stift"])
    for source in (parquet(table), write_csv(table.to_csv())):
        assert get_listed_items(model, allow=source) == {"sku-1", "sku-2"}
        assert not get_listed_items(model, block=source) & {"sku-1", "sku-2"}
    orders = write_csv("order_id,user,item,quantity,country\n7,u1,sku-2,1,DE\n")
    assert "sku-2" not in get_listed_items(model, block=orders, users=["u1"])


@pytest.mark.parametrize("engine", ["driver", "spark"])
def test_block_item_pair_removes_only_that_pair(model, parquet, engine):
    unfiltered = to_pandas(model.similar(80))[["item", "similar_item"]]
    block = parquet(to_pandas(model.similar(1)).iloc[[0, 70]])
    actual = to_pandas(model.similar(80, block=block, settings={"engine": engine, "blocks": 3}))
    expected = unfiltered.drop(unfiltered.drop_duplicates("item").index[[0, 70]])
    assert actual[["item", "similar_item"]].values.tolist() == expected.values.tolist()
    assert to_item_lists(model.recommend(block=block)) == to_item_lists(model.recommend())


@pytest.mark.parametrize("collection", [list, tuple, set, np.array, pd.Series])
def test_filter_from_id_collection_is_applied(model, parquet, collection):
    filters = {"allow": collection(["sku-2", "sku-3"]), "block": collection(["sku-3"])}
    assert to_item_lists(model.recommend(users=collection(["u900"]), **filters)) == {"u900": ["sku-2"]}
    assert set(to_pandas(model.similar(**filters))["similar_item"]) == {"sku-2"}
    integer_model = sparkcf.train(parquet(generate_planted_ratings()), "popular")
    assert list(to_item_lists(integer_model.recommend(users=collection([5, 12583])))) == [5, 12583]


def test_filter_from_list_of_paths_reads_files(model, write_csv):
    paths = [write_csv("item\nsku-1\n", "a.csv"), write_csv("item\nsku-2\n", "b")]
    for source in (paths, [str(path) for path in paths]):
        assert get_listed_items(model, allow=source, block=[]) == {"sku-1", "sku-2"}
    with pytest.raises(sparkcf.UserError, match="does not exist"):
        model.recommend(block=["missing.csv"])
    with pytest.raises(sparkcf.UserError, match="list of ids"):
        model.recommend(block=[("u1", "sku-1")])
