"""What happens around the optimizer's own step: its rate is lowered, and its update measured."""

import math
from dataclasses import replace
from typing import Any, Dict, List, Optional, Tuple

import torch
from torch import Tensor

from allennlp_clip.gradients.optim import optimizers
from allennlp_clip.gradients.optim.rate_factor import RateFactor
from allennlp_clip.gradients.update import UpdateMeter
from allennlp_clip.results import ClipResult, Update
from allennlp_clip.saving.snapshot import Trained

_MOST_BYTES_TO_REVIEW = 2 << 30


class Stepping:
    def __init__(self) -> None:
        self.rate = RateFactor()
        self.meter = UpdateMeter(self.rate)
        self._copies: List[Tuple[Tensor, Tensor]] = []
        self._reported_step = 0

    def before(self, result: ClipResult, trained: Trained, asked: Any, ceiling: float) -> None:
        if result.skipped:
            self.meter.cancel()
            return
        self.rate.plan(
            optimizers.name_of(trained.optimizers), asked, result.learning_rate_factor, ceiling
        )
        weights = trained.weights().values() if self.meter.reviews else []
        if sum(each.numel() * each.element_size() for each in weights) <= _MOST_BYTES_TO_REVIEW:
            self._copies = [(each, each.to("cpu", copy=True)) for each in weights]

    @torch.no_grad()
    def after(self, result: ClipResult, trained: Trained) -> ClipResult:
        self.rate.end_step()
        self.meter.end()
        kept = self._review(trained) if self._copies else 1.0
        if kept < 1:
            trained.weights_written()
            self.rate.in_force = _times(self.rate.in_force, kept)
        update, ratio = self.meter.last, None
        if update is not None and update.step != self._reported_step:
            self._reported_step, ratio = update.step, update.ratio
        factor = 1.0 if result.skipped else self.rate.factor * kept
        return replace(result, learning_rate_factor=factor, update_ratio=ratio)

    def save(self, asked: Optional[float]) -> Dict[str, Any]:
        self.meter.read_now()
        last, direction = self.meter.last, self.meter.direction
        return {
            "highest_rate": self.rate.highest,
            "asked_rate": asked,
            "update": None if last is None else list(last),
            "direction": None if direction is None else torch.tensor(direction, device="cpu"),
        }

    def load(self, saved: Dict[str, Any], asked: Optional[float]) -> None:
        self.meter.let_go()
        self.rate.resume(saved.get("highest_rate", 0.0), saved.get("asked_rate", asked))
        self.meter.last = Update(*saved["update"]) if saved.get("update") else None
        direction = saved.get("direction")
        self.meter.direction = None if direction is None else direction.numpy()
        self._reported_step = self.meter.last.step if self.meter.last else 0

    def forget_update(self) -> None:
        """After a roll-back, it says nothing of the weights as they now are."""
        self.meter.read_now()
        self.meter.last = self.meter.direction = None

    def let_go(self) -> None:
        self.rate.end_step()
        self.meter.let_go()
        self._copies = []

    def _review(self, trained: Trained) -> float:
        """Shortens the step that has just been taken, if a rule asks to."""
        copies, self._copies = self._copies, []
        self.meter.read_now()
        update = self.meter.last
        if update is None or not math.isfinite(update.ratio):
            return 1.0
        kept = min(1.0, *(review(update) for review in self.meter.reviews))
        if kept < 1:
            twins = trained.copies_in_optimizers()
            for weights, copy in copies:
                wide = torch.promote_types(copy.dtype, torch.float32)
                copy.copy_(copy.to(wide).lerp(weights.to("cpu", wide), kept))
            for weights, copy in copies:  # Only now, since some may share memory.
                weights.copy_(copy)
            for twin, weights in twins:
                twin.copy_(weights)
            self.meter.last = update._replace(
                ratio=update.ratio * kept,
                loss_drop=_times(update.loss_drop, kept),
                learning_rate=_times(update.learning_rate, kept),
            )
        return kept


def _times(value: Optional[float], factor: float) -> Optional[float]:
    return None if value is None else value * factor
