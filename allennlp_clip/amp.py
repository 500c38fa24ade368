"""Unscales exactly once per step. Only this module touches `GradScaler`'s internals."""

from types import SimpleNamespace
from typing import Any, Dict, List, Optional, Sequence

import torch
from torch import Tensor
from torch.optim import Optimizer

from allennlp_clip.gradients.memory import Blocks


def has_scaled(scaler: Any) -> bool:
    """Whether `scaler` is on, and has ever scaled a loss."""
    return scaler is not None and scaler.is_enabled() and scaler._scale is not None


class Scaling:
    """One step's dealings with a scaler, which may be absent or disabled."""

    def __init__(self, scaler: Any, optimizer: Optional[Optimizer]) -> None:
        if scaler is not None and optimizer is None:
            raise ValueError(
                "The gradient clipper got scaler= without optimizer=. Pass both: a GradScaler "
                "unscales one optimizer's gradients."
            )
        self.active = scaler is not None and scaler.is_enabled()
        self._scaler = scaler
        self._optimizer: Any = optimizer

    def unscale(
        self, parameters: Sequence[Tensor], blocks: Blocks, unlisted: Sequence[Tensor]
    ) -> bool:
        """Returns whether the scaler saw an overflow that `blocks` might not show."""
        if not self.active:
            return False
        if not has_scaled(self._scaler):
            if not blocks.present:
                return False
            raise RuntimeError(
                "The gradient clipper got a scaler that has not scaled any loss. Call "
                "scaler.scale(loss).backward(), or leave scaler= out."
            )
        stage = self._state["stage"].name  # fairscale has an enum of its own.
        if stage == "STEPPED":
            raise RuntimeError(
                "The gradient clipper was called after scaler.step(). The order on each step is: "
                "backward, the clipper, scaler.step(optimizer), scaler.update()."
            )
        if stage == "READY":
            self._unscale(parameters, blocks, unlisted)
        found = self._state["found_inf_per_device"]
        if not found:  # Without gradients nothing is checked, and scaler.step() would raise.
            self._set_found_inf(0.0)
        return (stage != "READY" or bool(unlisted)) and any(map(bool, found.values()))

    def record_overflow(self) -> None:
        """Makes the scaler skip and back off, even if the overflow was on another rank."""
        if has_scaled(self._scaler):
            self._set_found_inf(1.0)

    @property
    def _state(self) -> Dict[str, Any]:
        return self._scaler._per_optimizer_states[id(self._optimizer)]

    def _set_found_inf(self, value: float) -> None:
        scale = self._scaler._scale
        self._state["found_inf_per_device"] = {scale.device: torch.full_like(scale, value)}

    def _unscale(
        self, parameters: Sequence[Tensor], blocks: Blocks, unlisted: Sequence[Tensor]
    ) -> None:
        blocks.separate()
        listings = sum(len(group["params"]) for group in self._optimizer.param_groups)
        if blocks.plain and listings == len(parameters):
            self._scaler.unscale_(self._optimizer)
            return
        # `unscale_` divides a repeated or shared gradient twice, rejects a complex one and
        # all-reduces a DTensor. Show it plain blocks instead, and file the outcome as usual.
        others = Blocks(unlisted)
        others.separate()
        holders: List[Tensor] = []
        for block in blocks.at(blocks.present) + others.at(others.present):
            holders.append(block.detach())
            holders[-1].grad = block
        stand_in = SimpleNamespace(param_groups=[{"params": holders}])
        states = self._scaler._per_optimizer_states
        try:
            self._scaler.unscale_(stand_in)
            states[id(self._optimizer)] = states[id(stand_in)]
        finally:
            states.pop(id(stand_in), None)
