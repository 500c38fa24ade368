"""What a run's framework says of it: its settings, its epochs and how it ended."""

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Dict, List, NamedTuple, Optional

from allennlp_clip.runlog import files


class Epoch(NamedTuple):
    number: int
    loss: Optional[float]
    score: Optional[float]
    """The validation metric."""


@dataclass
class Outcome:
    finished: bool = False
    error: Optional[str] = None
    settings: Dict[str, Any] = field(default_factory=dict)
    """Flat, under dotted keys."""
    metric: Optional[str] = None
    higher_is_better: bool = False
    score: Optional[float] = None
    """The last value of the validation metric."""
    epochs: List[Epoch] = field(default_factory=list)


def read_outcome(folder: Path) -> Outcome:
    error_file = folder / files.ERROR_NAME
    error = error_file.read_text("utf-8", "replace").strip() if error_file.is_file() else None
    summary, config = _object(folder / files.SUMMARY_NAME), _object(folder / "config.json")
    finished = error is None and (bool(summary) or (folder / "metrics.json").is_file())
    trainer = config["trainer"] if isinstance(config.get("trainer"), dict) else {}
    if summary and not trainer:
        settings, score = flattened(summary.get("settings", {})), _number(summary.get("score"))
        return Outcome(finished, error, settings, summary.get("metric"), score=score)

    wanted = trainer.get("validation_metric", "-loss")
    signed = str(wanted[0] if isinstance(wanted, list) and wanted else wanted)
    key, epochs = f"validation_{signed[1:]}", []
    for path in folder.glob("metrics_epoch_*.json"):
        number, metrics = path.stem.rpartition("_")[2], _object(path)
        if number.isdigit() and metrics:
            epochs.append(
                Epoch(int(number), *(_number(metrics.get(k)) for k in ("training_loss", key)))
            )
    epochs.sort()
    last = _number(_object(folder / "metrics.json").get(key))
    score = next((epoch.score for epoch in reversed(epochs) if epoch.score is not None), last)
    settings = flattened(config) if trainer else {}
    return Outcome(finished, error, settings, signed[1:], signed[0] == "+", score, epochs)


def flattened(settings: Any, prefix: str = "") -> Dict[str, Any]:
    if not isinstance(settings, dict):
        return {prefix[:-1]: settings}
    found: Dict[str, Any] = {}
    for key, value in settings.items():
        found.update(flattened(value, f"{prefix}{key}."))
    return found


def _object(path: Path) -> Dict[str, Any]:
    found = files.read_json(path)
    return found if isinstance(found, dict) else {}


def _number(value: Any) -> Optional[float]:
    """NaN counts as infinity, which is as bad and can be compared."""
    if type(value) not in (int, float):
        return None
    return math.inf if math.isnan(value) else float(value)
