"""Labels, ids, times, conditions and size limits of input tables, through the public interface."""

import gzip
import json
from datetime import datetime

import pandas as pd
import pytest

import sparkcf
from sparkcf import UserError
from sparkcf.io.readers import local_files, text
from sparkcf.io.readers.table_reader import collect_table
from sparkcf.io.readers.table_specs import ALLOW_SPEC, EVENTS_SPEC, LISTS_SPEC
from sparkcf.job_context import create_context
from sparkcf.settings.base import SECONDS_PER_DAY

TIMESTAMP = datetime.fromisoformat("2024-01-13T10:11:12Z").timestamp()


@pytest.fixture
def write_file(spark, tmp_path):
    """A function that writes text or bytes to a file, and returns its path."""

    def write_content(content, file_name="events.csv"):
        path = tmp_path / file_name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write_content


@pytest.fixture
def read_column(write_file):
    """A function that returns the parsed values of one role, which no job outputs."""

    def read_role(source, role, settings=None, table_spec=EVENTS_SPEC):
        path = write_file(source) if isinstance(source, str) else source
        return collect_table(path, table_spec, create_context(settings)).table.to_pydict().get(role)

    return read_role


def collect_recommendations(model, **options):
    return model.recommend(**options).toArrow().to_pandas()


@pytest.mark.parametrize(
    ("name", "positive", "negative"),
    [("label", 1, 0), ("clicked", True, False), ("liked", "Yes", "no"), ("label", 1.0, -1.0), ("clicks", 7, 0)],
)
@pytest.mark.parametrize("file_format", ["csv", "parquet"])
def test_label_zeros_are_not_positive(write_file, parquet, name, positive, negative, file_format):
    rows = [(f"u{index}", "ignored", negative) for index in range(9)]
    rows += [(f"u{index}", "chosen", positive) for index in range(3)]
    frame = pd.DataFrame(rows, columns=["user", "item", name])
    path = parquet(frame) if file_format == "parquet" else write_file(frame.to_csv(index=False))
    settings = {"events.target": f"{name}=1", "events.weights": {f"{name}=0": 0}}
    model = sparkcf.train(path, "popular", settings=settings)
    actual = collect_recommendations(model, users=write_file("user\nu99\n", "for.csv"), top=1)
    assert actual["item"].tolist() == ["chosen"]


@pytest.mark.parametrize(
    ("content", "settings", "expected"),
    [
        ("user,item,label\n1,2,Motown\n1,3,1\n", {}, None),
        ("user,item,label\n1,2,0\n1,3,7\n", {}, None),
        ("user,item,rating,label\n1,2,5,0\n", {}, None),
        ("user,item,label\n1,2,0\n", {"columns.label": ""}, None),
        ("user,item,y\n1,2,0\n1,3,2\n", {"columns.label": "y"}, ["y=0", "y=1"]),
        ("user,item,label,is_click,purchased\n1,2,Motown,1,0\n", {}, ["isclick=1"]),
        ("user,item,event,label\n1,2,view,0\n1,3,buy,1\n1,4,buy,\n", {}, ["label=0", "buy", "buy"]),
        ("user,item,event,purchased\n1,2,view,0\n", {}, ["view"]),
    ],
)
def test_label_detection_depends_on_values_and_other_columns(read_column, content, settings, expected):
    assert read_column(content, "behavior", settings) == expected


def test_label_binary_in_only_one_file_raises(write_file, tmp_path):
    write_file("user,item,event,label\n1,2,buy,0\n", "a.csv")
    write_file("user,item,event,label\n1,3,buy,5\n", "b.csv")
    with pytest.raises(UserError, match=r"columns\.label"):
        sparkcf.train(tmp_path, "popular")


def test_float_ids_match_integer_ids_in_other_files(write_file):
    events = write_file("user,item\n12000.0,1.0\n,1.0\n12001.0,2.0\n12001.0,3.0\n")
    items = write_file("item,color\n1,red\n2,red\n3,blue\n", "items.csv")
    model = sparkcf.train(events, "popular", items=items, settings={"input.bad_rows": "skip"})
    actual = collect_recommendations(
        model, users=write_file("12000\n", "for.csv"), block=write_file("2.0\n", "block.csv")
    )
    assert actual[["user", "item"]].to_numpy().tolist() == [["12000", "3"]]


