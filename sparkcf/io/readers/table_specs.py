"""The specifications of input tables, and the mapping of their columns to roles such as `user` and `rating`."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace

from sparkcf.errors import UserError
from sparkcf.settings.tables import ColumnSettings

ID_ROLES = ("user", "item")
MAX_NAME_LENGTH = 200
MAX_LISTED_NAMES = 30
MAX_LISTED_NAME_LENGTH = 40
# The type annotation of a header such as RecBole's `user_id:token`.
TYPE_SUFFIX_PATTERN = r"(?<=.):\s*(token|float|double|int|integer|long|string|str|bool|boolean)(_seq|32|64)?\s*$"

# Label names, in order of preference. They are not role aliases, because `click` is also a value in headerless files.
COUNT_LABELS = ("click", "clicks", "clickcount", "numclicks")
FEEDBACK_LABEL_TIERS = (
    ("label",),
    ("clicked", "isclick", "isclicked", "hasclicked", "wasclicked", "clk", *COUNT_LABELS),
    ("liked", "like", "islike", "isliked", "relevant", "isrelevant", "relevance", "interacted", "ispositive"),
)
CONVERSION_LABELS = (
    *("converted", "isconverted", "conversion", "isconversion"),
    *("purchased", "ispurchased", "purchase", "ispurchase", "bought", "isbought", "isbuy"),
)


def _add_id_suffixes(nouns: str) -> str:
    return " ".join(f"{noun} {noun}id" for noun in nouns.split())


DATE_ALIASES = "date eventdate orderdate invoicedate"
# For each role, tiers of space-separated normalized names. A tier is used only if no earlier tier has a match.
ROLE_ALIASES = {
    "user": (_add_id_suffixes("user customer visitor member client shopper reviewer") + " uid", "username accountid"),
    "item": (_add_id_suffixes("item product movie sku article book song track joke") + " iid asin isbn", "stockcode"),
    "rating": (
        "rating ratings score stars",
        "overall ratingvalue",
        "userrating customerrating reviewrating reviewscore starrating "
        "itemrating productrating movierating bookrating songrating trackrating jokerating",
    ),
    "timestamp": (
        "timestamp time ts datetime eventtime eventtimestamp eventts unixtime unixreviewtime createdat ratedat",
        DATE_ALIASES,
    ),
    "behavior": (
        "behavior behaviour behaviortype behaviourtype event eventtype eventname action",
        "actiontype",
        "feedbacktype interactiontype activitytype",
    ),
    "rank": ("rank position",),
}


@dataclass(frozen=True)
class TableSpec:
    """The columns that a job needs from a table, and the settings that apply to it.

    Attributes:
        name: The table's description, for messages.
        required_roles: The roles that must have a column.
        optional_roles: The roles that are read if they have a column.
        keeps_input: Whether validated batches also keep the input's own columns.
        is_event_table: Whether `input.where`, `input.sample` and label columns apply.
        is_strict: Whether the columns named in the settings must exist. The settings describe the training
            events, and other tables may use other names.
    """

    name: str
    required_roles: tuple[str, ...]
    optional_roles: tuple[str, ...] = ()
    _: KW_ONLY
    keeps_input: bool = False
    is_event_table: bool = False
    is_strict: bool = False

    @property
    def roles(self) -> tuple[str, ...]:
        """The required roles, then the optional roles."""
        return self.required_roles + self.optional_roles

    @property
    def has_single_id(self) -> bool:
        """Whether one id column is the only required column."""
        return len(self.required_roles) == 1

    @property
    def is_id_list(self) -> bool:
        """Whether the table lists ids without attributes, as --for, --allow and --block do."""
        return self.has_single_id and not self.keeps_input

    @property
    def is_attribute_table(self) -> bool:
        """Whether the table has one id column, and its other columns are attributes."""
        return self.keeps_input and len(self.roles) == 1


EVENTS_SPEC = TableSpec("the log", ID_ROLES, ("rating", "timestamp", "behavior"), is_event_table=True, is_strict=True)
NEW_EVENTS_SPEC = replace(EVENTS_SPEC, name="the --fresh log", is_strict=False)
TEST_SPEC = replace(EVENTS_SPEC, name="the --test table", is_strict=False)
PAIRS_SPEC = TableSpec("the pairs", ID_ROLES, ("timestamp",), keeps_input=True)
TARGET_USERS_SPEC = TableSpec("the --for table", ("user",))
ALLOW_SPEC = TableSpec("the --allow table", ("item",))
BLOCK_SPEC = TableSpec("the --block table", ("item",), ("user",))
LISTS_SPEC = TableSpec("the --lists table", ("user", "item", "rank"))


def normalize_column_name(name: str) -> str:
    """Return `name` case-folded, and without spaces, punctuation, a type suffix or a comment in brackets."""
    name = unicodedata.normalize("NFKC", name[:MAX_NAME_LENGTH]).casefold()
    name = re.sub(TYPE_SUFFIX_PATTERN, "", name)
    name = re.sub(r"(?<=.)[(\[].*[)\]]", "", name)
    return re.sub(r"[\W_]", "", name)


def format_column_names(names: Sequence[str]) -> str:
    """Return a truncated, comma-separated list of `names`, for an error message."""
    return ", ".join(name[:MAX_LISTED_NAME_LENGTH] for name in names[:MAX_LISTED_NAMES])


def is_role_name(name: str) -> bool:
    """Return whether `name` is an alias of any role."""
    normalized_name = normalize_column_name(name)
    return any(normalized_name in tier.split() for tiers in ROLE_ALIASES.values() for tier in tiers)


def get_configured_names(role: str, columns: ColumnSettings) -> tuple[str, ...]:
    """Return the column names that `columns` sets for `role`. `("",)` disables the role."""
    setting = getattr(columns, role, None)
    if isinstance(setting, str):
        return (setting,)
    return setting or ()


def find_candidate_columns(
    role: str, names: Sequence[str], table_spec: TableSpec, columns: ColumnSettings
) -> list[str]:
    """Return the columns that the settings name for a role or, if there are none, those that match its aliases.

    Args:
        role: A key of `ROLE_ALIASES`.
        names: The table's column names.
        table_spec: The table's specification. If `role` is its only required role, `id` is also an alias.
        columns: The column settings. A column that they assign to another role matches no alias.
    """
    if get_configured_names(role, columns) == ("",):
        return []
    configured_columns = _find_configured_columns(role, names, columns)
    if configured_columns:
        return configured_columns
    assigned_columns = {name for other in table_spec.roles for name in _find_configured_columns(other, names, columns)}
    tiers = list(ROLE_ALIASES[role])
    if table_spec.required_roles == (role,):
        tiers.append(f"id ids {role}s {role}ids")
    for tier in tiers:
        aliases = tier.split()
        matches = [name for name in names if normalize_column_name(name) in aliases and name not in assigned_columns]
        if matches:
            return matches
    return []


def find_roles(
    names: Sequence[str], table_spec: TableSpec, columns: ColumnSettings, origin: str
) -> dict[str, list[str]]:
    """Return the columns of each role that the table has. Only `user` can have several.

    Args:
        names: The table's column names.
        table_spec: The table's specification.
        columns: The column settings.
        origin: The file name, for error messages.

    Raises:
        UserError: If a required column is missing, or the column of a role is ambiguous.
    """
    roles = {}
    for role in table_spec.roles:
        configured_names = get_configured_names(role, columns)
        missing_names = [name for name in configured_names if name and not _match_column_name(name, names)]
        if missing_names and table_spec.is_strict:
            raise UserError(
                f"columns.{role} names '{missing_names[0]}', and {origin} has only: {format_column_names(names)}."
            )
        candidates = find_candidate_columns(role, names, table_spec, columns)
        max_candidate_count = max(len(configured_names) - len(missing_names), 1)
        if len(candidates) > max_candidate_count:
            raise UserError(
                f"{origin} has both '{candidates[0]}' and '{candidates[1]}': name the {role} in columns.{role}."
            )
        if candidates:
            roles[role] = candidates
        elif role in table_spec.required_roles:
            hint = f" Name it in columns.{role}." if hasattr(columns, role) else ""
            raise UserError(
                f"{origin} has no {role} column, which {table_spec.name} needs. "
                f"It has: {format_column_names(names)}.{hint}"
            )
    if set(roles.get("user", ())) & set(roles.get("item", ())):
        raise UserError(f"columns.user and columns.item both name '{roles['item'][0]}'.")
    return roles


def find_label_candidates(names: Sequence[str], table_spec: TableSpec, columns: ColumnSettings) -> list[list[str]]:
    """Return the columns whose name allows them to be the label, in non-empty tiers of descending preference.

    Args:
        names: The table's column names.
        table_spec: The table's specification. Only event tables have a label.
        columns: The column settings.
    """
    if not table_spec.is_event_table or columns.label == "":
        return []
    if columns.label:
        matches = _match_column_name(columns.label, names)
        return [matches] if matches else []
    role_columns = {role: find_candidate_columns(role, names, table_spec, columns) for role in table_spec.roles}
    if role_columns["rating"]:
        return []
    # Beside a behavior column, `purchased = 0` describes a view that is still a positive event.
    alias_tiers = FEEDBACK_LABEL_TIERS if role_columns["behavior"] else (*FEEDBACK_LABEL_TIERS, CONVERSION_LABELS)
    unused_names = [name for name in names if not any(name in used_names for used_names in role_columns.values())]
    tiers = [[name for name in unused_names if normalize_column_name(name) in aliases] for aliases in alias_tiers]
    return [tier for tier in tiers if tier]


def find_date_column(names: Sequence[str], table_spec: TableSpec, columns: ColumnSettings) -> str | None:
    """Return the date column beside a detected `time` column, which may then hold only the time of day.

    Args:
        names: The table's column names.
        table_spec: The table's specification.
        columns: The column settings. No date column is returned if `columns.timestamp` is set.
    """
    if "timestamp" not in table_spec.roles or columns.timestamp is not None:
        return None
    time_columns = find_candidate_columns("timestamp", names, table_spec, columns)
    if not any(normalize_column_name(name) in ("time", "eventtime") for name in time_columns):
        return None
    for alias in DATE_ALIASES.split():
        for name in names:
            if normalize_column_name(name) == alias:
                return name
    return None


def _find_configured_columns(role: str, names: Sequence[str], columns: ColumnSettings) -> list[str]:
    configured_names = get_configured_names(role, columns)
    return [name for configured_name in configured_names for name in _match_column_name(configured_name, names)]


def _match_column_name(configured_name: str, names: Sequence[str]) -> list[str]:
    """Return the `names` that equal `configured_name` exactly or, if there are none, after normalization."""
    exact_matches = [name for name in names if name == configured_name]
    normalized_name = normalize_column_name(configured_name)
    if exact_matches or not normalized_name:
        return exact_matches
    return [name for name in names if normalize_column_name(name) == normalized_name]
