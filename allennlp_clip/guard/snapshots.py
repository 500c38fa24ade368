"""Keeps two snapshots of a model with all its optimizers: one that proved healthy, and the next."""

import logging
import os
import weakref
from contextlib import suppress
from pathlib import Path
from typing import Any, Callable, List, NamedTuple, Optional

import psutil
from torch import Tensor

from allennlp_clip.gradients.optim import optimizers
from allennlp_clip.registry import ConfigurationError
from allennlp_clip.rule_api.base import GradientClipper
from allennlp_clip.saving.snapshot import Snapshot, size_in_bytes
from allennlp_clip.saving.trained import Trained

logger = logging.getLogger(__name__)

# A snapshot comes after each twentieth of the steps so far, within these bounds.
_SHARE, _SHORTEST_INTERVAL, _LONGEST_INTERVAL = 20, 25, 500


class Member:
    """One pipeline's part of a model's training."""

    def __init__(self, trained: Trained, clipper: GradientClipper) -> None:
        self.trained, self.clipper = trained, clipper
        self.snapshots: Optional[Snapshots] = None
        _members.append(weakref.ref(self))

    def with_others(self) -> List["Member"]:
        """It and those whose optimizers train a part of the same model."""
        _members[:] = [each for each in _members if each() is not None]
        everyone = [member for member in (each() for each in _members) if member is not None]
        return [each for each in everyone if _overlap(self, each) or _overlap(each, self)]

    def leave(self) -> None:
        _members[:] = [each for each in _members if each() is not self]
        self.snapshots = None


_members: List["weakref.ref[Member]"] = []


class Kept(NamedTuple):
    step: int
    snapshot: Snapshot


class Snapshots:
    """The first member to step takes them, and any member may put one back."""

    def __init__(
        self, owner: Member, step: int, from_each_rank: Callable[[Any], List[Any]]
    ) -> None:
        self.owner, self._from_each_rank = owner, from_each_rank
        self.restores = 0
        self._check_room()
        self.healthy = Kept(step, self._snapshot())
        self._next: Optional[Kept] = None
        self._has_stated_size = False

    def advance(self, step: int, healthy_step: int, is_calm: bool) -> None:
        if not self._has_stated_size:  # Only now has the optimizer made its state.
            self._has_stated_size = True
            size = self._check_room()
            logger.info("A roll-back's two snapshots take %s of this rank's host memory.", size)
        if self._next is not None and self._next.step < healthy_step:
            self.healthy, self._next = self._next, None
        interval = min(max(step // _SHARE, _SHORTEST_INTERVAL), _LONGEST_INTERVAL)
        if self._next is None and is_calm and step >= self.healthy.step + interval:
            with suppress(MemoryError):  # Memory that has since been taken must not cost the run.
                self._next = Kept(step, self._snapshot())
            if not all(self._from_each_rank(self._next is not None)):
                self._next = None

    def restore(self) -> int:
        """Returns the step that the run is back at."""
        self._next = None
        self.healthy.snapshot.restore()
        self.restores += 1
        return self.healthy.step

    def _snapshot(self) -> Snapshot:
        members = self.owner.with_others()
        try:
            return Snapshot([each.trained for each in members], [each.clipper for each in members])
        except RuntimeError as error:  # torch's allocator has no error of its own on the host.
            if "memory" not in str(error).lower():
                raise
            raise MemoryError from error

    def _check_room(self) -> str:
        needed = 2 * size_in_bytes([each.trained for each in self.owner.with_others()])
        room = _free_memory() // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        for own, free in self._from_each_rank((needed, room)):
            if own > free:
                raise ConfigurationError(
                    f"on_divergence is 'rollback', whose two snapshots need {_shown(own)} of host "
                    f"memory for a rank, but only {_shown(free)} is free. Use 'stop' and resume "
                    "from the checkpoint that it names, or shard the model, or add memory."
                )
        return _shown(needed)


def refuse_hidden_state(trained: Trained) -> None:
    """A wrapper may keep tensors of its own, where a snapshot would miss them."""
    known = set(map(id, optimizers.owned(trained.optimizers.given)))
    for layer in trained.optimizers.everything:
        if optimizers.leaves_the_step_alone(layer):
            continue
        for name, value in vars(layer).items():
            if name not in ("state", "param_groups", "defaults") and _holds_tensors(value, known):
                raise ConfigurationError(
                    f"on_divergence is 'rollback', but {type(layer).__name__} keeps tensors in "
                    f"'{name}', outside its state, which cannot be put back. Use 'stop'."
                )


def _holds_tensors(value: Any, known: set) -> bool:
    if isinstance(value, (dict, list, tuple)):
        items = value.values() if isinstance(value, dict) else value
        return any(_holds_tensors(item, known) for item in items)
    return isinstance(value, Tensor) and value.numel() > 1 and id(value) not in known


def _overlap(first: Member, second: Member) -> bool:
    module = first.trained.module
    own = set(map(id, module.parameters())) if module is not None else set()
    return first is second or not own.isdisjoint(
        map(id, optimizers.owned(second.trained.optimizers.given))
    )


def _free_memory() -> int:
    """The least that the machine, a container and the process's own limit leave."""
    process = psutil.Process()
    limits = [psutil.virtual_memory().available]
    with suppress(OSError, ValueError):
        limits.append(
            int(Path("/sys/fs/cgroup/memory.max").read_text()) - process.memory_info().rss
        )
    if hasattr(psutil, "RLIMIT_AS") and process.rlimit(psutil.RLIMIT_AS)[0] > 0:
        limits.append(process.rlimit(psutil.RLIMIT_AS)[0] - process.memory_info().vms)
    return max(0, min(limits))


def _shown(size: int) -> str:
    return f"{size / 1e9:.3g} GB" if size >= 1e9 else f"{size / 1e6:.3g} MB"