def test_float_ids_match_in_blocked_item_pairs(write_file):
    model = sparkcf.train(write_file("user,item\n1,1\n1,2\n1,3\n2,1\n2,2\n2,3\n3,4\n"), "ease")
    rows = model.similar(block=write_file("item,similar_item\n1.0,2.0\n", "block.csv")).toArrow().to_pylist()
    pairs = {(row["item"], row["similar_item"]) for row in rows}
    assert ("1", "2") not in pairs
    assert ("1", "3") in pairs


@pytest.mark.parametrize("other_item", ["3.0", "1.10"])
def test_model_with_float_text_ids_matches_float_id_files(write_file, parquet, other_item):
    events = parquet({"user": ["7.0", "8.0", "8.0"], "item": ["1.0", "2.0", other_item]})
    model = sparkcf.train(events, "popular")
    actual = collect_recommendations(
        model, users=write_file("7.0\n", "for.csv"), block=write_file("2.0\n", "block.csv")
    )
    assert actual[["user", "item"]].to_numpy().tolist() == [["7.0", other_item]]


@pytest.mark.parametrize("index", [None, 0, 1500, 2999])
def test_float_id_detection_is_independent_of_shards(read_column, monkeypatch, index):
    split_size = 500
    monkeypatch.setattr(local_files, "MIN_SHARD_BYTES", split_size)
    monkeypatch.setattr(local_files, "MAX_SHARD_BYTES", split_size)
    monkeypatch.setattr(local_files, "SPLIT_HEAD_BYTES", 4 * split_size)
    monkeypatch.setattr(text, "TEXT_BATCH_SIZE", split_size)
    monkeypatch.setattr(text, "HEAD_LENGTH", split_size)
    users = [f"{number}.0" for number in range(3000)]
    expected = [str(number) for number in range(3000)]
    if index is not None:
        users[index] = "1.10"
        expected = users
    assert read_column("user,item\n" + "".join(f"{user},a\n" for user in users), "user") == expected


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("2024011310", TIMESTAMP - 672),
        ("20240113101112123", TIMESTAMP + 0.123),
        ("20240113101159999", TIMESTAMP + 47.999),
        ("20240113101112123456", TIMESTAMP + 0.123456),
        ("2024991399", 2024991399),
        ("1705140672123456", TIMESTAMP + 0.123456),
        ("2024-01-13 10:11:12 +0000 UTC", TIMESTAMP),
        ("2024-01-13 03:11:12.5 -0700 MST m=+0.01", TIMESTAMP + 0.5),
        ("Sat Jan 13 03:11:12 -0700 2024", TIMESTAMP),
        ("Sat Jan 13 02:11:12 PST 2024", TIMESTAMP),
        ("Sat Jan  6 10:11:12 2024", TIMESTAMP - 7 * SECONDS_PER_DAY),
        ("Sat Jan 13 2024 11:11:12 GMT+0100 (Central European Time)", TIMESTAMP),
        ("[13/Jan/2024:03:11:12 -0700]", TIMESTAMP),
        ("2024-01-13T11:11:12+01:00[Europe/Paris]", TIMESTAMP),
    ],
)
def test_time_notation_gives_epoch_seconds(read_column, parquet, value, expected):
    assert read_column(f"user,item,time\nu,i,{value}\n", "timestamp") == pytest.approx([expected], abs=1e-6, rel=0)
    fits_in_int64 = value.isdigit() and int(value) < 2**63
    if fits_in_int64:
        actual = read_column([parquet({"user": [1], "item": [1], "time": [int(value)]})], "timestamp")
        assert actual == pytest.approx([expected], abs=1e-6, rel=0)


