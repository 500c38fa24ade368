"""The trainer: where the clipper is called, and what is checkpointed."""

import inspect
import logging
from contextlib import ExitStack, contextmanager
from typing import Any, Callable, Dict, Iterator, Optional, Tuple, TypeVar

import torch
import torch.distributed as dist
from allennlp.training import GradientDescentTrainer, Trainer
from allennlp.training.trainer import TrainerCheckpoint

from allennlp_clip import amp, compat
from allennlp_clip.clippers.base import GradientClipper
from allennlp_clip.clippers.nonfinite import NonFiniteGradientError
from allennlp_clip.gradients.sharding import Engine
from allennlp_clip.gradients.step import Step
from allennlp_clip.reporting.recorder import Recorder
from allennlp_clip.training import checkpoint, config, run_folder
from allennlp_clip.training.accumulation import LockstepLoader, ScaledBackward

logger = logging.getLogger(__name__)

Function = TypeVar("Function", bound=Callable)


def _extends(stock: Callable) -> Callable[[Function], Function]:
    """Gives a method the signature of `stock` plus `gradient_clipper`, for FromParams to read."""

    def decorate(method: Function) -> Function:
        *named, kwargs = inspect.signature(stock).parameters.values()
        added = inspect.signature(method).parameters["gradient_clipper"]
        method.__signature__ = inspect.Signature([*named, added, kwargs])  # type: ignore
        return method

    return decorate


