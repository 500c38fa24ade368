"""Finds the module that first turned finite numbers into ones that are not."""

import logging
import math
from contextlib import suppress
from functools import partial
from typing import Any, Dict, List, NamedTuple, Optional, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from allennlp_clip.gradients.ranks.peers import Ranks
from allennlp_clip.gradients.tensors.compat import TORCH, is_compiling
from allennlp_clip.gradients.tensors.dtensors import local_part
from allennlp_clip.gradients.tensors.transfer import Transfer
from allennlp_clip.health.judge import SEARCH_FOR_A_SCALE
from allennlp_clip.health.origins import CAUSES, Origin
from allennlp_clip.inside import modules
from allennlp_clip.patching import Patches
from allennlp_clip.record import StepRecord

logger = logging.getLogger(__name__)

_PATIENCE = 1000  # Steps for which we wait for the fault to come again.
_MOST_SEARCHES = 3
_MOST_SIGHTS = 100_000  # In one step.


class _Sight(NamedTuple):
    """A tensor that went into or came out of a module, or the gradient of one."""

    maker: Optional[str]
    """The module whose own code is to blame if this is the first bad one. `None` is outside all."""
    module: str
    ends: Tensor
    """Its lowest and its highest value."""
    tensor: Any
    """What tells it from others, and from itself after a change in place."""
    is_input: bool
    is_first: bool
    has_history: bool


