"""A copy of a run's state in host memory, which can be put back in place. Each rank has its own."""

import copy
from typing import Any, Callable, Dict, Iterable, List, NamedTuple, Optional, Sequence

import torch
from torch import Tensor

from allennlp_clip.gradients.optim import amp, optimizers
from allennlp_clip.gradients.tensors.dtensors import local_part
from allennlp_clip.gradients.tensors.views import has_address, stored_values
from allennlp_clip.rule_api.base import GradientClipper

# The entries of a parameter group that a schedule or the user sets. They are never rewound. Any
# other entry is the optimizer's own state, such as a count of steps.
_SCHEDULED = {"params", "lr", "initial_lr", "betas", "momentum", "weight_decay", "eps"}


class Trained(NamedTuple):
    """What one pipeline trains."""

    module: Optional[torch.nn.Module]
    optimizers: List[Any]
    scaler: Any
    weight_copies: Callable[[], Iterable[Tensor]]
    """Any other tensors in which an engine keeps the weights."""

    def weights(self) -> List[Tensor]:
        """This rank's part of all that an optimizer's step writes."""
        in_module = self.module.parameters() if self.module is not None else ()
        layers = [layer for each in self.optimizers for layer in optimizers.layers(each)]
        owned = optimizers.owned([layer for layer in layers if hasattr(layer, "param_groups")])
        found = [*(p for p in in_module if p.requires_grad), *owned, *self.weight_copies()]
        return _distinct(found)

    def buffers(self) -> List[Tensor]:
        return _distinct(self.module.buffers() if self.module is not None else ())

    def stepping(self) -> List[Any]:
        """Each optimizer that has a state, wrapped ones too."""
        found = [each for outer in self.optimizers for each in optimizers.with_inner(outer)]
        return [each for each in found if isinstance(getattr(each, "state", None), dict)]


class Snapshot:
    """Weights, buffers, optimizers, scalers and rules. Rates and counts of steps are left out."""

    def __init__(self, trained: Sequence[Trained], clippers: Sequence[GradientClipper]) -> None:
        self._trained = trained
        self._tensors = [_on_host(tensor) for tensor in _tensors(trained)]
        self._optimizers = [
            (each, _saved(each.state), list(map(_own_entries, each.param_groups)))
            for each in {id(o): o for own in trained for o in own.stepping()}.values()
        ]
        scalers = [own.scaler for own in trained if amp.has_scaled(own.scaler)]
        self._scalers = [(scaler, scaler.state_dict()) for scaler in scalers]
        self._rules = [(clipper, copy.deepcopy(clipper.state_dict())) for clipper in clippers]

    @torch.no_grad()
    def restore(self) -> None:
        tensors = _tensors(self._trained)
        if [each.shape for each in tensors] != [each.shape for each in self._tensors]:
            raise RuntimeError("The model's tensors have changed since the snapshot was taken.")
        for tensor, saved in zip(tensors, self._tensors):
            tensor.copy_(saved)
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


def _tensors(trained: Sequence[Trained]) -> List[Tensor]:
    return _distinct(tensor for own in trained for tensor in (*own.weights(), *own.buffers()))


def _distinct(tensors: Iterable[Tensor]) -> List[Tensor]:
    """Without those that are empty, or lie inside another, as in an engine's flat buffers."""
    real = {id(each): each for each in tensors if not torch.nn.parameter.is_lazy(each)}
    local = [stored_values(each.detach()) for each in real.values() if each.layout == torch.strided]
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
    return [each for i, each in enumerate(local) if i not in inside and each.numel()]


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
