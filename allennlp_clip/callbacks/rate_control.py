"""What happens around the optimizer's own step: its rate is lowered, and its update measured."""

import math
from typing import Optional

import torch

from allennlp_clip.gradients.optim.rate_factor import RateFactor
from allennlp_clip.gradients.optim.rates import Rates
from allennlp_clip.gradients.tensors.dtensors import local_part
from allennlp_clip.gradients.update import UpdateMeter
from allennlp_clip.record import StepRecord
from allennlp_clip.results import Update, amended
from allennlp_clip.storage.schema import RateState
from allennlp_clip.storage.snapshots.copies import TensorsCopy
from allennlp_clip.storage.snapshots.trained import Trained

_MOST_BYTES_TO_REVIEW = 2 << 30


class RateControl:
    def __init__(self) -> None:
        self.rate = RateFactor()
        self.meter = UpdateMeter(self.rate)
        self._weights: Optional[TensorsCopy] = None
        self._reported_step = 0
        self._asked: Optional[float] = None

    def lower(self, record: StepRecord, trained: Trained, rates: Rates, ceiling: float) -> None:
        if record.result.skipped:
            self.meter.cancel()
            return
        wanted = record.result.learning_rate_factor
        self.rate.plan(trained.optimizers.name, rates, wanted, ceiling)
        if self.meter.reviews:
            size = sum(each.numel() * each.element_size() for each in trained.weights().values())
            self._weights = TensorsCopy(trained.weights) if size <= _MOST_BYTES_TO_REVIEW else None

    def measure(self, record: StepRecord, trained: Trained) -> None:
        self.rate.end_step()
        self.meter.end()
        weights, self._weights = self._weights, None
        kept = self._review(weights, trained) if weights else 1.0
        update, is_taken = self.meter.last, not record.result.skipped
        if update is not None and update.step != self._reported_step:
            self._reported_step, record.update = update.step, update
        record.is_measured = True
        record.rate_in_force = _times(self.rate.in_force, kept) if is_taken else None
        record.result = amended(
            record.result,
            learning_rate_factor=self.rate.factor * kept if is_taken else 1.0,
            update_ratio=record.update.ratio if record.update else None,
        )

    def save(self, trained: Optional[Trained]) -> RateState:
        self.meter.read_now()
        self._note_asked(trained)
        last, direction = self.meter.last, self.meter.direction
        return RateState(
            self.rate.highest,
            self._asked,
            None if last is None else list(last),
            None if direction is None else torch.tensor(direction, device="cpu"),
        )

    def load(self, saved: RateState, trained: Optional[Trained]) -> None:
        self.meter.let_go()
        self._note_asked(trained)
        self._asked = self._asked if saved.asked_rate is None else saved.asked_rate
        self.rate.resume(saved.highest_rate, self._asked)
        self.meter.last = Update(*saved.update) if saved.update else None
        self.meter.direction = None if saved.direction is None else saved.direction.numpy()
        self._reported_step = self.meter.last.step if self.meter.last else 0

    def forget_update(self) -> None:
        """After a roll-back, it says nothing of the weights as they now are."""
        self.meter.read_now()
        self.meter.last = self.meter.direction = None

    def let_go(self, trained: Optional[Trained]) -> None:
        self.rate.end_step()
        self.meter.let_go()
        self._note_asked(trained)
        self._weights = None

    def _note_asked(self, trained: Optional[Trained]) -> None:
        """The optimizer's as it now is, which a scheduler may have changed since the last step."""
        if trained is not None:
            self._asked = trained.optimizers.rates().highest

    @torch.no_grad()
    def _review(self, weights: TensorsCopy, trained: Trained) -> float:
        """Shortens the step that has just been taken, if a rule asks to."""
        self.meter.read_now()
        update = self.meter.last
        if update is None or not math.isfinite(update.ratio):
            return 1.0
        kept = min(1.0, *(review(update) for review in self.meter.reviews))
        if kept < 1:
            twins = trained.copies_in_states()
            weights.keep_share(kept)
            for twin, own in twins:
                local_part(twin).copy_(local_part(own))
            trained.weights_written()
            self.meter.last = update._replace(
                ratio=update.ratio * kept,
                loss_drop=_times(update.loss_drop, kept),
                learning_rate=_times(update.learning_rate, kept),
            )
        return kept


def _times(value: Optional[float], factor: float) -> Optional[float]:
    return None if value is None else value * factor
