"""Reads the file in which W&B keeps a run, through W&B's own library."""

import json
import shutil
import subprocess
import tempfile
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Dict, Iterator, Optional

from allennlp_clip.reporting.readers import table
from allennlp_clip.reporting.run import Run, flattened
from allennlp_clip.storage.log.decoding import ReportError

Record = Dict[str, Any]

_INTERRUPTED = 255  # The exit code that W&B gives to Ctrl-C.


def find(folder: Path) -> Optional[Path]:
    """Returns the file in which W&B keeps a run, if the folder has one."""
    return next(folder.glob("run-*.wandb"), None)


def read(path: Path, run: Run) -> None:
    """Reads a run's history, settings and exit code."""
    if find_spec("wandb") is None:
        raise ReportError(f"Reading {path} needs W&B: pip install wandb")
    has_a_reader_in_python = find_spec("wandb.sdk.internal.datastore") is not None
    history, exit_code = [], None
    for record in (_from_datastore if has_a_reader_in_python else _from_inspector)(path, run):
        for config in (record.get("run", {}).get("config", {}), record.get("config", {})):
            settings = flattened(config.get("update", {}))
            run.settings.update({key: settings[key] for key in settings if key[:1] != "_"})
        history += [record["history"].get("item", {})] if "history" in record else []
        exit_code = record["exit"].get("exit_code", 0) if "exit" in record else exit_code
    table.add_rows(history, run)
    run.finished = exit_code == 0
    if exit_code:
        run.error = (
            "KeyboardInterrupt" if exit_code == _INTERRUPTED else f"It exited with {exit_code}."
        )


def _from_inspector(path: Path, run: Run) -> Iterator[Record]:
    """Newer versions read the file only in their own program, which is told to send nothing."""
    program = import_module("wandb.util").get_core_path()
    options = "leet", "inspect", "--no-observability", "--json", "--run-file", str(path.resolve())
    done = subprocess.run([program, *options], capture_output=True)
    complaint = done.stderr.decode(errors="replace").strip()
    if done.returncode:
        raise ReportError(f"W&B cannot read {path}. Upgrade wandb. It said: {complaint:.200}")
    if "corrupt" in complaint:
        run.unreadable.append(f"{path} is damaged, and a part of it was passed over.")
    return map(json.loads, done.stdout.splitlines())


def _from_datastore(path: Path, run: Run) -> Iterator[Record]:
    """Older versions have a reader in Python. Its records are given the inspector's shape."""
    store = import_module("wandb.sdk.internal.datastore").DataStore()
    kind = import_module("wandb.proto.wandb_internal_pb2").Record
    with tempfile.TemporaryDirectory() as folder:
        try:
            store.open_for_scan(shutil.copyfile(path, Path(folder, path.name)))  # It may write.
            for record in map(kind.FromString, iter(store.scan_data, None)):
                settings = _items([*record.run.config.update, *record.config.update])
                yield {"config": {"update": settings}}
                if record.HasField("history"):
                    yield {"history": {"item": _items(record.history.item)}}
                if record.HasField("exit"):
                    yield {"exit": {"exit_code": record.exit.exit_code}}
        except Exception:  # It has no error of its own. The last block may be half written.
            if not store.in_last_block():
                run.unreadable.append(f"{path} is damaged, and cannot be read to its end.")
        finally:
            store.close()


def _items(items: Any) -> Dict[str, Any]:
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}
