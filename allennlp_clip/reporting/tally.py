"""Running figures over a stretch of steps."""

import statistics
from typing import Any, Dict, List, Optional

import torch

from allennlp_clip.results import ClipResult

EPOCH_KEYS = ("grad_norm_median", "grad_norm_max", "clip_rate", "clip_threshold", "skipped_steps")


class Tally:
    def __init__(self) -> None:
        self.norms: List[float] = []
        self.clipped = 0
        self.skipped = 0
        self.threshold: Optional[float] = None

    @property
    def steps(self) -> int:
        return len(self.norms) + self.skipped

    @property
    def clip_rate(self) -> float:
        return self.clipped / self.steps

    def add(self, result: ClipResult) -> None:
        if result.skipped:
            self.skipped += 1
            return
        self.norms.append(result.norm)
        self.clipped += bool(result.clipped)
        if result.threshold is not None:
            self.threshold = float(result.threshold)

    def epoch_metrics(self) -> Dict[str, float]:
        if not self.steps:
            return {}
        median = statistics.median(self.norms) if self.norms else None
        largest = max(self.norms, default=None)
        figures = (median, largest, self.clip_rate, self.threshold, self.skipped)
        return {key: value for key, value in zip(EPOCH_KEYS, figures) if value is not None}

    def interval_metrics(self) -> Dict[str, float]:
        figures = {
            "norm": self.norms[-1] if self.norms else None,
            "norm_max": max(self.norms, default=None),
            "threshold": self.threshold,
            "clip_rate": self.clip_rate,
            "skipped_steps": self.skipped,
        }
        return {key: value for key, value in figures.items() if value is not None}

    def save(self) -> Dict[str, Any]:
        return {
            "norms": torch.tensor(self.norms, dtype=torch.float64, device="cpu"),
            "clipped": self.clipped,
            "skipped": self.skipped,
            "threshold": self.threshold,
        }

    def load(self, saved: Dict[str, Any]) -> None:
        self.norms = saved["norms"].tolist()
        self.clipped, self.skipped = saved["clipped"], saved["skipped"]
        self.threshold = saved["threshold"]
