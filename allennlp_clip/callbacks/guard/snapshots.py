"""Keeps two snapshots of a model with all its optimizers: one that proved healthy, and the next."""

import logging
import os
import socket
import weakref
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, Callable, List, NamedTuple, Optional, Tuple

import psutil

from allennlp_clip.gradients.optim import optimizers
from allennlp_clip.gradients.ranks.peers import Ranks
from allennlp_clip.registry import ConfigurationError
from allennlp_clip.rules.base import GradientClipper
from allennlp_clip.storage.snapshots.snapshot import Snapshot, size_in_bytes
from allennlp_clip.storage.snapshots.training_state import TrainingState

if TYPE_CHECKING:
    from allennlp_clip.callbacks.guard.recovery import Recovery

logger = logging.getLogger(__name__)

# A snapshot comes after each twentieth of the steps so far, within these bounds.
_SHARE, _SHORTEST_INTERVAL, _LONGEST_INTERVAL = 20, 25, 500


class Member:
    """One pipeline's part of a model's training."""

    def __init__(self, trained: TrainingState, clipper: GradientClipper) -> None:
        self.trained, self.clipper = trained, clipper
        self.snapshots: Optional[Snapshots] = None
        self.recovery: Optional[Recovery] = None
        self._parameters = 0

    def join(self) -> None:
        """Makes this member go back as one with any others of its model, as under `'rollback'`."""
        _joined[self] = None

    def keep_snapshots(self, ranks: Ranks, weights_of_step: Optional[int]) -> None:
        """
        Takes the first snapshot, or shares those of the model's other optimizers. `weights_of_step`
        is the step that the run has just been rolled back to, if it has.
        """
        parameters = sum(len(group["params"]) for _, group in self.trained.optimizers.groups())
        if self.snapshots is None:
            shared = (member.snapshots for member in self.with_others() if member.snapshots)
            self.snapshots = next(shared, None) or Snapshots(self, ranks.from_each, weights_of_step)
        if parameters != self._parameters:
            self._parameters = parameters
            self.snapshots.take_in_new_weights()

    def with_others(self) -> List["Member"]:
        """Returns this member, and those whose optimizers train a part of the same model."""
        if self not in _joined:
            return [self]
        return [other for other in _joined if _overlap(self, other) or _overlap(other, self)]

    def leave(self) -> None:
        """Takes this member out of any shared snapshots."""
        _joined.pop(self, None)
        self.snapshots = self.recovery = None


_joined: "weakref.WeakKeyDictionary[Member, None]" = weakref.WeakKeyDictionary()
"""The members under `'rollback'`, in the order in which they joined."""


class DatedSnapshot(NamedTuple):
    """A snapshot, with the step after which it was taken."""

    step: int
    snapshot: Snapshot


class Snapshots:
    """
    The two snapshots of one model. The first member to step takes them, and any may restore one.
    """

    def __init__(
        self, owner: Member, from_each_rank: Callable[[Any], List[Any]], step: Optional[int]
    ) -> None:
        self._owner, self._from_each_rank = owner, from_each_rank
        self._check_room()
        self.healthy = self._kept(owner.clipper.completed_steps if step is None else step)
        self._next: Optional[DatedSnapshot] = None
        """The one that may yet prove healthy or, in a roll-back's trial, the state it left."""
        self._has_stated_size = False

    def advance(self, member: Member, step: int, healthy_step: int, is_calm: bool) -> None:
        """
        Promotes the next snapshot once it has proved healthy, and takes another when that is due.
        """
        if member is not self._owner:
            return
        if not self._has_stated_size:  # Only now has the optimizer made its state.
            self._has_stated_size = True
            size = self._check_room()
            logger.info("A roll-back's two snapshots take %s of this rank's host memory.", size)
        if self._next is not None and self._next.step < healthy_step:
            self.healthy, self._next = self._next, None
        interval = min(max(step // _SHARE, _SHORTEST_INTERVAL), _LONGEST_INTERVAL)
        if self._next is None and is_calm and step >= self.healthy.step + interval:
            self._take_next(step)

    def take_in_new_weights(self) -> None:
        """Adds to the snapshots any weights that an optimizer has just been given."""
        for kept in filter(None, [self.healthy, self._next]):
            kept.snapshot.tensors.add_new()

    def go_back(self, keeps_the_present: bool) -> None:
        """
        Restores the healthy snapshot, after copying the present state if that may be needed again.
        """
        self._next = None
        if keeps_the_present and self._has_room():
            self._take_next(self._owner.clipper.completed_steps)
        self.healthy.snapshot.restore()

    def return_to_the_present(self) -> bool:
        """Restores the state that the last roll-back left. Returns whether there was one."""
        present, self._next = self._next, None
        if present is not None:
            present.snapshot.restore()
        return present is not None

    def forget_the_present(self) -> None:
        """Frees the state that the last roll-back left."""
        self._next = None

    def start_again(self, step: int) -> None:
        """Makes the present state the healthy snapshot."""
        self._next = None
        self._take_next(step)
        self.healthy = self._next or self.healthy
        self._next = None

    def _take_next(self, step: int) -> None:
        with suppress(MemoryError):  # Memory that has since been taken must not cost the run.
            self._next = self._kept(step)
        if not all(self._from_each_rank(self._next is not None)):
            self._next = None

    def _kept(self, step: int) -> DatedSnapshot:
        members = self._owner.with_others()
        trained = [member.trained for member in members]
        clippers = [member.clipper for member in members]
        try:
            return DatedSnapshot(step, Snapshot(trained, clippers))
        except RuntimeError as error:  # torch's allocator has no error of its own on the host.
            if "memory" not in str(error).lower():
                raise
            raise MemoryError from error

    def _has_room(self) -> bool:
        """Returns whether every rank has the memory for one more snapshot."""
        needed, room = self._size_and_room()
        return all(self._from_each_rank(needed <= room))

    def _size_and_room(self) -> Tuple[int, int]:
        size = size_in_bytes([member.trained for member in self._owner.with_others()])
        return size, _free_memory() // self._ranks_on_this_machine()

    def _check_room(self) -> str:
        size, room = self._size_and_room()
        needed = 2 * size
        for own, free in self._from_each_rank((needed, room)):
            if own > free:
                raise ConfigurationError(
                    f"on_divergence is 'rollback', whose two snapshots need {_shown(own)} of host "
                    f"memory for a rank, but only {_shown(free)} is free. Use 'stop' and resume "
                    "from the checkpoint that it names, or shard the model, or add memory."
                )
        return _shown(needed)

    def _ranks_on_this_machine(self) -> int:
        """Counts them by host name. torchrun's own count also covers ranks outside our group."""
        host = socket.gethostname()
        counted = self._from_each_rank(host).count(host)
        return max(counted, int(os.environ.get("LOCAL_WORLD_SIZE", 1)))


def _overlap(first: Member, second: Member) -> bool:
    module = first.trained.module
    own = set(map(id, module.parameters())) if module is not None else set()
    return first is second or not own.isdisjoint(
        map(id, optimizers.owned(second.trained.optimizers.given))
    )


def _free_memory() -> int:
    """Returns the free bytes, under the limits of the machine, a container and the process."""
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
