"""Clips inside `optimizer.step()`, for loops in plain torch, Fabric or Accelerate."""

from typing import Any, Callable, Iterator, Optional

from allennlp_clip.callbacks.batches import Describe
from allennlp_clip.frameworks import distributed_checkpoint
from allennlp_clip.frameworks.optimizer_state import StateInOptimizer
from allennlp_clip.gradients.optim import amp
from allennlp_clip.gradients.optim.optimizers import layers, only_delegates
from allennlp_clip.gradients.optim.parameters import Model
from allennlp_clip.gradients.optim.skipping import refuse_if_attached
from allennlp_clip.pipeline import Block, Folder, Pipeline
from allennlp_clip.rules.running.ownership import clipper_for_new_run


def attach(
    block: Block,
    model: Model,
    optimizer: Any,
    scaler: Any = None,
    log_dir: Folder = None,
    *,
    describe_batch: Optional[Describe] = None,
    process_group: Any = None,
    averages: Any = None,
) -> Pipeline:
    """
    Makes an optimizer clip as the block says.

    From now on, each `optimizer.step()` or `scaler.step(optimizer)` clips first, and
    `optimizer.state_dict()` holds the clipper's state.

    The returned pipeline's `observe(loss=, batch=)` takes what the optimizer cannot see.
    `averages` are the averages of the weights that a roll-back takes back too.
    """
    if isinstance(optimizer, (list, tuple)):
        raise TypeError(
            "attach() got several optimizers, but takes one. Attach a block to each. For one norm "
            "over all, call Pipeline(block, log_dir).clip(model, optimizers) before they step."
        )
    if not hasattr(optimizer, "param_groups"):
        raise TypeError(
            f"attach() got a {type(optimizer).__name__} as optimizer. Its arguments are: block, "
            "model, optimizer, scaler, log_dir."
        )
    scaler = amp.scaler_of(optimizer) if scaler is None else scaler
    is_scaled = amp.is_enabled(scaler)
    if isinstance(model, Iterator):  # It is read again when the optimizer gains a group.
        model = list(model)
    # Accelerate and Fabric step the optimizer that they wrap only when it is time to.
    stepping = next((layer for layer in layers(optimizer) if not only_delegates(layer)), optimizer)
    refuse_if_attached(stepping)
    pipeline = Pipeline(clipper_for_new_run(block), log_dir, describe_batch)
    pipeline.start(model, stepping, scaler, process_group=process_group, averages=averages)
    hooks = _Hooks(pipeline, model, stepping, scaler, process_group)
    pipeline.patches.add(stepping, "step", hooks.step)
    if is_scaled:
        pipeline.patches.add(scaler, "step", hooks.scaler_step)
    return pipeline


class _Hooks:
    def __init__(
        self, pipeline: Pipeline, model: Model, optimizer: Any, scaler: Any, process_group: Any
    ) -> None:
        self._pipeline = pipeline
        self._model = model
        self._optimizer = optimizer
        self._scaler, self._process_group = scaler, process_group
        self._scaler_is_stepping = False
        self._state = StateInOptimizer(pipeline, optimizer)

    def scaler_step(self, step: Callable, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        """Clips ahead of the scaler, which never calls the optimizer after an overflow."""
        is_ours = optimizer is self._optimizer or self._optimizer in layers(optimizer)
        if self._scaler_is_stepping or not is_ours:
            return step(optimizer, *args, **kwargs)
        self._clip(optimizer, self._scaler)
        self._scaler_is_stepping = True
        try:
            outcome = step(optimizer, *args, **kwargs)
        finally:
            self._scaler_is_stepping = False
        self._end_step()
        return outcome

    def step(self, step: Callable, *args: Any, **kwargs: Any) -> Any:
        """Clips before the optimizer's step, or after each run of its closure."""
        if self._scaler_is_stepping or distributed_checkpoint.is_making_room(self._optimizer):
            return step(*args, **kwargs)
        if args and callable(args[0]):
            args = (self._clipping(args[0]), *args[1:])
        elif kwargs.get("closure") is not None:
            kwargs["closure"] = self._clipping(kwargs["closure"])
        else:
            self._clip(self._optimizer, self._scaler)
        outcome = step(*args, **kwargs)
        self._end_step()
        return outcome

    def _clipping(self, closure: Callable) -> Callable:
        def clipping() -> Any:
            loss = closure()
            self._clip(self._optimizer, self._scaler, loss if _is_number(loss) else None)
            return loss

        return clipping

    def _clip(self, optimizer: Any, scaler: Any, loss: Any = None) -> None:
        """Runs the first half of the pipeline's step."""
        self._state.check_age()
        # A scaler that we were not given leaves this on a fused optimizer, which then unscales.
        scale = getattr(self._optimizer, "grad_scale", None)
        with self._pipeline.closing_on_error():
            self._pipeline.before_step(
                self._model,
                optimizer,
                scaler,
                loss=loss,
                loss_scale=1.0 if scale is None else float(scale),
                process_group=self._process_group,
            )

    def _end_step(self) -> None:
        with self._pipeline.closing_on_error():
            self._pipeline.after_step()


def _is_number(value: Any) -> bool:
    return isinstance(value, float) or (hasattr(value, "numel") and value.numel() == 1)
