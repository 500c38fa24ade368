"""Finds every tensor that a run's training changes. Each rank finds its own."""

import math
from typing import Any, Dict, List, NamedTuple, Optional, Sequence, Tuple

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from allennlp_clip.gradients.optim.optimizers import Optimizers, owned
from allennlp_clip.gradients.tensors.compat import local_part
from allennlp_clip.gradients.tensors.views import has_address, stored_values

Named = Dict[Any, Tensor]
"""Tensors, under keys that last from step to step."""


class TrainingState(NamedTuple):
    """What one pipeline trains."""

    module: Optional[torch.nn.Module]
    optimizers: Optimizers
    scaler: Any
    engine: Any = None
    """Where the weights are not only in the module: it has `weights()` and `weights_written()`."""
    averages: Any = None
    """Averages of the weights, as the user or the framework gave them."""
    buffers_of: Optional[torch.nn.Module] = None
    """The module whose buffers count, where it is not `module`."""

    def own_part(self) -> "TrainingState":
        """Returns the state without the module's other weights, such as an adversary's."""
        stepped = set(map(id, self._stepped()))
        if self.module is None or stepped.isdisjoint(map(id, self.module.parameters())):
            return self  # The optimizer has master copies of the module's weights.
        return self._replace(module=None, buffers_of=self.module)

    def weights(self) -> Named:
        """Returns all that an optimizer's step writes."""
        parameters = self.module.parameters() if self.module is not None else ()
        found = self.engine.weights() if self.engine else [p for p in parameters if p.requires_grad]
        return distinct({id(tensor): tensor for tensor in (*found, *self._stepped())})

    def weights_written(self) -> None:
        """Tells any engine that the weights have been changed from outside."""
        if self.engine is not None:
            self.engine.weights_written()

    def buffers(self) -> Named:
        """Returns the module's buffers."""
        module = self.buffers_of if self.module is None else self.module
        named = module.named_buffers() if module is not None else ()
        return distinct({(id(module), name): buffer for name, buffer in named})

    def stepping(self) -> List[Any]:
        """Returns each optimizer that has a state, wrapped ones too."""
        found = self.optimizers.everything
        return [
            optimizer for optimizer in found if isinstance(getattr(optimizer, "state", None), dict)
        ]

    def copies_in_states(self) -> List[Tuple[Tensor, Tensor]]:
        """
        Returns each tensor of an optimizer's state that now equals its parameter, with the latter.
        """
        return [
            (value, parameter)
            for optimizer in self.stepping()
            for parameter, state in optimizer.state.items()
            for value in _tensors_in(state)
            if _is_a_copy(local_part(value), local_part(parameter))
        ]

    def copies_of(self, parameters: Sequence[Tensor]) -> List[Tuple[Tensor, Tensor]]:
        """
        Returns the copies of some parameters, in a state or as master weights, each with its
        original.
        """
        known = set(map(id, self.module.parameters() if self.module is not None else ()))
        masters = [stepped for stepped in self._stepped() if id(stepped) not in known]
        found = {}
        for parameter in parameters:
            states = (optimizer.state.get(parameter) for optimizer in self.stepping())
            for value in (*masters, *(tensor for state in states for tensor in _tensors_in(state))):
                if _is_a_copy(value.detach(), parameter.detach()):
                    found[id(value)] = value, parameter
        return list(found.values())

    def _stepped(self) -> List[Tensor]:
        return owned(
            [
                optimizer
                for optimizer in self.optimizers.everything
                if hasattr(optimizer, "param_groups")
            ]
        )


def _tensors_in(state: Any) -> List[Tensor]:
    values = state.values() if isinstance(state, dict) else ()
    return [value for value in values if isinstance(value, Tensor)]


def distinct(tensors: Named) -> Named:
    """
    Drops the tensors that are empty or that lie inside another, as in an engine's flat buffers.
    """
    real = {k: t for k, t in tensors.items() if not is_lazy(t) and t.layout == torch.strided}
    local = [stored_values(tensor.detach()) for tensor in real.values()]
    spans = sorted(
        (str(values.device), values.data_ptr(), -values.numel() * values.element_size(), i)
        for i, values in enumerate(local)
        if has_address(values) and values.is_contiguous()
    )
    inside = set()
    reach = ("", 0)
    for device, start, minus_length, i in spans:
        if (device, start - minus_length) <= reach:
            inside.add(i)
        reach = max(reach, (device, start - minus_length))
    pairs = enumerate(zip(real, local))
    return {key: values for i, (key, values) in pairs if i not in inside and values.numel()}


def _is_a_copy(value: Tensor, weights: Tensor) -> bool:
    """
    Returns whether a tensor equals the weights, in any precision and to within a step's rounding.
    """
    if type(value) is not Tensor or value.is_sparse or value.shape != weights.shape:
        return False
    distance = (value.to(weights) - weights).abs().sum()
    return bool(distance < math.sqrt(torch.finfo(weights.dtype).eps) / 10 * weights.abs().sum())
