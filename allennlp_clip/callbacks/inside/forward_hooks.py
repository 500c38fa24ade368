"""Watches the forward passes of some modules, and stores nothing on them."""

import inspect
import weakref
from functools import partial
from typing import Any, Callable, Mapping, Optional

from torch import nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from allennlp_clip.patching import Patches

_OPTIONS = inspect.signature(register_module_forward_hook).parameters

SEES_KEYWORDS = "with_kwargs" in _OPTIONS
"""Whether this version of torch shows a global hook the keyword arguments of a module."""


class ForwardHooks:
    """
    Calls `before(name, module, args)` and `after(name, kwargs, output)` around each module.

    These are torch's global hooks, so a pickle, a copy or a script of the model has no trace of
    them. They come off with `remove()`, or when this object is no longer used.
    """

    def __init__(
        self,
        modules: Mapping[str, nn.Module],
        after: Callable[[str, Mapping[str, Any], Any], None],
        before: Optional[Callable[[str, nn.Module, Any], None]] = None,
    ) -> None:
        self._modules = modules
        self.before = before
        self.after = after
        # DataParallel's replicas share this dict with their original, and a copy has its own.
        self.names = {id(module._forward_hooks): name for name, module in modules.items()}
        handles = Patches()
        reference = weakref.ref(self)
        options = {key: True for key in ("with_kwargs", "always_call") if key in _OPTIONS}
        handles.on_removal(
            register_module_forward_hook(partial(_after, reference), **options).remove
        )
        if before is not None:
            handles.on_removal(register_module_forward_pre_hook(partial(_before, reference)).remove)
        self.remove = weakref.finalize(self, handles.remove)


def _before(reference: Callable[[], Any], module: nn.Module, args: Any) -> None:
    hooks = reference()
    if hooks is not None and id(module._forward_hooks) in hooks.names:
        hooks.before(hooks.names[id(module._forward_hooks)], module, args)


def _after(reference: Callable[[], Any], module: nn.Module, args: Any, *rest: Any) -> None:
    """
    Passes a watched module's output on.

    After an error, and on older versions, torch passes the output without the keywords.
    """
    hooks = reference()
    if hooks is not None and id(module._forward_hooks) in hooks.names:
        kwargs = rest[0] if len(rest) == 2 else {}
        hooks.after(hooks.names[id(module._forward_hooks)], kwargs, rest[-1])
