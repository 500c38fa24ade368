"""Parameters that get gradients, and that nothing ever steps."""

import gc
from typing import Dict, NamedTuple, Optional, Set

import numpy as np
import torch
from torch import Tensor

from allennlp_clip.callbacks.checks.base import Check, Mistake, Probe, listed
from allennlp_clip.gradients.optim import optimizers
from allennlp_clip.gradients.optim.parameters import collect
from allennlp_clip.gradients.tensors.compat import local_part
from allennlp_clip.gradients.tensors.samples import sample_of

_STEPS_TO_PROVE = 4


class _Sighting(NamedTuple):
    version: int
    weights: np.ndarray
    gradient_size: np.ndarray


class NotInOptimizer(Check):
    """Proves that a parameter gets gradients, never changes, and is in no optimizer."""

    code = "not_in_optimizer"

    def __init__(self) -> None:
        self._suspects: Dict[str, Tensor] = {}
        self._first: Dict[str, _Sighting] = {}
        self._last: Dict[str, _Sighting] = {}
        self._due = 0
        self._cleared: Set[int] = set()
        """The ids of parameters that have proved to be someone else's."""

    def before_clipping(self, probe: Probe) -> None:
        if not self._suspects:
            self._suspects = self._outside(probe)
            self._due = probe.record.step + _STEPS_TO_PROVE
            self._first = self._look(probe)
            self._last = {}
        elif probe.record.step >= self._due:
            self._last = self._look(probe)
        probe.is_followed_up |= bool(self._suspects) and probe.record.step < self._due

    def find(self, probe: Probe) -> Optional[Mistake]:
        if probe.record.step < self._due or not self._suspects:
            return None
        suspects, self._suspects = self._suspects, {}
        self._cleared.update(map(id, suspects.values()))
        still = [name for name in self._first.keys() & self._last.keys() if self._is_idle(name)]
        held = _held_by_any_optimizer() if still else set()
        names = [name for name in suspects if name in still and id(suspects[name]) not in held]
        if not names:
            return None
        count = sum(suspects[name].numel() for name in names)
        return Mistake(
            f"No optimizer holds {listed(names)}. These {count:,} weights get gradients, but have "
            f"not changed in {_STEPS_TO_PROVE} steps.",
            "Build the optimizer after the model is complete, or call optimizer.add_param_group(). "
            "If they are meant to stay as they are, call requires_grad_(False) on them.",
        )

    def close(self) -> None:
        self._suspects = {}

    def _outside(self, probe: Probe) -> Dict[str, Tensor]:
        """Returns the model's parameters that have a gradient, and are not the optimizer's."""
        module = probe.pipeline.module
        found = probe.setup.found
        training = probe.pipeline.training
        engine = training.engine if training is not None else None
        known = self._cleared | set(map(id, getattr(engine, "trained", found.tensors)))
        model = probe.setup.parameters if module is None else module
        parameters = found.unowned if module is None else module.parameters()
        ids = {id(p) for p in parameters if id(p) not in known and p.is_leaf and p.grad is not None}
        if not ids:
            return {}
        # The optimizer may hold a float32 copy under a parameter's name.
        unowned = set(map(id, found.unowned))
        own_names = set(found.names)
        everything = collect(model)
        pairs = [pair for pair in zip(everything.names, everything.tensors) if id(pair[1]) in ids]
        self._cleared.update(id(p) for name, p in pairs if name in own_names and id(p) in unowned)
        return {name: p for name, p in pairs if id(p) not in self._cleared and p.requires_grad}

    def _look(self, probe: Probe) -> Dict[str, _Sighting]:
        found = {}
        for name, parameter in self._suspects.items():
            weights = sample_of(parameter)
            gradient = parameter.grad
            if weights is not None:
                size = weights[:0] if gradient is None else local_part(gradient).detach()
                size = size.coalesce().values() if size.is_sparse else size
                found[name] = _Sighting(
                    parameter._version, probe.read(weights), probe.read(size.abs().sum())
                )
        return found

    def _is_idle(self, name: str) -> bool:
        first, last = self._first[name], self._last[name]
        is_unchanged = first.version == last.version and np.array_equal(first.weights, last.weights)
        return is_unchanged and bool(first.gradient_size.any() or last.gradient_size.any())


def _held_by_any_optimizer() -> Set[int]:
    """
    Returns the ids of the parameters of every optimizer in the process.

    One that has no block and has not stepped yet, as an adversary's may not for a long time, leaves
    no other trace. This search runs only when a warning would otherwise follow.
    """
    found = [one for one in gc.get_objects() if issubclass(type(one), torch.optim.Optimizer)]
    return set(map(id, optimizers.owned([one for one in found if "param_groups" in vars(one)])))
