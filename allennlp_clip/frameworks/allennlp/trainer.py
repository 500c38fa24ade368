"""AllenNLP's trainer, translated onto the pipeline."""

import inspect
import logging
from collections import deque
from contextlib import ExitStack
from typing import Any, Callable, Deque, Dict, List, Optional, Tuple, TypeVar

import torch

from allennlp.training import GradientDescentTrainer, Trainer
from allennlp.training.trainer import TrainerCheckpoint
from allennlp_clip.callbacks.guard.guard import DivergenceError
from allennlp_clip.frameworks.allennlp import batch_text, checkpoint, config, run_folder
from allennlp_clip.frameworks.allennlp.callback import MetricsCallback
from allennlp_clip.frameworks.allennlp.lockstep import LockstepLoader
from allennlp_clip.frameworks.allennlp.patches.schedulers import (
    forget_saved_methods,
    stepping_before_clipping,
)
from allennlp_clip.frameworks.allennlp.precision import Precision, ScaledBackward
from allennlp_clip.gradients.losses import BatchLosses
from allennlp_clip.gradients.optim import amp
from allennlp_clip.gradients.optim.rates import RateSetting
from allennlp_clip.gradients.ranks.sharding import Replicas, Shards, says_it_is_sharded
from allennlp_clip.gradients.step import StepGradients
from allennlp_clip.patching import Patch, Patches
from allennlp_clip.pipeline import Pipeline
from allennlp_clip.rules.base import GradientClipper
from allennlp_clip.rules.running.ownership import clipper_for_new_run
from allennlp_clip.rules.running.skips import NonFiniteGradientError
from allennlp_clip.storage.log.lines import finite

logger = logging.getLogger(__name__)

Function = TypeVar("Function", bound=Callable)


def _extends(stock: Callable) -> Callable[[Function], Function]:
    """Gives a method the signature of `stock` plus its own keywords, for FromParams to read."""

    def decorate(method: Function) -> Function:
        *named, kwargs = inspect.signature(stock).parameters.values()
        own = inspect.signature(method).parameters.values()
        added = [parameter for parameter in own if parameter.kind == parameter.KEYWORD_ONLY]
        method.__signature__ = inspect.Signature([*named, *added, kwargs])  # type: ignore
        return method

    return decorate


