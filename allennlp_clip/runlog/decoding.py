"""Turns a user's file into text. Every reader comes through here."""

from pathlib import Path

_ENCODINGS = ["ascii", "utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252"]


class ReportError(Exception):
    """A problem with the user's files, shown without a traceback."""


def read_text(path: Path) -> str:
    """Whether or not it is compressed, and in any encoding that users' tools write."""
    from charset_normalizer import from_bytes  # Only here, so that training needs torch alone.
    from xopen import xopen

    with open(path, "rb") as raw:
        try:
            with xopen(raw, "rb", threads=0) as file:
                found = from_bytes(file.read(), cp_isolation=_ENCODINGS, threshold=1).best()
        except Exception as error:  # Each decompressor has errors of its own.
            raise ReportError(f"{path} is a damaged compressed file ({error}).") from None
    if found is None:
        raise ReportError(f"{path} is not text. Save it again as UTF-8.")
    return str(found)
