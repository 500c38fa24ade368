"""Turns a step's result into a line of the step log."""

import heapq
import math
from typing import Any, Dict, Optional

from allennlp_clip.results import PartResult, StepRecord
from allennlp_clip.storage.log import files

_FEW_PARTS = 64  # Up to this many are listed on every step.
_INTERVAL = 200
_LARGEST_PARTS = 5
_BYTES_A_STEP = 1500
_SAVED_LISTINGS = 8
_DEEPEST = 6  # It ends a value that holds itself.


def line(record: StepRecord) -> Dict[str, Any]:
    """Returns a step's line of the log, without its parts."""
    result = record.result
    found = {
        "step": record.step,
        **_clipping(result.norm, result.threshold, result.clipped),
        "skipped": result.skipped,
        "largest": result.largest,
        "loss": finite(result.loss),
        "norm_after": finite(result.norm_after),
        "format_version": files.LOG_VERSION,
        "epoch": 0,
        "learning_rate": finite(record.learning_rate),
    }
    if record.is_measured:
        found["learning_rate_factor"] = result.learning_rate_factor
        found["learning_rate_in_force"] = finite(record.rate_in_force)
        found["update_ratio"] = finite(result.update_ratio)
        found["median_norm"] = finite(result.median_norm and float(f"{result.median_norm:.3g}"))
    more = dict(record.log)
    if result.loss_scale is not None:
        more["loss_scale"] = result.loss_scale
    if result.nonfinite_batches:
        more["nonfinite_batches"] = result.nonfinite_batches
    if result.reason is not None:
        more["reason"] = str(result.reason)
    if record.metric is not None:
        more["metric"] = record.metric
    if result.rollback is not None:
        more["rollback"] = result.rollback._asdict()
    if record.diverged_since is not None:
        more["diverged_since"] = record.diverged_since
    for key, value in more.items():
        found[str(key)] = loggable(value, 1)
    return found


def loggable(value: Any, depth: int = 0) -> Any:
    """Turns any value into one that JSON can hold. It never raises."""
    if type(value) in (int, str):
        return value
    try:
        value = value.tolist() if hasattr(value, "tolist") else value
        if isinstance(value, dict) and depth < _DEEPEST:
            return {str(key): loggable(item, depth + 1) for key, item in value.items()}
        if isinstance(value, (list, tuple)) and depth < _DEEPEST:
            return [loggable(item, depth + 1) for item in value]
        if isinstance(value, float):
            return finite(value)
        return value if value is None or isinstance(value, (bool, int, str)) else repr(value)
    except Exception as error:
        return f"({type(error).__name__})"


def finite(value: Optional[float]) -> Optional[float]:
    """Returns a number as a float, or `None` if it is not finite."""
    return float(value) if value is not None and math.isfinite(value) else None


class PartLister:
    """
    Lists many parts only at intervals and on spikes. A budget of bytes, which each step adds to,
    bounds the log even if most steps are spikes.
    """

    def __init__(self, every: Optional[int], overspent: float = 0.0) -> None:
        self._every = every
        self.overspent = overspent

    def entries(self, step: int, parts: Dict[str, PartResult], is_spike: bool) -> Dict[str, Any]:
        """Returns the keys that describe a step's parts."""
        if not parts:
            return {}
        if self._every == 1 or (self._every is None and len(parts) <= _FEW_PARTS):
            return {"parts": {str(name): _clipping(*part) for name, part in parts.items()}}
        self.overspent = max(0.0, self.overspent - _BYTES_A_STEP)
        found: Dict[str, Any] = {"parts_clipped": sum(bool(p.clipped) for p in parts.values())}
        is_due = (step - 1) % (self._every or _INTERVAL) == 0
        if not (is_due or is_spike):
            return found
        size = sum(len(str(name)) + 65 for name in parts)
        if self.overspent < _SAVED_LISTINGS * size or (is_due and self._every):
            self.overspent += size
            return {**found, "parts": {str(name): _brief(part) for name, part in parts.items()}}
        largest = heapq.nlargest(_LARGEST_PARTS, parts, key=lambda name: parts[name].norm)
        self.overspent += size * _LARGEST_PARTS / len(parts)
        return {**found, "largest_parts": {str(name): _brief(parts[name]) for name in largest}}


def _clipping(norm: float, threshold: Optional[float], clipped: bool) -> Dict[str, Any]:
    return {"norm": finite(norm), "threshold": finite(threshold), "clipped": bool(clipped)}


def _brief(part: PartResult) -> Dict[str, Any]:
    """Returns a part's values, to the eight digits that a float32 gradient has."""
    threshold = None if part.threshold is None else float(f"{part.threshold:.8g}")
    return _clipping(float(f"{part.norm:.8g}"), threshold, part.clipped)