@pytest.mark.parametrize(
    ("date", "time"),
    [("20240113", 101112), ("2024-01-13", "10:11:12"), ("13/01/2024", "10:11:12 AM"), ("2020-01-01", 1705140672)],
)
def test_date_beside_time_gives_epoch_seconds(read_column, parquet, date, time):
    assert read_column(f"user,item,date,time\nu,i,{date},{time}\n", "timestamp") == [TIMESTAMP]
    assert read_column([parquet({"user": [1], "item": [1], "date": [date], "time": [time]})], "timestamp") == [
        TIMESTAMP
    ]


@pytest.mark.parametrize(
    ("content", "settings", "message"),
    [
        ("user,item,date,time\nu,i,2024-01-13,1011\n", {}, r"columns\.timestamp"),
        ("user,item,date,time\nu,i,2024-01-13,36672\n", {}, r"columns\.timestamp"),
        ("user,item,time\nu,i,240113\nu,j,240214\nu,k,240315\n", {}, r"input\.time_format"),
        ("user,item,time\nu,i,13012024\nu,j,14022024\nu,k,01032024\n", {}, r"input\.time_format"),
        ("user,item,time\nu,i,30022024\n", {"input.time_format": "%d%m%Y"}, "is not a time"),
        ("user,item,time\nu,i,2024-01-13 24:59\n", {}, "is not a time"),
        ("user,item,time\nu,i,2024-01-13 10:00+99:99\n", {}, "is not a time"),
        ("user,item,time\nu,i,1\n", {"input.time_format": "%Q"}, "not a valid strptime pattern"),
    ],
)
def test_ambiguous_or_invalid_time_raises(write_file, content, settings, message):
    with pytest.raises(UserError, match=message):
        sparkcf.train(write_file(content), "popular", settings=settings)


def test_time_format_restores_leading_zeros_of_numeric_time_column(read_column):
    settings = {"input.time_format": "%Y-%m-%d %H%M%S"}
    actual = read_column("user,item,date,time\nu,i,2024-01-13,11011\n", "timestamp", settings)
    assert actual == [datetime.fromisoformat("2024-01-13T01:10:11Z").timestamp()]


def test_time_format_parses_other_notations(read_column):
    settings = {"input.time_format": "%d%m%Y %Hh%M:%S.%f%z"}
    assert read_column("user,item,time\nu,i,13012024 11h11:12.5+0100\n", "timestamp", settings) == [TIMESTAMP + 0.5]
    settings = {"input.time_format": "%y%m%d %H%M"}
    assert read_column("user,item,date,time\nu,i,240113,1011\n", "timestamp", settings) == [TIMESTAMP - 12]


def test_annotated_and_qualified_headers_are_detected(read_column):
    assert read_column("user_id:token\titem_id:token\trating:float\n1\t2\t3\n", "rating") == [3]
    assert read_column('"User-ID";"ISBN";"Book-Rating"\n"1";"2";"3"\n', "rating") == [3]
    assert read_column("feedback_type,user_id,item_id\nstar,1,2\n", "behavior") == ["star"]
    assert read_column("user,item,avg_rating\n1,2,3\n", "rating") is None


VERSIONS_CSV = "user,item,version,price,cost\nu,a,1.1,4.5,5\nu,b,1.10,10,9\nu,c,2,3,1\n"


@pytest.mark.parametrize(
    ("condition", "expected"),
    [
        ("version <> '1.10'", "ac"),
        ("'1.10' = `Version` or version in ('2.0')", "b"),
        ("version like '%0' and length(version) = 4", "b"),
        ("coalesce(version, '') = '1.1' or cast(version as string) = '2'", "ac"),
        ("price > 4", "ab"),
        ("price > cost and item <> 'price'", "bc"),
        ("price <> 'NA' and price * 2 > 8 and (version) != '1.1'", "b"),
    ],
)
def test_where_compares_text_as_text_and_numbers_as_numbers(read_column, condition, expected):
    assert read_column(VERSIONS_CSV, "item", {"input.where": condition}) == list(expected)


