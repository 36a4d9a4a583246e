"""Classify the extra columns of an --allow or --block table: descriptions are ignored, and conditions are errors.

A condition, such as a country or an expiry date, limits a row to some users, items or times. Ignoring it would apply
the filter too widely.
"""

import re
from collections import Counter

import pyarrow as pa
import pyarrow.compute as pc

from sparkcf.data.attributes import EntityTable
from sparkcf.data.id_map import UNKNOWN, IdMap
from sparkcf.engine.base import Shards
from sparkcf.engine.context import Context
from sparkcf.inference.fitted_model import FittedModel
from sparkcf.io.readers.table_reader import SIMILAR_ITEM_NAME_PATTERN
from sparkcf.io.readers.table_specs import BLOCK_SPEC, find_candidate_columns, normalize_column_name
from sparkcf.io.readers.validation import ValidatedBatch

# The fraction of a column's values that must have a property for the column to have it.
MIN_AGREEMENT = 0.9

# Patterns for a whole column name in snake case. Most test its last word: `store_price` is a price, not a store.
VALIDITY_NAME_PATTERN = (
    r"(.*_)?(expir[a-z]*|until|valid|effective|starts?|ends?|(active|available|blocked)_(from|to))(_.*)?"
)
STATUS_NAME_PATTERN = (
    r"(.*_)?((in|outof)?stock|(un)?available|availability|inventory|(in)?active|(en|dis)abled|status"
    r"|(un)?block(ed)?|allow(ed)?|eligible|visible|hidden|published|deleted|discontinued|sold_?out|flag)"
    r"|(stock|inventory)_(level|count|qty|quantity)"
)
SEGMENT_NAME_PATTERN = (
    r"(.*_)?(user|customer|client|member|account|e?mail|phone|first|last|full|country|region|state|city|zip|market"
    r"|marketplace|locale|language|store|shop|site|tenant|channel|platform|device|segment|group|tier|plan|audience"
    r"|gender|age)(_?(name|code|id|type|address))?"
)
DESCRIPTIVE_NAME_PATTERN = (
    r"(.*_)?([a-z]*(title|description|reason|price|comment)|desc|note|remark|label|cost|currency|url|link|image"
    r"|brand|[a-z]*category|categories|department|aisle|shelf|genre|tag|author|artist|director|publisher|manufacturer"
    r"|material|colou?r|size|date|time|timestamp|at|on|since|by|added|created"
    r"|updated|modified|dt|ds|year|month|day|hour|rank|score|rating|popularity|prediction)s?|source|because|part|batch"
    r"|((item|product|sku|movie|book|article|song|track|display|short|brand|category|author|artist)_?)?name"
)
INDEX_NAME_PATTERN = r"index|index_level_\d+|level_0|unnamed_0|column_1|c0|row(_?num(ber)?)?"
ID_NAME_PATTERN = r"(.*_)?(id|uuid|guid|key)"
VALUE_PATTERNS = {
    "false": r"^(0|false|f|no|n|inactive|disabled|discontinued|unavailable|out.?of.?stock|sold.?out)$",
    "boolean": r"^(0|1|true|false|t|f|yes|no|y|n)$",
    "integer": r"^\d+$",
    "fraction": r"^-?\d+[.,]\d*[1-9]\d*$",
    "date": r"^(\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.]\d{4})([ t].*)?$",
    "sentence": r"\S \S+ \S",
}


