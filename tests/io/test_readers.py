"""Every supported format and notation of a table gives the same rows, and invalid input raises UserError."""

import csv
import gzip
import io
import json
from datetime import datetime
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.orc
import pyarrow.parquet as pq
import pytest

from sparkcf import UserError, api
from sparkcf.data.ingest import ingest
from sparkcf.io.readers import local_files, spark_sources, text
from sparkcf.io.readers.table_reader import collect_table, read_attributes
from sparkcf.io.readers.table_specs import ALLOW_SPEC, BLOCK_SPEC, EVENTS_SPEC, LISTS_SPEC, TARGET_USERS_SPEC
from sparkcf.job_context import create_context
from sparkcf.settings.base import SECONDS_PER_DAY
from sparkcf.settings.tables import MAX_ID_LENGTH, MAX_LINE_LENGTH

TIMESTAMP = 1_700_000_000  # 2023-11-14 22:13:20 UTC
MIDNIGHT = TIMESTAMP - 80_000
HEADER = "user,item,rating,timestamp"
BODY = "u1,007,4.5,1700000000\nu2,b c,2,1700000060\n"
CSV = f"{HEADER}\n{BODY}"
EXPECTED_ROWS = [("u1", "007", 4.5, TIMESTAMP), ("u2", "b c", 2.0, TIMESTAMP + 60)]


def to_tuples(table):
    return [tuple(row.values()) for row in table.to_pylist()]


def read_source(source, settings=None, table_spec=EVENTS_SPEC):
    """Return the validated rows of `source` as tuples."""
    return to_tuples(collect_table(source, table_spec, create_context(settings)).table)


@pytest.fixture
def read_content(spark, tmp_path):
    """A function that writes text or bytes to a file, and returns the file's validated rows."""

    def write_and_read(content, settings=None, table_spec=EVENTS_SPEC, file_name="events.csv"):
        path = tmp_path / file_name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_source(path, settings, table_spec)

    return write_and_read


@pytest.fixture
def read_item_attributes(spark, tmp_path):
    """A function that returns the ids and the attribute columns of an items file with the given text."""

    def write_and_read(content):
        path = tmp_path / "items.csv"
        path.write_text(content)
        ids, table = read_attributes(path, "item", create_context(None))
        return ids.to_pylist(), table.to_pydict()

    return write_and_read


TEXT_VARIANTS = {
    "plain": CSV,
    "BOM and CRLF": "\ufeff" + CSV.replace("\n", "\r\n"),
    "CR": CSV.replace("\n", "\r"),
    "no final newline": CSV.rstrip(),
    "tabs": CSV.replace(",", "\t"),
    "vertical bars": CSV.replace(",", "|"),
    "Hive delimiter": CSV.replace(",", "\x01"),
    "comment line": "#" * 80 + "\n" + CSV,
    "underlined header": CSV.replace("\nu1", "\n----,----,------,--\nu1"),
    "repeated header with BOM": CSV.replace("u2", f"\ufeff{HEADER}\nu2"),
    "Amazon names": CSV.replace(HEADER, "reviewerID,asin,overall,unixReviewTime"),
    "index column and role names as values": (
        ",user,item,rating,ts,kind,by\n0,u1,007,4.5,1700000000,product,customer\n1,u2,b c,2,1700000060,a,b\n"
    ),
    "semicolons and decimal comma": CSV.replace(",", ";").replace("4.5", "4,5"),
    "quoted decimal comma": CSV.replace("4.5", '"4,5"'),
    "full-width digits": CSV.replace("4.5", "４．５"),
    "declared delimiter": "sep=;\n" + CSV.replace(",", ";"),
    "title lines": "Ratings, March\n\nExported by,Sales\n" + CSV,
    "padded title": "Ratings,,,\n,,,\n" + CSV,
    "blank rows": CSV.replace("\nu2", "\n\n   \n,,,\nu2") + "\n\n",
    "padded fields": CSV.replace(",", " , ").replace("\n", "\xa0\n ").replace("b c", '"b c"'),
    "space after delimiter": CSV.replace(",", ", "),
    "padded header": CSV.replace(",", " ,", 3),
    "trailing delimiter": CSV.replace("\n", ",\n"),
    "trailing delimiter in rows": CSV.replace("0\n", "0,\n"),
    "trailing delimiter in header": CSV.replace("timestamp", "timestamp,"),
    "punctuated names": CSV.replace(HEADER, " User ID,MovieId,RATING (1-5),Time_Stamp"),
    "repeated header": CSV.replace("u2", f"{HEADER}\nu2"),
    "reordered with quotes": (
        'date,rating,note,product_id,customer,ts\n1,4.5,"a, ""b""\nc",007,u1,1700000000\n1,2,5" x,b c,u2,1700000060\n'
    ),
    "no header": BODY,
    "MovieLens delimiter": BODY.replace(",", "::"),
    "spaces": BODY.replace("b c", '"b c"').replace(",", "  "),
    "JSON Lines": (
        '{"user":"u1","item":"007","rating":4.5,"ts":1700000000}\n\n'
        '{"ts":"1700000060","user":"u2","item":"b c","rating":2}'
    ),
    "JSON array": json.dumps(
        [dict(zip(("user", "item", "rating", "time"), row, strict=True)) for row in EXPECTED_ROWS], indent=2
    ),
}


