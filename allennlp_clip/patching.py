"""Wraps a method of one object, and leaves its class alone."""

import functools
from contextlib import contextmanager
from types import MethodType
from typing import Any, Callable, Iterator


def wrap(owner: Any, name: str, around: Callable) -> None:
    """From now on, `owner.name(...)` calls `around(original, ...)`."""
    original = getattr(owner, name)

    # A bound method with the original's attributes, which is what torch's schedulers look for.
    @functools.wraps(getattr(original, "__func__", original))
    def method(_: Any, *args: Any, **kwargs: Any) -> Any:
        return around(original, *args, **kwargs)

    setattr(owner, name, MethodType(method, owner))


@contextmanager
def wrapped(owner: Any, name: str, around: Callable) -> Iterator[None]:
    """`wrap`, until the block ends."""
    earlier = vars(owner).get(name)
    wrap(owner, name, around)
    try:
        yield
    finally:
        delattr(owner, name)
        if earlier is not None:
            setattr(owner, name, earlier)
