"""Finds the module that first turned finite numbers into ones that are not."""

import logging
import math
import threading
from contextlib import suppress
from functools import partial
from itertools import count
from typing import TYPE_CHECKING, Any, Dict, List, NamedTuple, Optional, Sequence, Tuple

import numpy as np
import torch
from torch import Tensor, nn

from allennlp_clip.callbacks.base import Callback
from allennlp_clip.callbacks.inside import modules
from allennlp_clip.callbacks.inside.forward_hooks import SEES_KEYWORDS, ForwardHooks
from allennlp_clip.diagnosis.origins import CAUSES, Origin
from allennlp_clip.diagnosis.thresholds import OVERFLOWS_OF_A_NEW_SCALER
from allennlp_clip.gradients.ranks.peers import Ranks
from allennlp_clip.gradients.tensors.compat import TORCH, is_compiling, local_part
from allennlp_clip.gradients.tensors.transfer import Transfer
from allennlp_clip.results import StepRecord

if TYPE_CHECKING:
    from allennlp_clip.pipeline import Pipeline

logger = logging.getLogger(__name__)

_SHORTEST_SEARCH, _LONGEST_SEARCH = 20, 1000  # Steps to wait for the fault to come again.
_MAX_SEARCHES = 3
_MAX_OBSERVATIONS = 100_000  # In one step.


class _Observation(NamedTuple):
    """A tensor that went into or came out of a module, or the gradient of one."""

    maker: Optional[str]
    """The module whose own code is to blame if this is the first bad one. `None` is outside all."""
    module: str
    value_range: Tensor
    """The tensor's lowest and highest value."""
    tensor: Any
    """What tells it from others, and from itself after a change in place."""
    is_input: bool
    is_first: bool
    has_history: bool
    order: int


class _Call(NamedTuple):
    """A module's forward pass that is under way."""

    began: int
    tensors: int
    """How many it was handed as positional arguments."""