@pytest.mark.parametrize("content", TEXT_VARIANTS.values(), ids=TEXT_VARIANTS)
def test_read_text_variant_gives_same_rows(read_content, content):
    assert read_content(content) == EXPECTED_ROWS


def test_read_gzip_with_upper_case_suffix_gives_same_rows(read_content):
    assert read_content(gzip.compress(CSV.encode()), file_name="EVENTS.CSV.GZ") == EXPECTED_ROWS


@pytest.mark.parametrize(("encoding", "user"), [("cp1252", "Zoë"), ("gbk", "张三"), ("utf-16", "Zoë")])
def test_read_other_encoding_requires_setting(read_content, encoding, user):
    content = CSV.replace("u1", user).encode(encoding)
    assert read_content(content, {"input.encoding": encoding})[0][0] == user
    with pytest.raises(UserError, match=r"input\.encoding"):
        read_content(content)


@pytest.mark.parametrize(
    ("notation", "expected"),
    [
        ("1700000000000", TIMESTAMP),
        ("1700000000000000", TIMESTAMP),
        ("1700000000000000000", TIMESTAMP),
        ("1.7e9", TIMESTAMP),
        ("20231114221320", TIMESTAMP),
        ("2023-11-14T22:13:20Z", TIMESTAMP),
        ("2023-11-14 22:13:20", TIMESTAMP),
        ("2023-11-15T03:43:20+05:30", TIMESTAMP),
        ("2023-11-14 17:13:20 -0500", TIMESTAMP),
        ("2023-11-14 22:13:20 UTC", TIMESTAMP),
        ("2023/11/14 22:13:20", TIMESTAMP),
        ("14/11/2023 22:13:20", TIMESTAMP),
        ("11/14/23 10:13:20 PM", TIMESTAMP),
        ("14.11.2023 22:13:20", TIMESTAMP),
        ("Tue, 14 Nov 2023 22:13:20 GMT", TIMESTAMP),
        ("November 14th, 2023 10:13:20 pm", TIMESTAMP),
        ("2023-11-14", MIDNIGHT),
        ("20231114", MIDNIGHT),
        ("14-Nov-23", MIDNIGHT),
        ("2023年11月14日", MIDNIGHT),
        ("11/14/2023 12:00 AM", MIDNIGHT),
        ("2023-11-14 22:13:20,25", TIMESTAMP + 0.25),
        ("202311142213", TIMESTAMP - 20),
    ],
)
def test_read_time_notation_gives_epoch_seconds(read_content, notation, expected):
    assert read_content(f'user,item,time\nu,i,"{notation}"\n') == [("u", "i", expected)]


