"""Hides passwords, keys and signatures in the settings and errors that we write or repeat."""

import re
from typing import Any, Mapping

HIDDEN = "<hidden>"

_SECRET_WORDS = r"key|secret|password|passwd|pwd|token|credentials?|auth|authorization|signature"
_SECRET_NAME = re.compile(rf"(?:{_SECRET_WORDS})$", re.IGNORECASE)
_SECRETS_IN_TEXT = [
    re.compile(r"(://)\S+(?=@)"),  # A URL's user and password.
    re.compile(r"(/[^\s?/]{0,200}\?)[^\s'\"]+"),  # A URL's query.
    re.compile(r"\b((?:Bearer|Basic) )[\w.~+/=-]{6,}"),
    re.compile(rf"((?:{_SECRET_WORDS})(?:=['\"]?|['\"]: ?['\"]))[^\s'\",;]+", re.IGNORECASE),
]


def redact_text(text: str) -> str:
    """Returns the text without the private parts of URLs, or what follows a word like `token=`."""
    for pattern in _SECRETS_IN_TEXT:
        text = pattern.sub(rf"\1{HIDDEN}", text)
    return text


def redact(value: Any, name: str = "") -> Any:
    """Returns a copy of a JSON value, in which strings under names like `api_key` are hidden."""
    if isinstance(value, str):
        return HIDDEN if _SECRET_NAME.search(name) else redact_text(value)
    if isinstance(value, Mapping):
        return {key: redact(item, str(key)) for key, item in value.items()}
    if isinstance(value, list):
        return [redact(item, name) for item in value]
    return value
