"""The files in a run's folder, and how to read records from one, however it was saved again."""

import gzip
import json
import os
import re
import zlib
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, Dict, Iterable, Iterator, NamedTuple, Optional

from allennlp_clip.runlog.decoding import open_text

LOG_NAME = "gradient_clipping.jsonl"
EXAMPLES_NAME = "_gradient_clipping_examples.jsonl"
"""It holds training text. Hugging Face's Trainer uploads no file whose name starts with `_`."""
RELEASED_EXAMPLES_NAME = "gradient_clipping_examples.jsonl"
ERROR_NAME = "gradient_clipping_error.txt"
SUMMARY_NAME = "gradient_clipping_summary.json"
LOG_VERSION = 2

HOLE = object()
"""Stands for records in whose place a crash has left NUL bytes."""

_BETWEEN_RECORDS = re.compile(r"[\s,\ufeff]*")

encode = json.JSONEncoder(allow_nan=False, separators=(",", ":")).encode


class ReportError(Exception):
    """A problem with the user's files, shown without a traceback."""


class Entry(NamedTuple):
    line: int
    record: Any


def find(path: Path) -> Optional[Path]:
    """`path`, or the same file gzipped."""
    return next((each for each in (path, Path(f"{path}.gz")) if each.exists()), None)


def find_examples(folder: Path) -> Optional[Path]:
    return find(folder / EXAMPLES_NAME) or find(folder / RELEASED_EXAMPLES_NAME)


def is_as_written(path: Path) -> bool:
    """Whether the file is UTF-8 with one record a line, so that lines can be added to it."""
    with open(path, "rb") as file:
        first = file.readline(1 << 24).strip(b"\0")
    if not first.endswith(b"\n") and first.startswith(b'{"') and not _parses(first):
        return not _parses(first.partition(b"\r")[0])  # Its only line is torn.
    return not first or (first.startswith(b"{") and b"\0" not in first and is_record(first))


def entries(path: Path) -> Iterator[Entry]:
    try:
        with open_text(path) as file:
            first = next((line for line in file if line.strip("\0 \t\r\n")), "")
        with open_text(path) as file:
            start = first.strip("\0 \t\r\n")
            is_one_document = start.startswith("[") or start == "{" or _is_columns(start)
            yield from _from_document(path, file.read()) if is_one_document else lines(path, file)
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise ReportError(f"{path} is a damaged gzip file ({error}).") from None


def lines(path: Path, source: Iterable[str], first_line: int = 1) -> Iterator[Entry]:
    for number, line in enumerate(source, first_line):
        if "\0" in line:  # Whatever touches the hole is torn, unless it is a whole record.
            before, after = line.partition("\0")[0], line.rpartition("\0")[2]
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
            raise ReportError(f"{path} is damaged: line {number} is not valid JSON.") from None
        yield Entry(number, record)


def read_json(path: Path) -> Any:
    """A small file's contents, or `None` if it is absent or damaged."""
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError):
        return None


def records(path: Path) -> Iterator[Dict[str, Any]]:
    return (entry.record for entry in entries(path) if isinstance(entry.record, dict))


def replace(path: Path, records: Iterable[Any]) -> None:
    with replacing(path) as file:
        file.writelines(f"{json.dumps(each, separators=(',', ':'))}\n".encode() for each in records)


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


def _from_document(path: Path, text: str) -> Iterator[Entry]:
    """Records that are pretty-printed, in an array, or in pandas' columns."""
    decoder, line, end = json.JSONDecoder(), 1, 0
    while True:
        between = _BETWEEN_RECORDS.match(text, end)
        start = between.end() if between else end
        if start == len(text):
            return
        line += text.count("\n", end, start)
        try:
            value, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            place = getattr(error, "lineno", line)
            raise ReportError(f"{path} is damaged: line {place} is not valid JSON.") from None
        if isinstance(value, dict) and isinstance(value.get("step"), dict):
            columns = {key: cells for key, cells in value.items() if isinstance(cells, dict)}
            value = [{key: columns[key].get(row) for key in columns} for row in value["step"]]
        for record in value if isinstance(value, list) else [value]:
            yield Entry(line, record)
        line += text.count("\n", start, end)


def _is_columns(line: Any) -> bool:
    return _parses(line) and isinstance(_field(json.loads(line), "step"), dict)


def is_record(line: Any) -> bool:
    return _parses(line) and isinstance(_field(json.loads(line), "step"), (int, float))


def _field(value: Any, key: str) -> Any:
    return value.get(key) if isinstance(value, dict) else None


def _parses(line: Any) -> bool:
    try:
        json.loads(line)
    except (ValueError, RecursionError):
        return False
    return True