@pytest.mark.parametrize(
    ("content", "settings", "expected"),
    [
        ("user,item,time\nu,i,01/02/1970\n", {"input.date_order": "day-first"}, [31 * SECONDS_PER_DAY]),
        ("user,item,time\nu,i,01/02/1970\n", {"input.date_order": "month-first"}, [SECONDS_PER_DAY]),
        ("user,item,time\nu,i,01/02/1970\nu,i,13/02/1970\n", {}, [31 * SECONDS_PER_DAY, 43 * SECONDS_PER_DAY]),
        ("user,item,time\nu,i,45244\n", {"input.time_unit": "days"}, [MIDNIGHT]),
        ("user;item;rating\nu;i;1,250\n", {"input.decimal": ","}, [1.25]),
        ("user;item;rating\nu;i;1,250\n", {"input.decimal": "."}, [1250]),
        ("user;item;rating\nu;i;1,250\nu;i;1.000,5\n", {}, [1.25, 1000.5]),
    ],
)
def test_read_ambiguous_value_follows_setting_or_other_rows(read_content, content, settings, expected):
    assert [value for _user, _item, value in read_content(content, settings)] == expected


@pytest.mark.parametrize(
    ("content", "settings", "expected"),
    [
        ("i,Buy,u\n", {"columns.order": "item,behavior,user"}, [("u", "i", "buy")]),
        ('user\titem\nu\t"Al" live\n', {"input.quotes": False}, [("u", '"Al" live')]),
        (
            "uid,customer,sku,score\n,c,i,1\nu,c,i,x\n",
            {"columns.user": "uid,customer", "columns.rating": ""},
            [("c", "i"), ("u", "i")],
        ),
        ("c1,c2\nu1,i1\n", {"columns.user": "c1", "columns.item": "c2"}, [("u1", "i1")]),
    ],
)
def test_read_with_settings_overrides_detection(read_content, content, settings, expected):
    assert read_content(content, settings) == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("userId,customer_id,item\n1,2,3\n", "both 'userId' and 'customer_id'"),
        ("user,user,item\n1,2,3\n", "both 'user' and"),
        ("who,what,how\n1,2,3\n", "no user column.*columns.user"),
        ("user,thing\nann,pear\n", "no item column"),
        ("1,2,3,4,5\n", "columns.order"),
        ("1,2,1700000000\n", "looks like a time"),
        ("1,2,20240101\n", "looks like a time"),
        ("_c0,_c1\n1,2\n", "no user column"),
        ("1,,\n2,3,4\n", "item is empty.*The file has no header"),
        ("user,item,date\n1,2,20240101\n1,3,20240102\n1,4,0\n", "timestamp is not a time: 1,4,0"),
        ("{'user': 'a', 'item': 'b'}\n", "not one whole JSON object"),
        ("[[1,2],[3,4]]", "must hold objects"),
        pytest.param("user,item\n" + "(" * 200_000 + ",1\n", "longer than 4,096", id="brackets"),
        ("1,2,3\nuser,item,rating\n4,5,6\n", "above its header"),
        (CSV + "u3,x,good,5\n", "events.csv.*rating is not a number: u3,x,good,5"),
        (CSV + "u3,x,,5\n", "rating is empty"),
        (CSV + "u3,x,inf,5\n", "rating is not a number"),
        (CSV + "u3,x,1e30,5\n", "rating is beyond"),
        (CSV + "Total,,6.5,5\n", "item is empty: Total,,6.5"),
        (CSV + "u3,x,4,5,6\n", "5 fields where the table has 4: u3,x,4,5,6"),
        (CSV + "u3,x,4,2023-02-30\n", "timestamp is not a time"),
        (CSV + "u3,1.23457E+12,4,5\n", "rounded by a spreadsheet"),
        (CSV + 'u3,"x,4,5\nu4,"y,4,5\n', 'opens with a quote.*u3,"x'),
        (CSV + 'u3,x,"3,5",5\n', "one decimal mark"),
        ("user;item;rating\nu;i;1,250\n", "input.decimal"),
        ("user,item,time\nu,i,01/02/2024\n", "input.date_order"),
        ("user,item,time\nu,i,45244\n", "input.time_unit"),
        ('{"user":1,"item":2}\n{"user":1,\n', 'not one whole JSON object: {"user":1,'),
        ('{"user":1.5,"item":2}\n', "user is a fraction"),
        pytest.param(CSV + f"u3,{'x' * (MAX_ID_LENGTH + 1)},4,5\n", "longer than 4,096", id="long id"),
        pytest.param(CSV + f"u3,{'x' * MAX_LINE_LENGTH},4,5\n", "line of more than", id="long line"),
        pytest.param("x" * 3 * MAX_LINE_LENGTH, "line of more than", id="one long line"),
    ],
)
def test_read_invalid_or_ambiguous_text_raises_with_cause(read_content, content, message):
    with pytest.raises(UserError, match=message):
        read_content(content)


