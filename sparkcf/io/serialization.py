"""Serialize a tree of frozen dataclasses as JSON, with every array in a Parquet file. Nothing is pickled.

A node of the tree is encoded as follows:

- None, a bool, an integer, a finite float or a string: itself.
- An infinity or NaN, which JSON lacks: `{"number": "inf"}`.
- A tuple: a list.
- A `@stored` dataclass: `{"kind": stored class name, "fields": {stored field name: node}}`.
- An array, a sparse matrix or bytes: an `ArrayReference`.
"""

import math
from collections.abc import Callable
from dataclasses import Field, fields
from pathlib import Path
from typing import Any

import numpy as np

from sparkcf.engine.xgboost_training import BoostedTrees
from sparkcf.errors import UserError
from sparkcf.io.array_files import ArrayReference, StoredArray, read_array, write_array

# The stored names of classes and fields are part of the model format. A class may move or be renamed; they may not.
STORED_CLASSES: dict[str, type] = {"trees": BoostedTrees}


def stored[C: type](stored_name: str) -> Callable[[C], C]:
    """Return a decorator that registers a dataclass for serialization under `stored_name`.

    A field's metadata may set `stored_name`, its name in the model format, and `omit_default`, which omits the field
    from models where it has its default value.
    """

    def register_class(cls: C) -> C:
        STORED_CLASSES[stored_name] = cls
        return cls

    return register_class


def write_tree(root: Any, directory: Path, name: str) -> Any:
    """Write the arrays of a tree to files, and return the JSON value that encodes the tree.

    Args:
        root: The tree. An array object that occurs more than once is written once.
        directory: An existing directory for the array files.
        name: The prefix of the file names, which continue with the path to the array: `name.field.0.parquet`.
    """
    stored_name_by_class = {cls: stored_name for stored_name, cls in STORED_CLASSES.items()}
    reference_by_array_id: dict[int, ArrayReference] = {}

    def encode_node(node: Any, node_path: str) -> Any:
        if isinstance(node, np.generic):
            node = node.item()
        if isinstance(node, float) and not math.isfinite(node):
            return {"number": str(node)}
        if node is None or isinstance(node, bool | int | float | str):
            return node
        if isinstance(node, tuple):
            return [encode_node(element, f"{node_path}.{index}") for index, element in enumerate(node)]
        if type(node) in stored_name_by_class:
            encoded_fields = {
                field_name: encode_node(value, f"{node_path}.{field_name}")
                for field_name, value in _get_stored_fields(node).items()
            }
            return {"kind": stored_name_by_class[type(node)], "fields": encoded_fields}
        if id(node) not in reference_by_array_id:
            reference_by_array_id[id(node)] = write_array(node, directory / f"{node_path}.parquet")
        return reference_by_array_id[id(node)]

    return encode_node(root, name)


def read_tree(encoded_root: Any, directory: Path) -> Any:
    """Rebuild a tree from the `encoded_root` that `write_tree` returned and from the array files in `directory`."""
    array_by_file_name: dict[str, StoredArray] = {}

    def decode_node(node: Any) -> Any:
        if isinstance(node, list):
            return tuple(decode_node(element) for element in node)
        if not isinstance(node, dict):
            return node
        if "number" in node:
            return float(node["number"])
        if "kind" in node:
            cls = _get_stored_class(node["kind"])
            field_names = {_get_stored_name(field): field.name for field in fields(cls)}
            return cls(**{field_names[name]: decode_node(child) for name, child in node["fields"].items()})
        return load_array(node)

    def load_array(reference: Any) -> StoredArray:
        file_name = reference["table"]
        if file_name not in array_by_file_name:
            # Only the base name is used, so a reference cannot point outside `directory`.
            array_by_file_name[file_name] = read_array(reference, directory / Path(file_name).name)
        return array_by_file_name[file_name]

    return decode_node(encoded_root)


def _get_stored_class(stored_name: str) -> type:
    if stored_name not in STORED_CLASSES:
        raise UserError(
            f"the model contains an object of kind '{stored_name}', which this version does not support: "
            "upgrade sparkcf."
        )
    return STORED_CLASSES[stored_name]


def _get_stored_fields(instance: Any) -> dict[str, Any]:
    """Return the values of a dataclass by stored name, without the `omit_default` fields that have their default."""
    values = {}
    for field in fields(instance):
        value = getattr(instance, field.name)
        is_omitted = field.metadata.get("omit_default") and value == field.default
        if not is_omitted:
            values[_get_stored_name(field)] = value
    return values


def _get_stored_name(field: Field[Any]) -> str:
    return field.metadata.get("stored_name", field.name)