class NanTracer(Callback):
    """
    Names the module in which a NaN or an infinity began.

    It does nothing until a step is not finite. Then it watches every module for a few steps, or
    for twice as many as the fault last took to come again. It runs no batch twice, and reads from
    the device only after a bad step.
    """

    def __init__(self, pipeline: "Pipeline") -> None:
        self._pipeline = pipeline
        self._hooks: Optional[ForwardHooks] = None
        self._searches = self._search_ends_at = 0
        self._last_bad_step: Optional[int] = None
        self._clock = count()
        self._running: Dict[int, Dict[str, _Call]] = {}
        """For each thread, the modules that it is inside."""
        self._forward: List[_Observation] = []
        self._backward: List[_Observation] = []

    @property
    def _model(self) -> nn.Module:
        assert self._pipeline.module is not None
        return self._pipeline.module

    def before_optimizer_step(self, record: StepRecord) -> None:
        if self._pipeline.training is None or self._pipeline.module is None:
            return
        is_bad = _is_a_fault(record)
        if self._hooks is not None:
            if is_bad:
                self._log_origin(record)
            if is_bad or record.step >= self._search_ends_at:
                self._end_search()
            self._forward = []
            self._backward = []
            self._running = {}
        elif is_bad and self._searches < _MAX_SEARCHES:
            self._start_search(record.step)
        if is_bad:
            self._last_bad_step = record.step

    def on_finish(self, error: Optional[BaseException]) -> None:
        self._end_search()
        self._searches, self._last_bad_step = 0, None

    def _end_search(self) -> None:
        if self._hooks is not None:
            self._hooks.remove()
        self._hooks = None
        self._forward = []
        self._backward = []

    def _start_search(self, step: int) -> None:
        if modules.is_compiled(self._model):
            return  # Hooks see nothing inside compiled code, and may make it compile again.
        gap = step - (self._last_bad_step or step)
        self._searches += 1
        self._search_ends_at = step + min(max(2 * gap, _SHORTEST_SEARCH), _LONGEST_SEARCH)
        self._hooks = ForwardHooks(modules.named(self._model), self._leave, self._enter)

    def _enter(self, name: str, module: nn.Module, args: Any) -> None:
        if not is_compiling():
            now = next(self._clock)
            seen = self._see(args, name, self._around(name), now, is_input=True)
            self._follow(seen, name)
            self._inside()[name] = _Call(now, len(seen))

    def _leave(self, name: str, kwargs: Any, output: Any) -> None:
        if not is_compiling():
            call = self._inside().pop(name, _Call(0, 0))
            now = next(self._clock)
            outer = self._around(name)
            # Only now does torch show the keyword arguments.
            self._see(kwargs, name, outer, call.began, is_input=True, start=call.tensors)
            self._follow(self._see(output, name, name, now, is_input=False), outer)

    def _inside(self) -> Dict[str, _Call]:
        return self._running.setdefault(threading.get_ident(), {})

    def _around(self, name: str) -> Optional[str]:
        """Returns the innermost module that is running, and holds this one."""
        outer = (
            running
            for running in self._inside()
            if running != name and modules.is_within(name, running)
        )
        return max(outer, key=len, default=None)

    def _see(
        self,
        value: Any,
        name: str,
        maker: Optional[str],
        order: int,
        is_input: bool,
        start: int = 0,
    ) -> List[Tuple[Tensor, _Observation]]:
        """Records the range of each tensor in a module's input or output, and returns them."""
        seen: List[Tuple[Tensor, _Observation]] = []
        if not modules.is_training(self._model) or len(self._forward) > _MAX_OBSERVATIONS:
            return seen
        with suppress(RuntimeError):  # Under vmap, or in a type that has no kernels.
            for i, tensor in enumerate(modules.floats_in(value), start):
                # Before torch 2, a tensor's hooks follow it through a change in place.
                key = id(tensor), TORCH >= (2, 0) and type(tensor.grad_fn)
                has_history = tensor.grad_fn is not None
                observation = _Observation(
                    maker, name, _value_range(tensor), key, is_input, not i, has_history, order
                )
                self._forward.append(observation)
                seen.append((tensor, observation))
        return seen

    def _follow(self, seen: List[Tuple[Tensor, _Observation]], user: Optional[str]) -> None:
        """Also records these tensors' gradients, which the module `user` will make."""
        for tensor, observation in seen:
            if observation.has_history:
                tensor.register_hook(partial(self._see_gradient, observation._replace(maker=user)))

    def _see_gradient(self, observation: _Observation, gradient: Any) -> None:
        if self._hooks is None:  # The search has ended since the forward pass.
            return
        for tensor in modules.floats_in(gradient):
            with suppress(RuntimeError):
                self._backward.append(observation._replace(value_range=_value_range(tensor)))

    def _log_origin(self, record: StepRecord) -> None:
        own = self._origin(record)
        if own is not None:
            own = own._replace(module=f"{self._pipeline.name_prefix}{own.module}".rstrip("."))
        origin = _likeliest(own, self._pipeline.ranks)
        if origin is not None:
            record.log.update(origin.as_logged())
            logger.warning("Step %d: %s", record.step, origin)

    def _origin(self, record: StepRecord) -> Optional[Origin]:
        """Returns where this rank first saw a value that was not finite, if it saw one."""
        if not self._forward:
            return None
        self._forward.sort(key=lambda observation: observation.order)
        transfer = Transfer()
        forward, backward = (
            [transfer.fetch(observation.value_range.float()) for observation in observations]
            for observations in (self._forward, self._backward)
        )
        transfer.run()
        first = _first_bad(self._forward, forward)
        if first is not None:
            return self._in_forward(first, forward[first])
        if not math.isfinite(record.result.loss or 0):
            return Origin("", "forward", "loss")
        bad = [
            observation
            for observation, value_range in zip(self._backward, backward)
            if not all(map(math.isfinite, value_range))
        ]
        if not bad:  # Only a weight's own gradient is bad.
            prefix = self._pipeline.name_prefix
            largest = record.result.largest or ""
            owner = largest[len(prefix) :].rpartition(".")[0]
            is_known = largest.startswith(prefix) and owner in modules.named(self._model)
            return Origin(owner, "backward", "weight_gradient") if is_known else None
        same = next(
            (i for i, observation in enumerate(bad) if observation.tensor != bad[0].tensor),
            len(bad),
        )
        user = bad[same - 1].maker  # The last to be handed that tensor.
        return Origin("", "backward", "loss") if user is None else Origin(user, "backward", "code")

    def _in_forward(self, first: int, value_range: np.ndarray) -> Origin:
        """Returns the origin, given the index of the first bad tensor of the forward pass."""
        observation = self._forward[first]
        # Where a hook sees no keyword arguments, data first shows further in.
        is_data = not SEES_KEYWORDS and observation.is_input and not observation.has_history
        if observation.maker is None or is_data:  # Name the innermost module that is handed it.
            for later in self._forward[first:]:
                if not later.is_input:
                    break
                observation = later if later.tensor == observation.tensor else observation
            return Origin(observation.module, "forward", "input")
        weights = modules.named(self._model)[observation.maker].parameters()
        if not all(local_part(weight).isfinite().all() for weight in weights):
            return Origin(observation.maker, "forward", "weight")
        has_overflowed = observation.value_range.dtype == torch.float16 and any(
            map(math.isinf, value_range)
        )
        return Origin(observation.maker, "forward", "overflow" if has_overflowed else "code")


def _is_a_fault(record: StepRecord) -> bool:
    """Returns whether a step is not finite for another reason than a scaler's routine overflow."""
    is_overflow = record.is_scaled and math.isfinite(record.result.loss or 0)
    is_nonfinite = record.result.skipped and record.nonfinite_in_a_row > 0
    return is_nonfinite and (
        not is_overflow or record.nonfinite_in_a_row >= OVERFLOWS_OF_A_NEW_SCALER
    )


def _value_range(tensor: Tensor) -> Tensor:
    values = local_part(tensor.detach())
    return torch.stack([values.amin(), values.amax()])


def _first_bad(
    observations: Sequence[_Observation], value_range: Sequence[np.ndarray]
) -> Optional[int]:
    """Minus infinity is a fault only if it leads straight to worse, since masks are made of it."""
    worse = next((i for i, (_, high) in enumerate(value_range) if not high < math.inf), None)
    first = worse
    for i in reversed(range(worse or 0)):
        if observations[i].is_first and value_range[i][0] > -math.inf:
            break
        first = i if observations[i].is_first else first
    return first


def _likeliest(own: Optional[Origin], ranks: Ranks) -> Optional[Origin]:
    """Picks one of the ranks' origins. One that made the NaN outranks one that was handed it."""
    known = [candidate for candidate in ranks.from_each(own) if candidate is not None]
    if ranks.stages > 1:  # A stage's input is the output of the one before.
        forward = [candidate for candidate in known if candidate.way == "forward"]
        known = [maker for maker in forward if maker.cause not in ("input", "loss")] or known
    order = list(CAUSES)
    return min(
        known, key=lambda origin: (origin.way != "forward", order.index(origin.cause)), default=None
    )
