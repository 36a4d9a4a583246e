"""Remove the passwords and secret query parameters of URLs from messages, logs and JSON."""

import logging
import re
from typing import Any

REDACTED = "***"

# Matches a password up to the "@" before the host. `host:8020/a@b` is a port and a path, not a password. A password may
# contain "@" or, as AWS secret keys do, "/". `terminators` holds the other characters that it cannot contain.
_PASSWORD_TEMPLATE = r"(?!\d*/[^@]*/|\d+/)(?:(?!://)[^@{terminators}])+(?:@[^@/{terminators}]*)*(?=@)"
_PASSWORD_IN_TEXT = re.compile(r"(:/+[^\s/:\[]*:)" + _PASSWORD_TEMPLATE.format(terminators=r"\s"))
_PASSWORD_IN_URL = re.compile(r"://([^/:\[]*:)(" + _PASSWORD_TEMPLATE.format(terminators="") + ")")

# Hadoop percent-encodes the question mark. Punctuation that ends a sentence is not part of the value.
_SECRET_PARAMETER = re.compile(
    r"((?:[?&;]|%3F)(?:sig|sas|auth|pwd|pass|delegation|(?:[\w.-]*(?:[_.-]|api|access|account|private))?key|"
    r"[\w.-]*(?:signature|token|secret|password|passwd|credential)[\w.-]*)=)"
    r"""[^&\s"']+?(?=[.,:;)]*(?:[&\s"']|$))""",
    re.IGNORECASE,
)

# Maps "user:password" to "user:***".
_registered_credentials: dict[str, str] = {}


def register_credentials(url: str) -> None:
    """Make `redact` find the password of `url`, if any, even where a library has reformatted or truncated the URL."""
    match = _PASSWORD_IN_URL.search(url)
    if match is None:
        return
    user_prefix, password = match.groups()
    truncated_password = re.split(r"[/?#]", password)[0]
    for secret in (password, truncated_password):
        if secret:
            _registered_credentials[user_prefix + secret] = user_prefix + REDACTED


def redact(text: str) -> str:
    """Return `text` with the password and the secret query parameters of each URL replaced by `***`."""
    # Longest first, so that a truncated password does not replace only the start of the full one.
    for credentials in sorted(_registered_credentials, key=len, reverse=True):
        text = re.sub(rf"{re.escape(credentials)}(?!\w)", lambda match: _registered_credentials[match[0]], text)
    text = _PASSWORD_IN_TEXT.sub(rf"\1{REDACTED}", text)
    return _SECRET_PARAMETER.sub(rf"\1{REDACTED}", text)


def redact_json(value: Any) -> Any:
    """Return a copy of the JSON-compatible `value` with `redact` applied to every string value."""
    if isinstance(value, dict):
        return {key: redact_json(member) for key, member in value.items()}
    if isinstance(value, list | tuple):
        return [redact_json(element) for element in value]
    if isinstance(value, str):
        return redact(value)
    return value


def _redact_log_record(record: logging.LogRecord) -> bool:
    """Redact the message of `record` in place. As a logging filter, this accepts every record."""
    record.msg = redact(record.getMessage())
    record.args = ()
    return True


# On the logger and not on a handler, so that it also covers the handlers of a program that uses the Python API.
logging.getLogger("sparkcf").addFilter(_redact_log_record)
