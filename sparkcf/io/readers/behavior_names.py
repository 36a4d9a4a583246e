"""The conventional names of behaviors that are the target, that cancel it, or that are not positive feedback."""

import re

OPTIONAL_NOUN_PATTERN = "(?:order|purchase|transaction|item|product|booking)?"
TARGET_PATTERN = "buy|bought|purchased?|order(?:ed)?|transaction"
CANCELLATION_PATTERN = (
    "returns?|returned|refunds?|refunded|cancel(?:l?ed|l?ation|s)?|chargeback|dislike[ds]?|downvoted?|thumbs?down"
    "|notinterested|uninterested|hide|hidden|block(?:ed)?|dismiss(?:ed)?|reject(?:ed)?|report(?:ed)?"
)
REMOVAL_PATTERN = (
    r"(?:remove|delete)\w*|(?:cart|basket|bag|wishlist|fav(?:ou?rite)?)(?:item)?(?:remov|delet)\w*|skip(?:ped)?"
    r"|un(?:like|fav|follow|subscribe|save|watch|cart|star|wish|bookmark)\w*|no(?:t|n)?(?:click|like|buy|purchase)\w*"
)


def is_target_name(name: str) -> bool:
    """Return whether the lower-case behavior `name` is a conventional name of a purchase."""
    return re.fullmatch(TARGET_PATTERN, name) is not None


def is_cancellation_name(name: str) -> bool:
    """Return whether `name` is a return or a dislike, which undoes a purchase and excludes the item from lists."""
    pattern = f"{_add_optional_nouns(CANCELLATION_PATTERN)}(?:request(?:ed)?)?|(?:is)?liked?=0"
    return re.fullmatch(pattern, _strip_separators(name)) is not None


def is_negative_name(name: str) -> bool:
    """Return whether `name` is never positive feedback: a cancellation, a removal, or the zeros of a label column."""
    is_removal = re.fullmatch(_add_optional_nouns(REMOVAL_PATTERN), _strip_separators(name)) is not None
    return is_removal or name.endswith("=0") or is_cancellation_name(name)


def _add_optional_nouns(pattern: str) -> str:
    """Extend `pattern` to match a noun before or after it, as in `order_cancelled` and `cancel_order`."""
    return f"{OPTIONAL_NOUN_PATTERN}(?:{pattern}){OPTIONAL_NOUN_PATTERN}"


def _strip_separators(name: str) -> str:
    return re.sub(r"[\s_.:/-]", "", name)