@Trainer.register("gradient_descent", constructor="from_partial_objects", exist_ok=True)
@Trainer.register("clipping_gradient_descent", constructor="from_partial_objects")
class ClippingGradientDescentTrainer(GradientDescentTrainer):
    """
    `GradientDescentTrainer` with one more argument, `gradient_clipper`. On each optimizer step it
    unscales, runs `rescale_gradients()`, calls the clipper and steps. Without a clipper it trains
    exactly as its parent does.
    """

    data_loader: Any
    _callbacks: list
    _scaler: Any
    _serialization_dir: Any

    @_extends(GradientDescentTrainer.__init__)
    def __init__(
        self, *args: Any, gradient_clipper: Optional[GradientClipper] = None, **kwargs: Any
    ) -> None:
        bound = inspect.signature(GradientDescentTrainer.__init__).bind(self, *args, **kwargs)
        bound.apply_defaults()
        settings = bound.arguments
        config.check_unknown_keys(settings["kwargs"])
        self.gradient_clipper = gradient_clipper
        self._cpu_amp = False
        if gradient_clipper is not None:
            config.check_beside_clipper(gradient_clipper, settings)
            self._cpu_amp = settings["use_amp"] and config.is_cpu(settings["cuda_device"])
            if self._cpu_amp:  # The parent would refuse it.
                compat.require_cpu_amp()
                settings["use_amp"] = False

        super().__init__(*bound.args[1:], **bound.kwargs)
        if gradient_clipper is not None:
            if self._cpu_amp and settings["grad_scaling"]:
                self._scaler = compat.cpu_scaler()
            self._attach(gradient_clipper)

    @classmethod
    @_extends(vars(GradientDescentTrainer)["from_partial_objects"].__func__)
    def from_partial_objects(
        cls, *args: Any, gradient_clipper: Optional[GradientClipper] = None, **kwargs: Any
    ) -> Trainer:
        if gradient_clipper is not None:
            kwargs["gradient_clipper"] = gradient_clipper
        return super().from_partial_objects(*args, **kwargs)

    def _attach(self, clipper: GradientClipper) -> None:
        clipper._check_once(self._gather())
        first = self._primary and not (self._distributed and dist.get_rank() > 0)
        self._recorder = Recorder(self._serialization_dir, clipper._to_params(), first)
        self._backward = ScaledBackward(self._serialization_dir)
        self._put_own_callbacks_last()
        self._has_lstm = any(isinstance(m, torch.nn.LSTM) for m in self.model.modules())
        self._in_loop = self._clipped_early = False
        self._measured: Optional[Step] = None
        self._norm_before: Optional[float] = None

        logger.info("Gradient clipper: %r", clipper)
        if config.is_limit(self._grad_norm):
            logger.info("grad_norm (%g) acts first, and the clipper after it.", self._grad_norm)
        if first and self._serialization_dir is not None:
            run_folder.release(self._serialization_dir)

    # One step

    def batch_outputs(self, batch: Any, for_training: bool) -> Dict[str, torch.Tensor]:
        if not (self._cpu_amp and self._in_loop):
            return super().batch_outputs(batch, for_training)
        with compat.cpu_autocast(self._has_lstm):
            return super().batch_outputs(batch, for_training)

    def rescale_gradients(self) -> Optional[float]:
        if self.gradient_clipper is None:
            return super().rescale_gradients()
        self._measured = step = self._unscaled(self.gradient_clipper)
        self._norm_before = norm = None
        if self._grad_norm:
            with torch.no_grad():
                norm = step.norm(step.everything, 2.0)
                if config.is_limit(self._grad_norm):
                    self._norm_before = norm
                    factor = self._grad_norm / (norm + 1e-6)  # As in torch's clip_grad_norm_.
                    if 0 < factor < 1:
                        step.scale(step.everything, factor)
        self._clipped_early = not self._in_loop
        if self._clipped_early:  # find-lr steps without calling clip_gradient().
            self.gradient_clipper(step)
            self._measured = None
        return norm

    def clip_gradient(self) -> None:
        clipper = self.gradient_clipper
        if clipper is None:
            super().clip_gradient()
            return
        step, self._measured = self._measured, None
        if self._clipped_early:
            self._clipped_early = False
            return
        if step is None or self._overrides("rescale_gradients", "clip_gradient"):
            step = self._unscaled(clipper)  # A subclass may have changed the gradients since.

        clipper._steps = self._recorder.steps_before(self._total_batches_completed)
        try:
            result = clipper(step)
        except NonFiniteGradientError as error:
            if error.result is not None:
                self._recorder.record(error.result, self._epochs_completed, self._norm_before)
            raise
        self._recorder.record(result, self._epochs_completed, self._norm_before)

    def _overrides(self, *methods: str) -> bool:
        return any(
            getattr(getattr(self, name), "__func__", None) is not _OWN_METHODS[name]
            for name in methods
        )

    def _unscaled(self, clipper: GradientClipper) -> Step:
        step = self._gather()
        orders = clipper._orders() | ({2.0} if self._grad_norm else set())
        with torch.no_grad():
            step.prepare(orders, self._backward.take_correction())
        return step

    def _gather(self) -> Step:
        wrapped, engine = self._ddp_wrapped_model, None
        if wrapped is not None and wrapped.is_sharded:
            engine = Engine(None, type(wrapped).__name__)
        elif self._distributed:
            engine = Engine(None, None)
        # find-lr never scales its loss. A disabled scaler scales nothing either.
        scaler = self._scaler if amp.has_scaled(self._scaler) else None
        named = list(self._pytorch_model.named_parameters())
        step = Step(named, self.optimizer, scaler, engine)
        if step.unlisted:  # The optimizer also trains tensors from outside the model.
            named += [(f"optimizer_only.{i}", tensor) for i, tensor in enumerate(step.unlisted)]
            step = Step(named, self.optimizer, scaler, engine)
        return step

    # The loop around it

    def train(self) -> Dict[str, Any]:
        if self.gradient_clipper is not None:
            self._put_own_callbacks_last()
        return super().train()

    def _try_train(self) -> Tuple[Dict[str, Any], int]:
        if self.gradient_clipper is None:
            return super()._try_train()
        with self._looping(), self._recorder.training(self._callbacks):
            return super()._try_train()

    def _train_epoch(self, epoch: int) -> Dict[str, float]:
        if self.gradient_clipper is None:
            return super()._train_epoch(epoch)
        with self._looping(), ExitStack() as stack:
            if self._distributed and self._num_gradient_accumulation_steps > 1:
                stack.callback(setattr, self, "data_loader", self.data_loader)
                self.data_loader = LockstepLoader(self.data_loader, self.cuda_device)
            metrics = super()._train_epoch(epoch)
        if self._epochs_completed < self._start_after_epochs_completed:
            return metrics  # An epoch that is only replayed, on the way to a checkpoint.
        return {**metrics, **self._recorder.finish_epoch()}

    @contextmanager
    def _looping(self) -> Iterator[None]:
        before, self._in_loop = self._in_loop, True
        try:
            yield
        finally:
            self._in_loop = before

    def _put_own_callbacks_last(self) -> None:
        """AllenNLP restores callbacks by position, and the user's own backward pass comes first."""
        own = [self._backward, self._recorder]
        self._callbacks = [c for c in self._callbacks if c not in own] + own

    # Checkpoints

    def get_checkpoint_state(self) -> Optional[TrainerCheckpoint]:
        state = super().get_checkpoint_state()
        if state is not None and self.gradient_clipper is not None:
            added = checkpoint.save(self.gradient_clipper, self._scaler, self._recorder)
            state.trainer_state.update(added)
        return state

    def _maybe_restore_checkpoint(self) -> None:
        with checkpoint.watching(self._checkpointer) as loaded:
            super()._maybe_restore_checkpoint()
        for trainer_state in loaded:
            if self.gradient_clipper is None:
                checkpoint.warn_if_clipped(trainer_state)
            else:
                checkpoint.load(trainer_state, self.gradient_clipper, self._scaler, self._recorder)


_OWN_METHODS = dict(vars(ClippingGradientDescentTrainer))