@pytest.mark.parametrize(
    ("file_name", "content", "message"),
    [
        ("events.xlsx", b"PK\x03\x04", "workbook"),
        ("events.parquet", b"PAR1 truncated", "cannot read.*events.parquet"),
        ("events.csv.gz", gzip.compress(CSV.encode())[:-9], "cannot read.*events.csv.gz"),
        ("events.csv.xz", b"\xfd7zXZ", "unpack it"),
        ("events", gzip.compress(CSV.encode()), "must end in .gz"),
    ],
    ids=["workbook", "truncated Parquet", "truncated gzip", "xz", "gzip without suffix"],
)
def test_read_unsupported_or_corrupt_file_raises_with_cause(read_content, file_name, content, message):
    with pytest.raises(UserError, match=message):
        read_content(content, file_name=file_name)


def test_read_invalid_source_raises_with_cause(spark, tmp_path):
    (tmp_path / "delta" / "_delta_log").mkdir(parents=True)
    for source, message in (
        (tmp_path / "absent", "does not exist"),
        (tmp_path / "delta", "Delta"),
        ("table:absent", "cannot read table:absent"),
        ({"user": [1]}, "a path or a Spark DataFrame"),
    ):
        with pytest.raises(UserError, match=message):
            read_source(source)


@pytest.mark.parametrize(
    ("content", "table_spec", "expected"),
    [
        ("7\n08\n", TARGET_USERS_SPEC, [("7",), ("08",)]),
        ("ID\n7\n08\n", TARGET_USERS_SPEC, [("7",), ("08",)]),
        ("auth0|1\nauth0|2\n", TARGET_USERS_SPEC, [("auth0|1",), ("auth0|2",)]),
        ("Report 2024\nuser\nu1\n", TARGET_USERS_SPEC, [("u1",)]),
        ("red hat\nblue hat\n", ALLOW_SPEC, [("red hat",), ("blue hat",)]),
        ("In stock\nProduct ID;Name\n7;a, b\n", ALLOW_SPEC, [("7",)]),
        ("item\npen\nbook\n", ALLOW_SPEC, [("pen",), ("book",)]),
        ("7\n", BLOCK_SPEC, [("7",)]),
        ("1 7\n", BLOCK_SPEC, [("7", "1")]),
        ("user item\n1 7\n1 7\n", BLOCK_SPEC, [("7", "1"), ("7", "1")]),
        ("u1,7\n", BLOCK_SPEC, [("7", "u1")]),
        ("", BLOCK_SPEC, []),
        ("item\n", BLOCK_SPEC, []),
    ],
)
def test_read_id_list_with_or_without_header_gives_ids(read_content, content, table_spec, expected):
    assert read_content(content, table_spec=table_spec) == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("user\n7\n", "no item column"),
        ("pen\nbook\ncup\n", "'book', which may be a header"),
        (",x\n0,11\n1,12\n", "no item column"),
    ],
)
def test_read_id_list_with_wrong_or_ambiguous_header_raises(read_content, content, message):
    with pytest.raises(UserError, match=message):
        read_content(content, table_spec=ALLOW_SPEC)


