"""The files in a run's folder, and how to read and write their records, one to a line."""

import io
import json
import os
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, Dict, Iterable, Iterator, NamedTuple, Optional, Union

from allennlp_clip.storage.log.decoding import ReportError, read_text

PathName = Union[str, "os.PathLike[str]"]

LOG_NAME = "gradient_clipping.jsonl"
EXAMPLES_NAME = "_gradient_clipping_examples.jsonl"
"""It holds training text. Hugging Face's Trainer uploads no file whose name starts with `_`."""
RELEASED_EXAMPLES_NAME = "gradient_clipping_examples.jsonl"
ERROR_NAME = "gradient_clipping_error.txt"
SUMMARY_NAME = "gradient_clipping_summary.json"
LOG_VERSION = 2
MAX_LINE_BYTES = 16 << 20

HOLE = object()
"""Stands for records in whose place a crash has left NUL bytes."""

encode = json.JSONEncoder(allow_nan=False, separators=(",", ":")).encode


class Entry(NamedTuple):
    """One record of a file, with the number of its line."""

    line: int
    record: Any


def find(path: Path) -> Optional[Path]:
    """Returns `path`, or the same file gzipped, or `None` if there is neither."""
    return next((candidate for candidate in (path, Path(f"{path}.gz")) if candidate.exists()), None)


def find_examples(folder: Path) -> Optional[Path]:
    """Returns a run's file of spikes, under its present name or that of an earlier release."""
    return find(folder / EXAMPLES_NAME) or find(folder / RELEASED_EXAMPLES_NAME)


def is_as_written(path: Path) -> bool:
    """
    Returns whether the file is UTF-8 with one record a line, so that lines can be added to it.
    """
    with open(path, "rb") as file:
        first = file.readline(MAX_LINE_BYTES).strip(b"\0")
    if not first.endswith(b"\n") and first.startswith(b'{"') and _parsed(first) is None:
        return _parsed(first.partition(b"\r")[0]) is None  # Its only line is torn.
    return not first or (first.startswith(b"{") and b"\0" not in first and is_record(first))


def is_ours(path: Path) -> bool:
    """Returns whether a file of any name starts as a step log does."""
    with open(path, "rb") as file:
        first = _parsed(file.readline(1 << 20))
    return isinstance(first, dict) and {"step", "norm", "clipped"} <= first.keys()


def entries(path: Path) -> Iterator[Entry]:
    """Yields the records of a file, in any encoding or compression."""
    if is_as_written(path):
        with open(path, "rb") as file:
            yield from lines(
                path, (raw.decode(errors="replace") for raw in bounded_lines(file, path))
            )
    else:
        yield from lines(path, io.StringIO(read_text(path), newline=None))


def bounded_lines(file: BinaryIO, path: Path) -> Iterator[bytes]:
    """Yields a file's lines, and refuses one that is too long before it fills the memory."""
    while line := file.readline(MAX_LINE_BYTES):
        if len(line) == MAX_LINE_BYTES and not line.endswith((b"\n", b"\0")):
            raise ReportError(
                f"{path} has a line of over {MAX_LINE_BYTES >> 20} MB, which is the limit. Each "
                "line must be one record."
            )
        yield line


def lines(path: Path, source: Iterable[str], first_line: int = 1) -> Iterator[Entry]:
    """Parses lines of JSON. A torn last line is left out, and any other damage is an error."""
    for number, line in enumerate(source, first_line):
        if "\0" in line:  # Whatever touches the hole is torn, unless it is a whole record.
            before = line.partition("\0")[0]
            after = line.rpartition("\0")[2]
            if is_record(before):
                yield Entry(number, json.loads(before))
            yield Entry(number, HOLE)
            if is_record(after):
                yield Entry(number, json.loads(after))
            continue
        try:
            record = json.loads(line.lstrip("\ufeff"))
        except (ValueError, RecursionError):
            if line.isspace() or not line.endswith("\n"):  # Blank, or still being written.
                continue
            raise ReportError(
                f"{path} is damaged: line {number} is not valid JSON. Each line must be one whole "
                "record. If the file has been pretty-printed, `jq -c` puts that back."
            ) from None
        yield Entry(number, record)


def read_json(path: Path) -> Any:
    """Returns a small file's contents, or `None` if it is absent or damaged."""
    try:
        return json.loads(read_text(path))
    except (OSError, ValueError, RecursionError, ReportError):
        return None


def json_object(path: Path) -> Dict[str, Any]:
    """Returns a small file's JSON object, or an empty one if the file is absent or damaged."""
    found = read_json(path)
    return found if isinstance(found, dict) else {}


def records(path: Path) -> Iterator[Dict[str, Any]]:
    """Yields the records of a file that are JSON objects."""
    return (entry.record for entry in entries(path) if isinstance(entry.record, dict))


def replace(path: Path, records: Iterable[Any]) -> None:
    """Writes a whole file of records, or leaves the old one as it is."""
    with replacing(path) as file:
        file.writelines(
            f"{json.dumps(record, separators=(',', ':'))}\n".encode() for record in records
        )


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Writes a whole file, or leaves the old one as it is."""
    draft = path.with_name(f".{path.name}.draft")
    try:
        with open(draft, "wb") as file:
            yield file
        os.replace(draft, path)
    finally:
        draft.unlink(missing_ok=True)


def is_record(line: Any) -> bool:
    """Returns whether a line is a whole JSON object with a step."""
    record = _parsed(line)
    return isinstance(record, dict) and isinstance(record.get("step"), (int, float))


def _parsed(line: Any) -> Any:
    with suppress(ValueError, RecursionError):
        return json.loads(line)
