"""Reads the folders that W&B and MLflow keep for a run."""

import json
import struct
import zlib
from importlib import import_module
from pathlib import Path
from typing import Any, Iterator, Optional

from allennlp_clip.reporting.readers import table
from allennlp_clip.reporting.readers.log import Log
from allennlp_clip.storage.log.decoding import ReportError, read_text

_BLOCK, _HEADER = 32768, struct.Struct("<IHB")  # W&B's file is a LevelDB log, after 7 bytes.
_WHOLE, _LAST = 1, 4


def wandb_file(folder: Path) -> Optional[Path]:
    """Returns the file in which W&B keeps a run, if the folder has one."""
    return next(folder.glob("run-*.wandb"), None)


def read_wandb(path: Path, step_name: Optional[str]) -> Log:
    """Reads a run's history, settings and exit code from W&B's file."""
    try:
        records = import_module("wandb.proto.wandb_internal_pb2")
    except ImportError:
        raise ReportError(f"Reading {path} needs W&B: pip install wandb") from None
    log, rows, exit_code = Log("torch"), [], None
    for record in map(records.Record.FromString, _records(path)):
        for changes in (record.run.config, record.config):
            log.settings.update(_items(changes.update))
        if record.HasField("history"):
            rows.append((str(path), dict(_items(record.history.item))))
        exit_code = record.exit.exit_code if record.HasField("exit") else exit_code
    log.settings = {key: value for key, value in log.settings.items() if key[:1] != "_"}
    table.read_rows(rows, log, step_name or "_step" if rows else None)
    log.finished, log.error = exit_code == 0, f"It exited with {exit_code}." if exit_code else None
    return log


def is_mlflows(folder: Path) -> bool:
    """Returns whether a folder is a run in MLflow's file store."""
    return (folder / "meta.yaml").is_file() and (folder / "metrics").is_dir()


def read_mlflow(folder: Path) -> Log:
    """
    Reads a run in MLflow's file store.

    Its own library would need the whole store, where a user may have only one run.
    """
    log = Log("torch", finished="\nstatus: 3" in read_text(folder / "meta.yaml"))
    log.names["step"] = "step"
    for name, path in _files(folder / "metrics"):
        for number, line in enumerate(read_text(path).splitlines(keepends=True), 1):
            try:
                _, value, step, *_ = line.split()
                log.add(name, int(step), float(value))
            except ValueError:
                if line.strip() and line.endswith("\n"):  # Or else it is still being written.
                    raise ReportError(f"{path} is damaged at line {number}.") from None
    log.settings = {name: _setting(read_text(path)) for name, path in _files(folder / "params")}
    return log


def _files(folder: Path) -> Iterator[Any]:
    """Lists a folder's files by key. A key with a slash is in a subfolder."""
    paths = sorted(path for path in folder.rglob("[!.]*") if path.is_file())
    return ((path.relative_to(folder).as_posix(), path) for path in paths)


def _setting(text: str) -> Any:
    try:
        return float(text)
    except ValueError:
        return text


def _items(items: Any) -> Iterator[Any]:
    return ((item.key or ".".join(item.nested_key), json.loads(item.value_json)) for item in items)


def _records(path: Path) -> Iterator[bytes]:
    """
    Reads the records in W&B's file.

    W&B's library no longer has a reader for its own file, but only the records' classes.
    """
    with open(path, "rb") as file:
        file.seek(_HEADER.size)
        record = b""
        while True:
            room = -file.tell() % _BLOCK
            header = file.read(_HEADER.size + room * (room < _HEADER.size))[-_HEADER.size :]
            checksum, size, kind = _HEADER.unpack(header.ljust(_HEADER.size, b"\0"))
            data = file.read(size)
            if len(header) < _HEADER.size or len(data) < size:
                return  # The rest is still being written.
            if zlib.crc32(bytes([kind]) + data) != checksum:
                if (header + data + file.read(_BLOCK)).strip(b"\0") or file.read(1):
                    raise ReportError(f"{path} is damaged, at about byte {file.tell()}.")
                return
            record += data
            if kind in (_WHOLE, _LAST):
                yield record
                record = b""