@Trainer.register("gradient_descent", constructor="from_partial_objects", exist_ok=True)
@Trainer.register("clipping_gradient_descent", constructor="from_partial_objects")
class ClippingGradientDescentTrainer(GradientDescentTrainer):
    """
    `GradientDescentTrainer` with two more arguments, `gradient_clipper` and `amp_dtype`. On each
    step, `rescale_gradients()` unscales and applies `grad_norm`, and `clip_gradient()` calls the
    clipper. Without a clipper it trains exactly as its parent does.
    """

    data_loader: Any
    _callbacks: list
    _scaler: Any
    _serialization_dir: Any

    @_extends(GradientDescentTrainer.__init__)
    def __init__(
        self,
        *args: Any,
        amp_dtype: Optional[str] = None,
        gradient_clipper: Optional[GradientClipper] = None,
        **kwargs: Any,
    ) -> None:
        bound = inspect.signature(GradientDescentTrainer.__init__).bind(self, *args, **kwargs)
        bound.apply_defaults()
        settings = bound.arguments
        config.check_unknown_keys(settings["kwargs"])
        config.check_amp_dtype(amp_dtype, settings["use_amp"], gradient_clipper is not None)
        self.gradient_clipper = gradient_clipper
        if gradient_clipper is not None:
            config.check_beside_clipper(gradient_clipper, settings)
            self._precision = Precision(settings, amp_dtype)
        super().__init__(*bound.args[1:], **bound.kwargs)
        if gradient_clipper is not None:
            self.gradient_clipper = clipper_for_new_run(gradient_clipper)
            self._attach(self.gradient_clipper)

    @classmethod
    @_extends(vars(GradientDescentTrainer)["from_partial_objects"].__func__)
    def from_partial_objects(
        cls,
        *args: Any,
        amp_dtype: Optional[str] = None,
        gradient_clipper: Optional[GradientClipper] = None,
        **kwargs: Any,
    ) -> Trainer:
        """Builds the trainer from a config, as the stock one does, with our two keys as well."""
        added = {"amp_dtype": amp_dtype, "gradient_clipper": gradient_clipper}
        kwargs.update({key: value for key, value in added.items() if value is not None})
        return super().from_partial_objects(*args, **kwargs)

    def _attach(self, clipper: GradientClipper) -> None:
        """Makes the pipeline, checks the block against the model, and adds our callbacks."""
        clipper.completed_steps = 0
        self.clipping_pipeline = Pipeline(clipper, self._serialization_dir, self._describe)
        self._process_group = self._declare_processes()
        self.clipping_pipeline.bind(self._pytorch_model, self.optimizer, self._process_group)
        self._scaler = self._scaler or self._precision.new_scaler()
        self._scaled_backward = ScaledBackward(self._serialization_dir)
        self._clip_metrics = MetricsCallback(self._serialization_dir)
        self._put_own_callbacks_last()
        self._batch_losses: Deque[torch.Tensor] = deque(
            maxlen=self._num_gradient_accumulation_steps
        )
        self._line_in_log: Dict[str, Any] = {}
        self._rescales_since_clipping = 0
        self._step_patches = Patches()
        self._patch_batch_outputs()

        logger.info("Gradient clipper: %r", clipper)
        if config.is_limit(self._grad_norm):
            logger.info("grad_norm (%g) acts first, and the clipper after it.", self._grad_norm)
        if self._primary and self._serialization_dir is not None:
            run_folder.discard_replaced(self._serialization_dir)
        if self._checkpointer is not None:
            checkpoint.spare_the_good_one(self._checkpointer, self.clipping_pipeline)

    def __setstate__(self, state: Dict[str, Any]) -> None:
        vars(self).update(state)
        if self.gradient_clipper is not None:
            self._patch_batch_outputs()

    def _patch_batch_outputs(self) -> None:
        """Wraps `batch_outputs`, outside any subclass's override, so that we see the final loss."""
        Patch(self, "batch_outputs", self._watch_batch)

    def _declare_processes(self) -> Any:
        wrapped, model = self._ddp_wrapped_model, self._pytorch_model
        if wrapped is None:
            return None
        group = getattr(model, "process_group", None)
        if wrapped.is_sharded and not any(map(says_it_is_sharded, model.parameters())):
            return Shards(group, type(wrapped).__name__)
        return Replicas(group)

    def _describe(self, batch: Any) -> List[str]:
        return batch_text.describe(
            batch, self.model.vocab, getattr(self.data_loader, "reader", None)
        )

    # One step

    def _watch_batch(self, stock: Callable, batch: Any, for_training: bool) -> Dict[str, Any]:
        """Runs a batch under our autocast, and keeps its loss for the clipper."""
        with self._precision.autocast(self.model):
            outputs = stock(batch, for_training)
        if not for_training:
            return outputs
        self.clipping_pipeline.observe(batch=batch)
        self._batch_losses.append(outputs["loss"].detach().float())
        # The loop would stop at a NaN. It gets a 0 that still runs the backward pass, which the
        # other ranks wait for, and the clipper is given the true loss. To ask first would sync.
        for key in outputs.keys() & {"loss", "reg_loss"}:
            if isinstance(outputs[key], torch.Tensor):
                outputs[key] = outputs[key].nan_to_num(0.0, 0.0, 0.0)
        return outputs

    def rescale_gradients(self) -> Optional[float]:
        """Unscales the gradients, and applies `grad_norm`. Returns their norm if that is set."""
        if self.gradient_clipper is None:
            return super().rescale_gradients()
        self._rescales_since_clipping += 1
        if self._rescales_since_clipping == 3:
            logger.warning("Nothing is being clipped: this loop never calls clip_gradient().")
        if self._scaler_in_use() is None and not self._grad_norm:
            return None
        return self._rescale(self._scaled_backward.take_correction(), self._grad_norm)

    def _rescale(self, correction: float, grad_norm: Any) -> Optional[float]:
        """Unscales the gradients, multiplies them by `correction`, and applies `grad_norm`."""
        scaler = self._scaler_in_use()
        setup = self.clipping_pipeline.bind(
            self._pytorch_model, self.optimizer, self._process_group
        )
        step = StepGradients(setup, scaler)
        norm = None
        with torch.no_grad():
            step.unscale()
            step.scale(step.everything, correction)
            if grad_norm:
                step.measure([2.0])
                norm = step.measured.norm(step.everything, 2.0)
            if norm is not None and config.is_limit(grad_norm):
                self._line_in_log = {"norm_before_grad_norm": finite(norm)}
                factor = grad_norm / (norm + 1e-6)  # As in torch's clip_grad_norm_.
                if 0 < factor < 1:
                    step.scale(step.everything, factor)
            step.write()
        return norm

    def clip_gradient(self) -> None:
        """Runs the first half of the pipeline's step, which clips."""
        if self.gradient_clipper is None:
            super().clip_gradient()
            return
        correction = self._scaled_backward.take_correction()
        if correction != 1:  # A subclass has replaced `rescale_gradients`.
            self._rescale(correction, grad_norm=False)
        pipeline = self.clipping_pipeline
        pipeline.replace_clipper(self.gradient_clipper)
        pipeline.join_run(self._total_batches_completed)
        losses, self._rescales_since_clipping = self._batch_losses, 0
        result = pipeline.before_step(
            self._pytorch_model,
            self.optimizer,
            self._scaler_in_use(),
            loss=BatchLosses(loss / len(losses) for loss in losses) or None,
            process_group=self._process_group,
            log={"epoch": self._epochs_completed, **self._line_in_log},
        )
        losses.clear()
        if self._grad_clipping is not None and not result.skipped:  # The block only watches.
            torch.nn.utils.clip_grad_value_(self.model.parameters(), self._grad_clipping)
        if not self._step_patches:  # AllenNLP has no hook straight after the step.
            for stepper in filter(None, [self.optimizer, self._scaler]):
                self._step_patches.add(stepper, "step", self._end_step)

    def _end_step(self, step: Callable, *args: Any, **kwargs: Any) -> Any:
        outcome = step(*args, **kwargs)
        result = self.clipping_pipeline.after_step()
        if result is not None:
            self._clip_metrics.add(self.clipping_pipeline.clipper.completed_steps, result)
        return outcome

    def _scaler_in_use(self) -> Any:
        """Returns the scaler if it has scaled a loss, which under find-lr it never has."""
        return self._scaler if amp.has_scaled(self._scaler) else None

    # The loop around it

    def train(self) -> Dict[str, Any]:
        """Trains as the stock trainer does."""
        if self.gradient_clipper is not None:
            self._put_own_callbacks_last()
        return super().train()

    def _try_train(self) -> Tuple[Dict[str, Any], int]:
        """Starts the pipeline before the stock loop, and finishes it however that ends."""
        if self.gradient_clipper is None:
            return super()._try_train()
        self.clipping_pipeline.start(
            self._pytorch_model,
            self.optimizer,
            self._scaler,
            process_group=self._process_group,
            averages=self._moving_average and self._moving_average._shadows,
        )
        self._clip_metrics.write_to(self._callbacks if self._primary else [])
        try:
            outcome = super()._try_train()
        except BaseException as error:
            self.clipping_pipeline.finish(error)
            if isinstance(error, (NonFiniteGradientError, DivergenceError)):
                self._clip_metrics.explain_failure()
            raise
        finally:
            self._clip_metrics.flush()
            self._step_patches.remove()
        self.clipping_pipeline.finish()
        return outcome

    def _train_epoch(self, epoch: int) -> Dict[str, float]:
        """Runs the stock epoch, and adds the metrics of clipping to its own."""
        if self.gradient_clipper is None:
            return super()._train_epoch(epoch)
        with ExitStack() as stack:
            stack.enter_context(
                stepping_before_clipping(
                    self, self._schedulers(), lambda: self._total_batches_completed + 1
                )
            )
            if self._distributed and self._num_gradient_accumulation_steps > 1:
                stack.callback(setattr, self, "data_loader", self.data_loader)
                self.data_loader = LockstepLoader(self.data_loader, self.cuda_device)
            metrics = super()._train_epoch(epoch)
        if self._epochs_completed < self._start_after_epochs_completed:
            return metrics  # An epoch that is only replayed, on the way to a checkpoint.
        return {**metrics, **self._clip_metrics.finish_epoch()}

    def _schedulers(self) -> List[Any]:
        return list(filter(None, [self._learning_rate_scheduler, self._momentum_scheduler]))

    def _put_own_callbacks_last(self) -> None:
        """
        Moves our two callbacks behind the user's.

        AllenNLP restores callbacks by position, and the user's own backward pass comes first.
        """
        own = [self._scaled_backward, self._clip_metrics]
        self._callbacks = [c for c in self._callbacks if c not in own] + own

    # Checkpoints

    def get_checkpoint_state(self) -> Optional[TrainerCheckpoint]:
        """Returns the stock state, with the pipeline's and the scaler's added."""
        state = super().get_checkpoint_state()
        if state is not None and self.gradient_clipper is not None:
            if self._checkpointer is not None:
                position = self._epochs_completed, self._batches_in_epoch_completed
                path = checkpoint.path_of(self._checkpointer, *position)
                self.clipping_pipeline.note_checkpoint(path)
            added = checkpoint.save(self.clipping_pipeline, self._scaler, self._clip_metrics.epoch)
            state.trainer_state.update(added)
        return state

    def _maybe_restore_checkpoint(self) -> None:
        """Restores any checkpoint as the stock trainer does, and then our part of it."""
        given = RateSetting.of(self.optimizer)
        with checkpoint.watching(self._checkpointer) as loaded:
            super()._maybe_restore_checkpoint()
        for saved in loaded:
            forget_saved_methods(self._schedulers())
            if self.gradient_clipper is None:
                checkpoint.warn_if_clipped(saved)
            else:
                self._clip_metrics.epoch = checkpoint.load(
                    saved, self.clipping_pipeline, self._scaler
                )
                self.clipping_pipeline.checks.note_load(given, RateSetting.of(self.optimizer))