def test_read_id_list_with_configured_numeric_name_skips_header(read_content):
    assert read_content(",0\n0,11\n1,12\n", {"columns.user": "0"}, TARGET_USERS_SPEC) == [("11",), ("12",)]


@pytest.mark.parametrize(
    ("content", "table_spec", "expected"),
    [("i,u\n", BLOCK_SPEC, [("i", "u")]), ("i\n", BLOCK_SPEC, [("i",)]), ("u,i,2\n", LISTS_SPEC, [("u", "i", 2)])],
)
def test_column_order_applies_only_to_user_item_tables(read_content, content, table_spec, expected):
    assert read_content(content, {"columns.order": "item,user,rating"}, table_spec) == expected


def test_read_spaces_with_decimal_commas_splits_at_spaces(read_content):
    assert read_content("1 2 3,5\n1 3 4,0\n") == [("1", "2", 3.5), ("1", "3", 4)]


def test_read_spark_csv_unescapes_quotes(spark, tmp_path):
    expected = [("u", '12" vinyl'), ("u", 'a "b", c'), ("u", '"x"')]
    spark.createDataFrame(expected, "user string, item string").write.csv(str(tmp_path / "events"), header=True)
    assert sorted(read_source(tmp_path / "events")) == sorted(expected)


@pytest.mark.parametrize("shard_bytes", [1, 1 << 16])
def test_read_files_with_different_schemas_is_independent_of_shards(spark, tmp_path, monkeypatch, shard_bytes):
    monkeypatch.setattr(local_files, "MIN_SHARD_BYTES", shard_bytes)
    monkeypatch.setattr(local_files, "MAX_SHARD_BYTES", shard_bytes)
    (tmp_path / "xaa").write_text("item,user\n7,1\n")
    (tmp_path / "xab").write_text("8,2\n")
    with pytest.raises(UserError, match="have a header, and others have none"):
        api.train(tmp_path / "xa*", "popular")
    model = api.train(tmp_path / "xa*", "popular", settings={"columns.order": "item,user"})

    (tmp_path / "a.json").write_text('{"user":1,"item":8,"style":{"size":"L"},"tags":[]}\n')
    (tmp_path / "b.json").write_text('{"user":"2","item":7.0,"style":"","tags":["x"]}\n')
    actual = model.predict(tmp_path / "*.json").toArrow().select(["user", "item", "style", "tags", "source"])
    assert to_tuples(actual) == [("1", 8, '{"size":"L"}', [], "model"), ("2", 7, "", ["x"], "model")]


def test_ingest_empty_file_with_decimal_ids_adds_no_rows(parquet):
    table = pa.table({"user": [Decimal(7)], "item": [Decimal(8)]})
    empty_path = parquet(table.slice(0, 0))
    assert ingest([empty_path, parquet(table)], create_context(None)).rows_read == 1
    with pytest.raises(UserError, match="has no rows"):
        ingest(empty_path, create_context(None))


def test_read_blank_row_in_partition_is_skipped(read_content, tmp_path):
    (tmp_path / "day=1").mkdir()
    assert read_content(CSV + ",,,\n", file_name="day=1/events.csv") == EXPECTED_ROWS


def test_read_row_with_only_unread_values_raises(parquet):
    with pytest.raises(UserError, match="user is empty"):
        read_source(parquet({"user": [1, None], "item": [1, None], "page": ["a", "b"]}))