def test_where_with_different_types_per_file_promotes_column(write_file, read_column, tmp_path):
    write_file("user,item,price\nu,a,4\nu,b,5\n", "a.csv")
    write_file("user,item,price\nu,c,4.5\n", "b.csv")
    write_file("user,item,price\nu,d,\n", "c.csv")
    assert read_column(tmp_path, "item", {"input.where": "price > 4"}) == ["b", "c"]


@pytest.mark.parametrize(
    "condition",
    ["count(*) > 1", "row_number() over (order by price) = 1", "explode(array(true, false))", "*", "price / 0 > 1"],
)
def test_where_rejected_by_spark_names_setting(cli, write_file, tmp_path, condition):
    arguments = ("--input", write_file(VERSIONS_CSV), "--algorithm", "popular", "--output", tmp_path / "model")
    outcome = cli("train", *arguments, "--set", f"input.where={condition}")
    assert outcome.code == 2
    assert "input.where does not work" in outcome.err


@pytest.mark.parametrize("file_format", ["csv", "json", "parquet"])
def test_attribute_table_over_column_limit_raises(write_file, parquet, file_format):
    frame = pd.DataFrame({"item": ["a", "b"]} | {f"feature{index}": [1, 2] for index in range(1025)})
    if file_format == "parquet":
        items = parquet(frame)
    elif file_format == "csv":
        items = write_file(frame.to_csv(index=False), "items.csv")
    else:
        items = write_file(frame.to_json(orient="records", lines=True), "items.json")
    with pytest.raises(UserError, match="1,025 attribute columns, and the limit is 1,024"):
        sparkcf.train(write_file(VERSIONS_CSV), "popular", items=items)


def test_json_array_over_size_limit_raises_before_end_of_file(write_file):
    gzip_members = gzip.compress(b'[{"user":1,"item":2}') + gzip.compress(b" " * (1 << 20)) * 140
    with pytest.raises(UserError, match="limit of 134,217,728 characters"):
        sparkcf.train(write_file(gzip_members + b"not gzip", "events.json.gz"), "popular")


@pytest.mark.parametrize("is_nested", [False, True])
def test_json_with_new_key_per_row_raises(write_file, is_nested):
    extras = [{f"key{index}": 1} for index in range(3000)]
    records = [{"user": 1, "item": 2} | ({"extra": extra} if is_nested else extra) for extra in extras]
    with pytest.raises(UserError, match="2,048 distinct JSON keys"):
        sparkcf.train(write_file("\n".join(map(json.dumps, records)), "events.json"), "popular")


def test_default_pandas_header_and_row_count_footer_are_not_data(read_column):
    assert read_column("0,1,2\nann,pen,4\nbob,cup,5\n", "user") == ["ann", "bob"]
    assert read_column("0,1,2\n1,2,4\n2,1,5\n", "user") == ["0", "1", "2"]
    assert read_column(" user | item\n------+-----\n a | 1\n b | 2\n(2 rows)\n\n", "user") == ["a", "b"]
    assert read_column("item\n7\n8\n(2 rows)\n", "item", table_spec=ALLOW_SPEC) == ["7", "8"]


def test_several_user_columns_with_no_rows_are_read_as_empty(read_column):
    assert read_column("customer,cookie,item\n", "user", {"columns.user": ["customer", "cookie"]}) == []


def test_bad_row_of_scored_lists_is_quoted_as_written(read_column):
    with pytest.raises(UserError, match=r"its item is empty: u2,,0\.5 --"):
        read_column("user,item,score\nu1,a,0.9\nu2,,0.5\n", "rank", table_spec=LISTS_SPEC)


def test_partial_label_after_many_unused_columns_is_refused(write_file, read_column, tmp_path):
    header = ",".join(["user", "item", "event", *(f"extra{index}" for index in range(25)), "label"])
    write_file(f"{header}\n1,2,view,{'x,' * 25}0\n1,3,buy,{'x,' * 25}1\n", "first.csv")
    write_file(f"{header}\n2,2,buy,{'x,' * 25}Motown\n", "second.csv")
    with pytest.raises(UserError, match="is the label in only part"):
        read_column(tmp_path, "behavior")
