"""What happens around the optimizer's own step: its rate is lowered, and its update measured."""

import math
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Dict, Optional

import torch

from allennlp_clip.callbacks.base import Callback
from allennlp_clip.callbacks.rate_advice import RateAdvice
from allennlp_clip.gradients.optim import amp, skipping
from allennlp_clip.gradients.optim.rates import RateFactor
from allennlp_clip.gradients.tensors.compat import local_part
from allennlp_clip.gradients.update import UpdateMeter
from allennlp_clip.patching import Patches
from allennlp_clip.results import StepRecord, Update
from allennlp_clip.storage import schema
from allennlp_clip.storage.schema import RateState
from allennlp_clip.storage.snapshots.copies import TensorsCopy
from allennlp_clip.storage.snapshots.training_state import TrainingState

if TYPE_CHECKING:
    from allennlp_clip.pipeline import Pipeline

_MAX_BYTES_TO_REVIEW = 2 << 30


class RateControl(Callback):
    """Applies a rule's `learning_rate_factor` and any ceiling, and measures each update."""

    def __init__(self, pipeline: "Pipeline") -> None:
        self._pipeline = pipeline
        self._patches = Patches()
        self.rate = RateFactor()
        self.meter = UpdateMeter(self.rate)
        self._weights_before: Optional[TensorsCopy] = None
        self._reported_step = 0
        self._advice = RateAdvice()
        self._asked_rate: Optional[float] = None

    def on_start(self, pipeline: "Pipeline") -> None:
        trained = pipeline.require_training()
        skipping.attach_step_hooks(trained.optimizers, self.rate, self._patches)
        if amp.is_enabled(trained.scaler):
            self._patches.add(trained.scaler, "step", skipping.step_with_our_hook)

    def before_clipping(self, record: StepRecord) -> None:
        if record.is_measured:
            self.rate.follow(record.learning_rate)
            record.meter = self.meter
            record.highest_rate, record.peak_rate = self.rate.highest, self.rate.peak
            record.rate_ceiling = self._pipeline.clipper.run_settings.max_learning_rate or math.inf

    def before_optimizer_step(self, record: StepRecord) -> None:
        if not record.is_measured or record.result.skipped:
            self.meter.cancel()
            return
        trained = self._pipeline.require_training()
        factor = record.result.learning_rate_factor
        assert record.rates is not None
        self.rate.plan(trained.optimizers.name, record.rates, factor, record.rate_ceiling)
        if self.meter.reviews:
            size = sum(
                tensor.numel() * tensor.element_size() for tensor in trained.weights().values()
            )
            if max(self._pipeline.ranks.from_each(size)) <= _MAX_BYTES_TO_REVIEW:
                self._weights_before = TensorsCopy(trained.weights)

    def after_optimizer_step(self, record: StepRecord) -> None:
        if not record.is_measured:
            return
        self.rate.end_step()
        self.meter.end()
        weights, self._weights_before = self._weights_before, None
        kept = self._review(weights, self._pipeline.require_training()) if weights else 1.0
        update, is_taken = self.meter.last, not record.result.skipped
        if update is not None and update.step != self._reported_step:
            self._reported_step, record.update = update.step, update
        record.rate_in_force = _times(self.rate.in_force, kept) if is_taken else None
        factor = self.rate.factor * kept if is_taken else 1.0
        record.result = replace(
            record.result,
            learning_rate_factor=factor,
            lowered_rate=record.rate_in_force if factor < 1 else None,
            update_ratio=record.update.ratio if record.update else None,
        )
        if is_taken and (factor < 1 or self._advice.logged_rate is not None):
            own_ceiling = self._pipeline.clipper.run_settings.max_learning_rate
            self._advice.note(record, self.rate.name, own_ceiling)

    def on_step_end(self, record: StepRecord) -> None:
        if record.result.rollback is not None:  # The update says nothing of the restored weights.
            self.meter.read_now()
            self.meter.last = self.meter.direction = None

    def on_finish(self, error: Optional[BaseException]) -> None:
        self.rate.end_step()
        self.meter.release()
        self._read_asked_rate()
        self._weights_before = None
        self._patches.remove()
        self._advice.say()

    def state_dict(self) -> Dict[str, Any]:
        self.meter.read_now()
        self._read_asked_rate()
        last, direction = self.meter.last, self.meter.direction
        state = RateState(
            self.rate.highest,
            self._asked_rate,
            None if last is None else list(last),
            None if direction is None else torch.tensor(direction, device="cpu"),
            self.rate.peak,
        )
        return schema.to_dict(state)

    def load_state_dict(self, state_dict: Dict[str, Any]) -> None:
        saved = schema.from_dict(RateState, state_dict)
        self.meter.release()
        self._read_asked_rate()
        if saved.asked_rate is not None:
            self._asked_rate = saved.asked_rate
        self.rate.resume(saved.highest_rate, saved.peak_rate, self._asked_rate)
        self.meter.last = Update(*saved.update) if saved.update else None
        self.meter.direction = None if saved.direction is None else saved.direction.numpy()
        self._reported_step = self.meter.last.step if self.meter.last else 0

    def _read_asked_rate(self) -> None:
        """Reads the optimizer's rate, which a scheduler may have changed since the last step."""
        if self._pipeline.training is not None:
            self._asked_rate = self._pipeline.training.optimizers.rates().highest

    @torch.no_grad()
    def _review(self, weights: TensorsCopy, trained: TrainingState) -> float:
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