def test_read_parquet_int96_after_2262_keeps_instant(spark, tmp_path):
    last_day = 253_402_214_400  # 9999-12-31
    table = pa.table({"user": [1], "item": [2], "ts": pa.array([last_day], pa.timestamp("s"))})
    pq.write_table(table, tmp_path / "df.parquet.gzip", use_deprecated_int96_timestamps=True)
    assert read_source(tmp_path / "df.parquet.gzip") == [(1, 2, last_day)]


def test_read_parquet_string_views_skips_bad_rows(parquet):
    path = parquet({"user": pa.array(["a", None], pa.string_view()), "item": [1, 2]})
    assert read_source(path, {"input.bad_rows": "skip"}) == [("a", 1)]


def test_read_parquet_timestamp_after_9999_raises(parquet):
    with pytest.raises(UserError, match="timestamp is not a time"):
        read_source(parquet({"user": [1], "item": [2], "ts": pa.array([TIMESTAMP * 1000], pa.timestamp("s"))}))


def test_read_lists_of_structs_gives_ranks(spark):
    schema = "user int, recommendations array<struct<item: int, rating: float>>"
    frame = spark.createDataFrame([(1, [(9, 0.5), (8, 0.1)])], schema)
    assert read_source(frame, table_spec=LISTS_SPEC) == [(1, 9, 1), (1, 8, 2)]


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ('{"user":1,"items":[9,8]}\n{"user":2,"items":[7]}', [(1, 9, 1), (1, 8, 2), (2, 7, 1)]),
        ("user,item,score\n1,9,3\n1,8,5\n", [("1", "9", -3), ("1", "8", -5)]),
    ],
)
def test_read_lists_with_arrays_or_scores_gives_ranks(read_content, content, expected):
    assert read_content(content, table_spec=LISTS_SPEC) == expected


def test_read_json_keeps_date_like_and_uint64_ids(read_content):
    expected = [(2**64 - 1 - index % 2, "2024-01-01") for index in range(2000)]
    content = "\n".join(json.dumps({"user": user, "item": item}) for user, item in expected)
    assert read_content(content) == expected


def test_read_json_with_type_change_after_sample_keeps_ids(read_content):
    content = '{"user":1,"item":1}\n' * 2000 + '{"user":18446744073709551615,"item":"x"}'
    assert read_content(content)[-2:] == [(1, "1"), (2**64 - 1, "x")]


def test_read_typed_columns_converts_values(parquet):
    columns = {
        "user": pa.array(["u1", "u2"], pa.large_string()).dictionary_encode(),
        "item": pa.array([Decimal(7), Decimal(8)]),
        "rating": pa.array([Decimal("4.5"), Decimal(2)]),
        "timestamp": pa.array([TIMESTAMP * 10**9] * 2, pa.timestamp("ns", "Asia/Tokyo")),
    }
    assert read_source(parquet(columns)) == [("u1", 7, 4.5, TIMESTAMP), ("u2", 8, 2, TIMESTAMP)]


@pytest.mark.parametrize(
    ("item", "message"), [(2.0**60, "too large"), (None, "item is empty"), (True, "integers or text")]
)
def test_read_invalid_typed_id_raises_with_cause(parquet, item, message):
    with pytest.raises(UserError, match=message):
        read_source(parquet({"user": [1], "item": [item]}))


@pytest.mark.parametrize("location", ["local", "remote"])
@pytest.mark.parametrize("suffix", ["parquet", "orc", "csv", "csv.gz"])
def test_read_partitioned_directory_adds_decoded_column(remote, suffix, location):
    remote_uri, remote_directory = remote
    directory = remote_directory / f"{location} [{suffix}]"
    for behavior, user in (("a+b%2Fc", "1"), ("buy", "2")):
        path = directory / f"event={behavior}" / f"part.{suffix}"
        path.parent.mkdir(parents=True)
        if suffix.startswith("csv"):
            with pa.output_stream(path) as file:
                file.write(f"user,item\n{user},07\n".encode())
        else:
            write_table = pq.write_table if suffix == "parquet" else pyarrow.orc.write_table
            write_table(pa.table({"user": [user], "item": ["07"]}), path)
    (directory / "_SUCCESS").write_text("done")
    actual = read_source(directory if location == "local" else f"{remote_uri}/{directory.name}")
    assert sorted(actual) == [("1", "07", "a+b/c"), ("2", "07", "buy")]