class Tracer:
    """
    It does nothing until a step is not finite. Then it hooks into every module, and takes the hooks
    off once it has seen the fault again. It runs no batch twice, and reads only after a bad step.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model, self._hooks = model, Patches()
        self._searches = self._steps_left = 0
        self._open: Dict[str, None] = {}
        self._forward: List[_Sight] = []
        self._backward: List[_Sight] = []

    def check(self, record: StepRecord, ranks: Ranks) -> None:
        """Every rank calls it on every step, once the gradients have been measured."""
        is_bad = _is_a_fault(record)
        if self._hooks:
            self._steps_left -= 1
            if is_bad:
                _tell(record, ranks.from_each(self._origin(record)))
            if is_bad or not self._steps_left:
                self._hooks.remove()
            self._forward, self._backward, self._open = [], [], {}
        elif is_bad and self._searches < _MOST_SEARCHES:
            self._arm()

    def close(self) -> None:
        self._hooks.remove()

    def _arm(self) -> None:
        self._searches, self._steps_left = self._searches + 1, _PATIENCE
        options: Any = {"with_kwargs": True} if TORCH >= (2, 0) else {}
        for name, module in modules.named(self._model).items():
            with suppress(RuntimeError):  # TorchScript takes no hooks.
                before, after = (modules.Hook(partial(f, name)) for f in (self._enter, self._leave))
                self._hooks.on_removal(module.register_forward_pre_hook(before, **options).remove)
                self._hooks.on_removal(module.register_forward_hook(after).remove)

    def _enter(self, name: str, *inputs: Any) -> None:
        if not is_compiling():
            self._see(inputs, name, self._around(name), name, is_input=True)
            self._open[name] = None

    def _leave(self, name: str, inputs: Any, output: Any) -> None:
        if not is_compiling():
            self._open.pop(name, None)
            self._see(output, name, name, self._around(name), is_input=False)

    def _around(self, name: str) -> Optional[str]:
        """The innermost module that is running, and holds this one."""
        outer = (each for each in self._open if each != name and modules.is_within(name, each))
        return max(outer, key=len, default=None)

    def _see(
        self, value: Any, name: str, maker: Optional[str], user: Optional[str], is_input: bool
    ) -> None:
        if not modules.is_training(self._model) or len(self._forward) > _MOST_SIGHTS:
            return
        with suppress(RuntimeError):  # Under vmap, or in a type that has no kernels.
            for i, tensor in enumerate(modules.floats_in(value)):
                # Before torch 2, a tensor's hooks follow it through a change in place.
                key = id(tensor), TORCH >= (2, 0) and type(tensor.grad_fn)
                has_history = tensor.grad_fn is not None
                sight = _Sight(maker, name, _ends(tensor), key, is_input, not i, has_history)
                self._forward.append(sight)
                if has_history:
                    tensor.register_hook(partial(self._see_gradient, sight._replace(maker=user)))

    def _see_gradient(self, sight: _Sight, gradient: Any) -> None:
        for each in modules.floats_in(gradient) if self._hooks else ():
            with suppress(RuntimeError):
                self._backward.append(sight._replace(ends=_ends(each)))

    def _origin(self, record: StepRecord) -> Optional[Origin]:
        if not self._forward:
            return None
        transfer = Transfer()
        forward, backward = (
            [transfer.fetch(each.ends.float()) for each in sights]
            for sights in (self._forward, self._backward)
        )
        transfer.run()
        first = _first_bad(self._forward, forward)
        if first is not None:
            return self._in_forward(first, forward[first])
        if not math.isfinite(record.result.loss or 0):
            return Origin("", "forward", "loss")
        bad = [s for s, ends in zip(self._backward, backward) if not all(map(math.isfinite, ends))]
        if not bad:  # Only a weight's own gradient is bad.
            owner = (record.result.largest or "").rpartition(".")[0]
            is_known = owner in modules.named(self._model)
            return Origin(owner, "backward", "weight_gradient") if is_known else None
        same = next((i for i, each in enumerate(bad) if each.tensor != bad[0].tensor), len(bad))
        user = bad[same - 1].maker  # The last to be handed that tensor.
        return Origin("", "backward", "loss") if user is None else Origin(user, "backward", "code")

    def _in_forward(self, first: int, ends: np.ndarray) -> Origin:
        sight = self._forward[first]
        # Before torch 2, a hook sees no keyword arguments, so data first shows further in.
        is_data = TORCH < (2, 0) and sight.is_input and not sight.has_history
        if sight.maker is None or is_data:  # Name the innermost module that is handed it.
            for later in self._forward[first:]:
                if not later.is_input:
                    break
                sight = later if later.tensor == sight.tensor else sight
            return Origin(sight.module, "forward", "input")
        weights = modules.named(self._model)[sight.maker].parameters()
        if not all(local_part(each).isfinite().all() for each in weights):
            return Origin(sight.maker, "forward", "weight")
        has_overflowed = sight.ends.dtype == torch.float16 and any(map(math.isinf, ends))
        return Origin(sight.maker, "forward", "overflow" if has_overflowed else "code")


def _is_a_fault(record: StepRecord) -> bool:
    """A scaler overflows on purpose, but that leaves the loss finite, and soon stops."""
    is_overflow = record.is_scaled and math.isfinite(record.result.loss or 0)
    is_nonfinite = record.result.skipped and record.nonfinite_in_a_row > 0
    return is_nonfinite and (not is_overflow or record.nonfinite_in_a_row >= SEARCH_FOR_A_SCALE)


def _ends(tensor: Tensor) -> Tensor:
    values = local_part(tensor.detach())
    return torch.stack([values.amin(), values.amax()])


def _first_bad(sights: Sequence[_Sight], ends: Sequence[np.ndarray]) -> Optional[int]:
    """Minus infinity is a fault only if it leads straight to worse, since masks are made of it."""
    worse = next((i for i, (_, high) in enumerate(ends) if not high < math.inf), None)
    first = worse
    for i in reversed(range(worse or 0)):
        if sights[i].is_first and ends[i][0] > -math.inf:
            break
        first = i if sights[i].is_first else first
    return first


def _tell(record: StepRecord, found: Sequence[Optional[Origin]]) -> None:
    """A rank that made the NaN has more to say than one that was handed it."""
    known = [each for each in found if each is not None]
    if known:
        order = list(CAUSES)
        origin = min(known, key=lambda each: (each.way != "forward", order.index(each.cause)))
        record.more.update(origin.as_logged())
        logger.warning("Step %d: %s", record.step, origin)
