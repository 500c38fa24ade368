"""
Copies of parts of a run's state, each of which can be put back in place.

A snapshot has them all. The review of a first step copies only the weights, the repair of batch
norm only its statistics, and a step that a rule may skip only the other rules.
"""

import copy
from typing import TYPE_CHECKING, Any, Callable, Container, Dict, List, NamedTuple, Optional

import torch
from torch import Tensor
from torch.nn import Parameter

from allennlp_clip.gradients.optim.optimizers import STOCK_ATTRIBUTES, leaves_the_step_alone
from allennlp_clip.gradients.tensors.compat import foreach_copy_, local_part
from allennlp_clip.gradients.tensors.views import intercepts_kernels
from allennlp_clip.history import History
from allennlp_clip.registry import ConfigurationError
from allennlp_clip.storage.snapshots.training_state import Named

if TYPE_CHECKING:
    from allennlp_clip.rules.base import GradientClipper

# The entries of a parameter group that a schedule or the user sets. They are never rewound. Any
# other entry is the optimizer's own state, such as a count of steps.
_SCHEDULED = {"params", "lr", "initial_lr", "betas", "momentum", "weight_decay", "eps"}


class TensorsCopy:
    """
    A copy of some tensors, on `device`.

    `find` gives the tensors as they are at the time. With no `device`, each stays on its own.
    """

    def __init__(self, find: Callable[[], Named], device: Optional[str] = "cpu") -> None:
        self._find, self._device = find, device
        self.saved: Named = {}
        self.add_new()

    def add_new(self) -> Named:
        """Copies those that it does not have yet, and returns all."""
        found = self._find()
        for key in found.keys() - self.saved.keys():
            self.saved[key] = found[key].to(self._device or found[key].device, copy=True)
        return found

    def refresh(self) -> None:
        """Copies all the tensors again."""
        found = self.add_new()
        if found:
            foreach_copy_([self.saved[key] for key in found], list(found.values()))

    @torch.no_grad()
    def restore(self, keys: Optional[Container] = None) -> None:
        """Writes the copies back: all, or those under `keys`."""
        for key, tensor in self._find().items():
            saved = self.saved.get(key) if keys is None or key in keys else None
            if saved is not None and saved.shape == tensor.shape:  # A cache may have grown since.
                tensor.copy_(saved)

    @torch.no_grad()
    def keep_share(self, share: float) -> None:
        """Takes the tensors back to this share of the way from the copy to where they now are."""
        for key, tensor in self._find().items():
            saved = self.saved.get(key)
            if saved is not None:
                wide = torch.promote_types(saved.dtype, torch.float32)
                saved.copy_(saved.to(wide).lerp(tensor.to(saved.device, wide), share))
        self.restore()  # Only now, since some may share memory.


class OptimizerCopy:
    """
    A copy of an optimizer's state, and of any tensors that it keeps beside that, without its rates.
    """

    def __init__(self, optimizer: Any) -> None:
        self._optimizer = optimizer
        self._state = _saved(state_of(optimizer))
        self._groups = [
            {key: _saved(value) for key, value in group.items() if key not in _SCHEDULED}
            for group in (optimizer.param_groups if "state" in self._state else ())
        ]

    @torch.no_grad()
    def restore(self) -> None:
        """Writes the copy back into the optimizer's own tensors."""
        own = self._optimizer
        for name, saved in self._state.items():
            current = getattr(own, name)
            restored = _restored(current, saved)
            if restored is not current:
                setattr(own, name, restored)
        for group, entries in zip(getattr(own, "param_groups", ()), self._groups):
            group.update({key: _restored(group.get(key), v) for key, v in entries.items()})


class AttributeCopy:
    """A copy of one attribute of an object."""

    def __init__(self, owner: Any, name: str) -> None:
        self._owner = owner
        self._name = name
        self._value = getattr(owner, name)

    def restore(self) -> None:
        """Sets the attribute back."""
        setattr(self._owner, self._name, self._value)


class StateDictCopy:
    """A copy of the `state_dict()` of a scaler or a clipper."""

    def __init__(self, owner: Any) -> None:
        self._owner = owner
        self._saved = copy.deepcopy(owner.state_dict())

    def restore(self) -> None:
        """Loads the copy."""
        self._owner.load_state_dict(copy.deepcopy(self._saved))


class RuleCopy:
    """
    A copy of a rule's `state` that is cheap enough for every step. It lasts until the next is made.
    """

    def __init__(self, rule: "GradientClipper") -> None:
        self._rule = rule
        self._state = _marked(rule.state) if type(rule.state) is dict else None

    def restore(self) -> None:
        """Gives the rule its earlier state back."""
        if self._state is not None:
            self._rule.state = _rolled_back(self._state)


def state_of(optimizer: Any) -> Dict[str, Any]:
    """Returns the attributes that its steps may write, such as a wrapper's slow weights."""
    state = getattr(optimizer, "state", None)
    found = {"state": state} if isinstance(state, dict) else {}
    if not leaves_the_step_alone(optimizer):
        others = (item for item in vars(optimizer).items() if item[0] not in STOCK_ATTRIBUTES)
        found.update(item for item in others if _holds_tensors(item[1]))
    return found


def plain_parts(tensor: Tensor) -> List[Tensor]:
    """Returns the plain tensors that hold a tensor's numbers, as a quantised subclass has them."""
    tensor = local_part(tensor)
    if hasattr(tensor, "__tensor_flatten__"):
        inner = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
        return [part for held in inner if isinstance(held, Tensor) for part in plain_parts(held)]
    if intercepts_kernels(tensor):
        raise ConfigurationError(
            f"on_divergence is 'rollback', but the optimizer's state is a {type(tensor).__name__}, "
            "which does not say where it keeps its numbers, and so cannot be put back. Use 'stop'."
        )
    return [tensor.detach()]


def _holds_tensors(value: Any) -> bool:
    if isinstance(value, (dict, list, tuple)):
        return any(map(_holds_tensors, value.values() if isinstance(value, dict) else value))
    return isinstance(value, Tensor) and value.numel() > 1 and not isinstance(value, Parameter)


class _SavedTensor(NamedTuple):
    values: List[Tensor]
    live: Tensor
    """The tensor itself, which has the device and the class that the optimizer expects."""


def _saved(value: Any) -> Any:
    if isinstance(value, Tensor):
        return _SavedTensor([part.to("cpu", copy=True) for part in plain_parts(value)], value)
    if isinstance(value, dict):
        return {key: _saved(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_saved, value))
    return copy.deepcopy(value)


def _restored(current: Any, saved: Any) -> Any:
    """Returns the saved value, written into `current` where that is a dict."""
    if isinstance(saved, _SavedTensor):
        for part, values in zip(plain_parts(saved.live), saved.values):
            part.copy_(values)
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


def _marked(value: Any) -> Any:
    """Copies a state, but only marks each `History` in it."""
    if type(value) is dict:
        return {key: v if type(v) is float else _marked(v) for key, v in value.items()}
    if type(value) in (list, tuple):
        return type(value)([item if type(item) is float else _marked(item) for item in value])
    if isinstance(value, History):
        value.mark()
    return value.detach().clone() if isinstance(value, Tensor) else value


def _rolled_back(marked: Any) -> Any:
    if isinstance(marked, History):
        marked.roll_back()
    elif type(marked) in (dict, list, tuple):
        for item in marked.values() if type(marked) is dict else marked:
            _rolled_back(item)
    return marked