def test_read_catalog_table_with_dotted_name_gives_rows(spark):
    spark.createDataFrame([(1, 2, "x")], "userId int, movieId int, `a.b` string").createOrReplaceTempView("events")
    assert read_source("table:events") == [(1, 2)]


def test_read_several_files_requires_same_roles_unless_empty(spark, tmp_path):
    for name, content in (("a.csv", CSV), ("b.csv", ""), ("c.csv", "user,item\n"), ("d.txt", "user,item\n1,2\n")):
        (tmp_path / name).write_text(content)
    assert read_source(tmp_path / "*.csv") == EXPECTED_ROWS
    with pytest.raises(UserError, match="some of the input's files have a rating column"):
        read_source(tmp_path)


@pytest.mark.parametrize("seed", range(3))
def test_read_split_file_with_quoted_newlines_keeps_rows(read_content, monkeypatch, seed):
    split_size = 97
    monkeypatch.setattr(local_files, "MIN_SHARD_BYTES", split_size)
    monkeypatch.setattr(local_files, "MAX_SHARD_BYTES", split_size)
    monkeypatch.setattr(local_files, "SPLIT_HEAD_BYTES", 4 * split_size)
    monkeypatch.setattr(text, "TEXT_BATCH_SIZE", split_size)
    monkeypatch.setattr(text, "HEAD_LENGTH", split_size)
    rng = np.random.default_rng(seed)

    def generate_id():
        return "".join(rng.choice(list('ab"\n, ;é'), 5)) + "."

    expected = [(generate_id(), generate_id()) for _ in range(400)]
    buffer = io.StringIO()
    csv.writer(buffer, quoting=csv.QUOTE_ALL).writerows([("user", "item"), *expected])
    assert read_content(buffer.getvalue()) == expected


def test_read_split_remote_file_keeps_rows_and_rejects_invalid_bytes(remote, spark, monkeypatch):
    remote_uri, remote_directory = remote
    monkeypatch.setattr(spark_sources, "MAX_SHARD_BYTES", 100)
    monkeypatch.setattr(spark_sources, "SPLIT_HEAD_BYTES", 80)
    expected = [(f"u{index}", f"é{index}") for index in range(500)]
    content = "Title\r\nuser;item\r\n" + "".join(f"{user};{item}\r\n" for user, item in expected)
    (remote_directory / "large.data").write_bytes(content.encode())
    (remote_directory / "invalid.csv").write_bytes(content.encode() + b"u;\xe9\n")
    original_partition_bytes = spark.conf.get("spark.sql.files.maxPartitionBytes")
    spark.conf.set("spark.sql.files.maxPartitionBytes", "2000")
    try:
        assert sorted(read_source(f"{remote_uri}/large.data")) == sorted(expected)
        with pytest.raises(UserError, match=r"input\.encoding"):
            read_source(f"{remote_uri}/invalid.csv")
    finally:
        spark.conf.set("spark.sql.files.maxPartitionBytes", original_partition_bytes)


def test_train_skipped_bad_rows_are_counted_and_written(cli, tmp_path):
    input_path = tmp_path / "events.csv"
    input_path.write_text(CSV + "=u3,x,good,5\nu4,x\n")
    model_directory = tmp_path / "model"
    arguments = ("train", "--input", input_path, "--algorithm", "baseline", "--output", model_directory)
    assert cli(*arguments).code == 2
    assert not model_directory.exists()

    summary = cli(*arguments, "--set", "input.bad_rows=skip", "--json").json["data"]
    assert (summary["rows_read"], summary["events"], summary["dropped"]) == (4, 2, {"bad rows": 2})
    with (model_directory / "_bad_rows.sparkcf.csv").open() as file:
        actual = {row["row"]: row["cause"] for row in csv.DictReader(file)}
    assert actual == {"u4,x": "it has 2 fields where the table has 4", "'=u3,x,good,5": "its rating is not a number"}


