"""The one way to replace a method of an object, for where a framework has no hook of its own."""

import functools
from contextlib import contextmanager
from typing import Any, Callable, Dict, Iterator, List, Optional, Tuple


class Patch:
    """
    Makes `owner.name(...)` call `around(original, ...)`, and leaves the owner's class alone.

    A copy or a pickle of the owner has its class's own method in this one's place.
    """

    def __init__(self, owner: Any, name: str, around: Callable) -> None:
        self._original = getattr(owner, name)
        functools.update_wrapper(self, self._original, updated=())
        self._name = name
        self._earlier = vars(owner).get(name)
        self._around: Optional[Callable] = around
        # torch's schedulers take a step apart as they would a bound method, and mark it as theirs.
        self.__self__ = owner
        for mark in ("_wrapped_by_lr_sched", "_with_counter"):
            if hasattr(self._original, mark):
                setattr(self, mark, True)
        setattr(owner, name, self)

    @property
    def __func__(self) -> Callable:
        return lambda _, *args, **kwargs: self(*args, **kwargs)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._around is None:
            return self._original(*args, **kwargs)
        return self._around(self._original, *args, **kwargs)

    def __reduce__(self) -> Tuple[Callable, tuple]:
        return getattr, (self.__self__, self._name)  # Runs before the copy has its attributes.

    def remove(self) -> None:
        """
        Puts the method back. If someone has wrapped this patch, it stays and only passes calls on.
        """
        self._around, owner = None, self.__self__
        outermost = vars(owner).get(self._name)
        while isinstance(outermost, Patch) and outermost._around is None:
            outermost = outermost._earlier
            if outermost is None:
                delattr(owner, self._name)
            else:
                setattr(owner, self._name, outermost)


class Patches:
    """A set of changes to other objects, which come off together. A copy of it holds none."""

    def __init__(self) -> None:
        self._undos: List[Callable[[], Any]] = []

    def __reduce__(self) -> Tuple[Callable, tuple]:
        return Patches, ()

    def __bool__(self) -> bool:
        return bool(self._undos)

    def add(self, owner: Any, name: str, around: Callable) -> None:
        """Makes a `Patch`, which `remove` will take off."""
        self.on_removal(Patch(owner, name, around).remove)

    def on_removal(self, undo: Callable[[], Any]) -> None:
        """Adds any other function for `remove` to call."""
        self._undos.append(undo)

    def remove(self) -> None:
        """Undoes all the changes, the last one first."""
        while self._undos:
            self._undos.pop()()


def without_patches(state: Dict[str, Any]) -> Dict[str, Any]:
    """Drops our patches from the `state_dict()` of an object that saves all its attributes."""
    return {key: value for key, value in state.items() if not isinstance(value, Patch)}


@contextmanager
def patched(owner: Any, name: str, around: Callable) -> Iterator[None]:
    """Makes a `Patch` that lasts until the `with` block ends."""
    patch = Patch(owner, name, around)
    try:
        yield
    finally:
        patch.remove()


def do_nothing(original: Callable, *args: Any, **kwargs: Any) -> None:
    """Turns a method off, when it is used as a patch's `around`."""
