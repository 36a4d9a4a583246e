"""Serialization of dataclass trees as JSON and Parquet."""

import json
from dataclasses import dataclass

import numpy as np
import pyarrow.parquet as pq
import pytest
import scipy.sparse as sp

from sparkcf.errors import UserError
from sparkcf.io import array_files
from sparkcf.io.serialization import STORED_CLASSES, read_tree, write_tree

MATRIX = np.arange(12, dtype=np.float32).reshape(3, 4)


@dataclass(frozen=True)
class Pair:
    left: object
    right: object


@pytest.fixture(autouse=True)
def registered_pair_class(monkeypatch):
    monkeypatch.setitem(STORED_CLASSES, "pair", Pair)


@pytest.fixture
def small_row_groups(monkeypatch):
    monkeypatch.setattr(array_files, "VALUES_PER_ROW_GROUP", 4)


def write_and_read(value, directory):
    """Return `value` after a round trip through `directory` and strict JSON."""
    json_text = json.dumps(write_tree(value, directory, "root"), allow_nan=False)
    return read_tree(json.loads(json_text), directory)


@pytest.mark.parametrize("shape", [(0,), (5,), (0, 3), (3, 0), (4, 3), (2, 3, 4)])
@pytest.mark.parametrize("dtype", [bool, np.uint8, np.int32, np.uint64, np.float16, np.float32, np.float64])
def test_dense_array_round_trip_preserves_shape_dtype_and_values(shape, dtype, tmp_path):
    expected = np.random.default_rng(0).integers(0, 3, shape).astype(dtype, order="F")
    actual = write_and_read(expected, tmp_path)
    np.testing.assert_array_equal(actual, expected, strict=True)
    assert actual.flags.writeable


@pytest.mark.usefixtures("small_row_groups")
def test_special_floats_in_several_row_groups_preserve_bits(tmp_path):
    expected = np.tile(np.array([np.nan, -0.0, np.inf, 1e-45], np.float32), (5, 1))
    assert write_and_read(expected, tmp_path).tobytes() == expected.tobytes()
    assert pq.read_metadata(tmp_path / "root.parquet").num_row_groups == 5


@pytest.mark.usefixtures("small_row_groups")
@pytest.mark.parametrize("sparse_class", [sp.csr_array, sp.csc_array, sp.coo_array])
@pytest.mark.parametrize("expected", [MATRIX % 3, MATRIX[:, :3], 0 * MATRIX, MATRIX[:0], MATRIX[:, :0]])
def test_sparse_matrix_round_trip_preserves_values(sparse_class, expected, tmp_path):
    actual = write_and_read(sparse_class(expected), tmp_path)
    np.testing.assert_array_equal(actual.toarray(), expected, strict=True)


def test_scalars_tuples_and_dataclasses_round_trip(tmp_path):
    expected = Pair((1, "é", None, True, (), (0.1, -np.inf, 2**63)), Pair(b"\x00\xff", np.float32(0.5)))
    assert write_and_read(expected, tmp_path) == expected
    assert np.isnan(write_and_read(np.float32("nan"), tmp_path))


def test_repeated_array_is_written_once_as_plain_table(tmp_path):
    actual = write_and_read(Pair(MATRIX, Pair(MATRIX, None)), tmp_path)
    assert actual.left is actual.right.left
    assert [path.name for path in tmp_path.iterdir()] == ["root.left.parquet"]
    assert pq.read_table(tmp_path / "root.left.parquet").to_pydict() == {"code": [0, 1, 2], "value": MATRIX.tolist()}


def test_read_tree_with_unknown_class_requests_upgrade(tmp_path):
    with pytest.raises(UserError, match=r"'novel'.*upgrade"):
        read_tree({"kind": "novel", "fields": {}}, tmp_path)


def test_read_tree_with_flipped_bit_fails_checksum(tmp_path):
    reference = write_tree(np.random.default_rng(0).random(1000), tmp_path, "root")
    path = tmp_path / "root.parquet"
    content = bytearray(path.read_bytes())
    content[-3000] ^= 1
    path.write_bytes(content)
    with pytest.raises(OSError, match="CRC"):
        read_tree(reference, tmp_path)


def test_read_tree_with_column_indices_outside_shape_raises(tmp_path):
    reference = write_tree(sp.csr_array(MATRIX), tmp_path, "root")
    with pytest.raises(ValueError, match="indices"):
        read_tree(reference | {"shape": [3, 2]}, tmp_path)
