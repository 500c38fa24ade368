"""A copy of a run's state in host memory, which can be put back in place. Each rank has its own."""

import copy
import math
from typing import Any, Dict, List, NamedTuple, Optional, Sequence, Tuple

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from allennlp_clip.gradients.optim import amp, optimizers
from allennlp_clip.gradients.tensors.dtensors import local_part
from allennlp_clip.gradients.tensors.views import has_address, stored_values

# The entries of a parameter group that a schedule or the user sets. They are never rewound. Any
# other entry is the optimizer's own state, such as a count of steps.
_SCHEDULED = {"params", "lr", "initial_lr", "betas", "momentum", "weight_decay", "eps"}


class Trained(NamedTuple):
    """What one pipeline trains."""

    module: Optional[torch.nn.Module]
    optimizers: List[Any]
    scaler: Any
    engine: Any = None
    """Where the weights are not only in the module: it has `weights()` and `weights_written()`."""

    def weights(self) -> Dict[Any, Tensor]:
        """This rank's part of all that an optimizer's step writes, under keys that last."""
        parameters = self.module.parameters() if self.module is not None else ()
        found = self.engine.weights() if self.engine else [p for p in parameters if p.requires_grad]
        layers = [layer for each in self.optimizers for layer in optimizers.layers(each)]
        owned = optimizers.owned([layer for layer in layers if hasattr(layer, "param_groups")])
        return _distinct({id(tensor): tensor for tensor in (*found, *owned)})

    def weights_written(self) -> None:
        if self.engine is not None:
            self.engine.weights_written()

    def buffers(self) -> Dict[Any, Tensor]:
        named = self.module.named_buffers() if self.module is not None else ()
        return _distinct({(id(self.module), name): buffer for name, buffer in named})

    def copies_in_optimizers(self) -> List[Tuple[Tensor, Tensor]]:
        """Each tensor of an optimizer's state that now equals its parameter, with the latter."""
        states = (item for each in self.stepping() for item in each.state.items())
        return [
            (local_part(value), local_part(parameter))
            for parameter, state in states
            if isinstance(state, dict)
            for value in state.values()
            if isinstance(value, Tensor) and _is_a_copy(local_part(value), local_part(parameter))
        ]

    def stepping(self) -> List[Any]:
        """Each optimizer that has a state, wrapped ones too."""
        found = [each for outer in self.optimizers for each in optimizers.with_inner(outer)]
        return [each for each in found if isinstance(getattr(each, "state", None), dict)]


class Snapshot:
    """Weights, buffers, optimizers, scalers and rules. Rates and counts of steps are left out."""

    def __init__(self, trained: Sequence[Trained], clippers: Sequence[Any]) -> None:
        self._trained = trained
        self._tensors = {key: _on_host(tensor) for key, tensor in _tensors(trained).items()}
        self._optimizers = [
            (each, _saved(each.state), list(map(_own_entries, each.param_groups)))
            for each in _optimizers(trained)
        ]
        scalers = [own.scaler for own in trained if amp.has_scaled(own.scaler)]
        self._scalers = [(scaler, scaler.state_dict()) for scaler in scalers]
        self._rules = [(clipper, copy.deepcopy(clipper.state_dict())) for clipper in clippers]

    @torch.no_grad()
    def restore(self) -> None:
        for key, tensor in _tensors(self._trained).items():
            saved = self._tensors.get(key)
            if saved is not None and saved.shape == tensor.shape:  # A cache may have grown since.
                tensor.copy_(saved)
        for own in self._trained:
            own.weights_written()
        for optimizer, state, groups in self._optimizers:
            _restored(optimizer.state, state)
            for group, entries in zip(optimizer.param_groups, groups):
                group.update({key: _restored(group.get(key), v) for key, v in entries.items()})
        for scaler, state in self._scalers:
            scaler.load_state_dict(state)
        for clipper, state in self._rules:
            steps = clipper.completed_steps
            clipper.load_state_dict(copy.deepcopy(state))
            clipper.completed_steps = steps


class _SavedTensor(NamedTuple):
    values: Tensor
    live: Tensor
    """The tensor itself, which has the device and the class that the optimizer expects."""


def size_in_bytes(trained: Sequence[Trained]) -> int:
    """Of a snapshot that is taken now."""
    return _bytes([_tensors(trained), *(each.state for each in _optimizers(trained))])


def _bytes(value: Any) -> int:
    if isinstance(value, (dict, list, tuple)):
        return sum(map(_bytes, value.values() if isinstance(value, dict) else value))
    return local_part(value).numel() * value.element_size() if isinstance(value, Tensor) else 0


def _optimizers(trained: Sequence[Trained]) -> List[Any]:
    return list({id(each): each for own in trained for each in own.stepping()}.values())


def _tensors(trained: Sequence[Trained]) -> Dict[Any, Tensor]:
    found = [tensors for own in trained for tensors in (own.weights(), own.buffers())]
    return _distinct({key: tensor for tensors in found for key, tensor in tensors.items()})


def _distinct(tensors: Dict[Any, Tensor]) -> Dict[Any, Tensor]:
    """Without those that are empty, or lie inside another, as in an engine's flat buffers."""
    real = {k: t for k, t in tensors.items() if not is_lazy(t) and t.layout == torch.strided}
    local = [stored_values(each.detach()) for each in real.values()]
    spans = sorted(
        (str(each.device), each.data_ptr(), -each.numel() * each.element_size(), i)
        for i, each in enumerate(local)
        if has_address(each) and each.is_contiguous()
    )
    inside, reach = set(), ("", 0)
    for device, start, minus_length, i in spans:
        if (device, start - minus_length) <= reach:
            inside.add(i)
        reach = max(reach, (device, start - minus_length))
    pairs = enumerate(zip(real, local))
    return {key: each for i, (key, each) in pairs if i not in inside and each.numel()}


def _is_a_copy(value: Tensor, weights: Tensor) -> bool:
    """To within the rounding of a step, and in any precision."""
    if type(value) is not Tensor or value.is_sparse or value.shape != weights.shape:
        return False
    distance = (value.to(weights) - weights).abs().sum()
    return bool(distance < math.sqrt(torch.finfo(weights.dtype).eps) / 10 * weights.abs().sum())


def _on_host(tensor: Tensor) -> Tensor:
    return local_part(tensor).detach().to("cpu", copy=True)


def _own_entries(group: Dict[str, Any]) -> Dict[str, Any]:
    return {key: _saved(value) for key, value in group.items() if key not in _SCHEDULED}


def _saved(value: Any) -> Any:
    if isinstance(value, Tensor):
        return _SavedTensor(_on_host(value), value)
    if isinstance(value, dict):
        return {key: _saved(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_saved, value))
    return copy.deepcopy(value)


def _restored(current: Any, saved: Any) -> Any:
    """The saved value, written into `current` where that is a dict."""
    if isinstance(saved, _SavedTensor):
        local_part(saved.live).copy_(saved.values)
        return saved.live
    if isinstance(saved, dict):
        target = current if isinstance(current, dict) else {}
        items = {key: _restored(target.get(key), item) for key, item in saved.items()}
        target.clear()
        target.update(items)
        return target
    if type(saved) in (list, tuple):
        return type(saved)(_restored(None, item) for item in saved)
    return copy.deepcopy(saved)