def is_condition_column(
    column_name: str, batches: Shards[ValidatedBatch], model: FittedModel, context: Context, *, has_users: bool
) -> bool:
    """Return whether an extra column of a filter may be a condition. Its values are read only if its name is ambiguous.

    Args:
        column_name: The name of a column of the batches' `input`.
        batches: The rows of the filter, from `read_filter`.
        model: The fitted model, whose attribute names show whether the column describes items or users.
        context: The `columns.*` settings.
        has_users: Whether the filter's rows are `user, item` pairs.
    """
    name = _to_snake_case(column_name)
    item_attribute = _find_attribute(model.items, name)
    is_user_column = bool(find_candidate_columns("user", [column_name], BLOCK_SPEC, context.config.columns))
    is_segment = is_user_column or _matches(SEGMENT_NAME_PATTERN, name)
    is_status = _matches(STATUS_NAME_PATTERN, name)
    if item_attribute is None and _matches(VALIDITY_NAME_PATTERN, name):
        return True
    if not is_segment and not is_status and _matches(DESCRIPTIVE_NAME_PATTERN, name):
        return False
    is_segment = is_segment or _find_attribute(model.users, name) is not None
    if item_attribute is not None and not is_segment and not is_status:
        return False

    counts = batches.sum(_count_value_types, column_name, model.items.ids, item_attribute)
    if not counts["values"]:
        return False
    if item_attribute is not None and is_status:
        # A catalog with both available and unavailable items is not a list of either.
        return _has_mixed_truth_values(counts)
    if item_attribute is not None and not has_users:
        # `country` describes the item only if it repeats the item table's values.
        return counts["equal"] < MIN_AGREEMENT * counts["comparable"]
    if _matches(INDEX_NAME_PATTERN, name) and counts["integer"] == counts["values"]:
        return False
    is_identifier = _matches(ID_NAME_PATTERN, name)
    if has_users:
        # Each row already names its user, so an order's id or a country is no condition. A flag still can be.
        is_flag = counts["boolean"] == counts["values"] and _has_mixed_truth_values(counts)
        is_similar_item = _matches(SIMILAR_ITEM_NAME_PATTERN, normalize_column_name(column_name))
        return is_status or (is_flag and not is_identifier) or is_similar_item
    return is_segment or is_status or is_identifier or not _has_descriptive_values(counts)


def _matches(pattern: str, name: str) -> bool:
    return re.fullmatch(pattern, name) is not None


def _has_mixed_truth_values(counts: Counter[str]) -> bool:
    return 0 < counts["false"] < counts["values"]


def _has_descriptive_values(counts: Counter[str]) -> bool:
    """Return whether a column holds mostly free text, any fractional number, or nearly only dates."""
    is_free_text = 2 * counts["sentence"] > counts["values"]
    is_date = counts["date"] >= MIN_AGREEMENT * counts["values"]
    return is_free_text or counts["fraction"] > 0 or is_date


def _to_snake_case(column_name: str) -> str:
    """Split camel case, and remove a bracketed suffix such as a unit."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=.)[(\[].*[)\]]", " ", column_name)
    return "_".join(re.findall(r"[^\W_]+", words.casefold()))


def _find_attribute(entities: EntityTable, name: str) -> pa.ChunkedArray | None:
    """Return the first attribute column of `entities` that has `name`, ignoring case and separators."""
    if entities.table is None:
        return None
    for attribute_name in entities.table.column_names:
        if normalize_column_name(attribute_name) == normalize_column_name(name):
            return entities.table[attribute_name]
    return None


def _count_value_types(
    batch: ValidatedBatch, column_name: str, item_ids: IdMap, item_attribute: pa.ChunkedArray | None
) -> Counter[str]:
    """Count a column's non-null `values`, its matches of each of `VALUE_PATTERNS`, and those `equal` to an attribute.

    `comparable` counts the rows where both the column and the item's attribute have a value.
    """
    if batch.input_table is None or column_name not in batch.input_table.column_names or not len(batch.table):
        return Counter()
    column = batch.input_table[column_name]
    texts = _to_lowercase_text(column)
    masks = {label: pc.match_substring_regex(texts, pattern) for label, pattern in VALUE_PATTERNS.items()}
    masks["values"] = column.is_valid()
    if item_attribute is not None:
        codes = item_ids.encode(batch.table["item"])
        attribute_values = item_attribute.take(pa.array(codes, mask=codes == UNKNOWN))
        masks["equal"] = pc.equal(texts, _to_lowercase_text(attribute_values))
        masks["comparable"] = masks["equal"].is_valid()
    return Counter({label: pc.sum(mask, min_count=0).as_py() for label, mask in masks.items()})


def _to_lowercase_text(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Return the values as text, or nulls for a type that has no text form."""
    try:
        return pc.utf8_lower(pc.utf8_trim_whitespace(column.cast(pa.string())))
    except pa.ArrowException:
        return pa.chunked_array([pa.nulls(len(column), pa.string())])