@pytest.fixture
def unfiltered_events(spark, tmp_path):
    """A file with a crawler, a user with one event, and two rows that are not high ratings from the US."""
    lines = ["user,item,rating,country"]
    lines += [f"bot,{item},4.5,US" for item in range(9)]
    lines += ["one,1,4.5,US", "ann,,4.5,DE", "ann,1,1,US"]
    lines += [f"{user},{item},4.5,US" for user in ("ann", "bob") for item in (1, 2)]
    path = tmp_path / "events.csv"
    path.write_text("\n".join(lines))
    return path


def test_ingest_with_filters_counts_dropped_rows(unfiltered_events):
    settings = {"input.where": "Country = 'US' and rating >= 4", "input.min_events": 2, "input.max_events": 5}
    dataset = ingest(unfiltered_events, create_context(settings))
    assert dataset.users.ids.values.to_pylist() == ["ann", "bob"]
    assert dataset.items.ids.values.to_pylist() == ["1", "2"]
    assert dataset.rows_read == 16
    assert list(dataset.dropped.values()) == [2, 1, 9]


@pytest.mark.parametrize("condition", ["nation = 'US'", "country = ", "country > 3"])
def test_ingest_invalid_condition_names_setting(unfiltered_events, condition):
    with pytest.raises(UserError, match=r"input\.where"):
        ingest(unfiltered_events, create_context({"input.where": condition}))


def test_sample_selects_same_complete_users_in_every_format(read_content, parquet):
    users = np.repeat(np.arange(1000), 2)
    settings = {"input.sample": 0.5}
    parquet_users = [user for user, _item in read_source(parquet({"user": users, "item": users}), settings)]
    assert 900 < len(parquet_users) < 1100
    assert parquet_users[::2] == parquet_users[1::2]
    csv_rows = read_content("".join(f"{user},1\n" for user in users), settings)
    assert [int(user) for user, _item in csv_rows] == parquet_users


@pytest.mark.parametrize(
    ("content", "expected_ids", "expected_columns"),
    [
        (
            "Items\nid;price;tags;zip;brand_id;new\n1;2,5;a | b;01;7;1.2.1970\n2;n/a;a;02;7;\n2;;a;02;7;\n",
            ["1", "2"],
            {
                "price": [2.5, None],
                "tags": [["a", "b"], ["a"]],
                "zip": ["01", "02"],
                "brand_id": ["7", "7"],
                "new": [datetime(1970, 2, 1), None],
            },
        ),
        (
            "1::Up, Up (2009)::A|B\n2::Heat::A\n",
            ["1", "2"],
            {"column_2": ["Up, Up (2009)", "Heat"], "column_3": [["A", "B"], ["A"]]},
        ),
        ("1,toy\n2,book\n3,toy\n", ["1", "2", "3"], {"column_2": ["toy", "book", "toy"]}),
        ("A1,book\nA2,toy\n", ["A1", "A2"], {"column_2": ["book", "toy"]}),
        (",id,type\n0,a,book\n1,b,toy\n", ["a", "b"], {"type": ["book", "toy"]}),
        ("item,new\n1,1970-01-02\n2,NA\n", ["1", "2"], {"new": [datetime(1970, 1, 2), None]}),
    ],
)
def test_read_attributes_from_text_infers_types(read_item_attributes, content, expected_ids, expected_columns):
    assert read_item_attributes(content) == (expected_ids, expected_columns)


def test_read_attributes_with_conflicting_rows_raises(read_item_attributes):
    with pytest.raises(UserError, match="id '1' twice, with two values of 'price'"):
        read_item_attributes("item,price\n1,2\n1,3\n")
