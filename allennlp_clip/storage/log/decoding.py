"""Turns a user's file into text. Every reader comes through here."""

import json
import math
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO

MAX_BYTES = 256 << 20


class ReportError(Exception):
    """A problem with the user's files, shown without a traceback."""


def read_text(path: Path) -> str:
    """Returns a file's text, whether or not it is compressed, in any encoding that tools write."""
    if path.stat().st_size > MAX_BYTES:
        raise _too_large(path)
    with open(path, "rb") as file:
        return text_of(file, path)


def text_of(raw: BinaryIO, path: Any) -> str:
    """Decompresses and decodes an open file. `path` names it in errors."""
    from charset_normalizer import from_bytes  # Only here, so that training needs torch alone.
    from xopen import xopen

    try:
        with xopen(raw, "rb", threads=0) as file:
            data = b"".join(islice(iter(partial(file.read, 1 << 20), b""), (MAX_BYTES >> 20) + 1))
    except Exception as error:  # Each decompressor has errors of its own.
        raise ReportError(f"{path} is a damaged compressed file ({error}).") from None
    if len(data) > MAX_BYTES:
        raise _too_large(path)
    # Latin-1 takes any bytes, so one torn character does not cost a file its numbers.
    encodings = [json.detect_encoding(data).replace("-sig", ""), "cp1252", "latin_1"]
    return str(from_bytes(data, cp_isolation=encodings, threshold=math.inf).best() or "")


def _too_large(path: Any) -> ReportError:
    return ReportError(
        f"{path} has over {MAX_BYTES >> 20} MB, which is the limit. Give a part of it."
    )
