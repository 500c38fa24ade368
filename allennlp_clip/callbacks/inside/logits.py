"""Measures each head's largest attention logit, as the model itself computes it."""

import math
import threading
from contextlib import ExitStack, contextmanager
from functools import partial
from types import FunctionType
from typing import Any, Callable, Dict, Iterator, List, Mapping, Optional, Set, Tuple

import torch
from torch import Tensor, nn, overrides

from allennlp_clip.callbacks.inside import modules
from allennlp_clip.callbacks.inside.attention import Attention
from allennlp_clip.callbacks.inside.forward_hooks import ForwardHooks
from allennlp_clip.callbacks.inside.scaling_check import MASKED, ScalingCheck
from allennlp_clip.gradients.tensors.compat import TORCH, outside_compile

_FUSED_ARGUMENTS = "query", "key", "value", "attn_mask", "dropout_p", "is_causal"
_MAX_LOGITS, _MAX_ROWS = 1 << 24, 128  # At a time.
_HEADS = "num_heads", "num_attention_heads", "n_heads", "n_head"


class Logits:
    """
    Reads what each attention layer hands to fused attention or to softmax. So rotary embeddings,
    masks and scales are all as the model has them.

    With `checks_scaling`, a layer's first pass also checks that QK-clip would work on it.
    """

    def __init__(
        self, layers: Mapping[str, Attention], is_due: Callable[[], bool], checks_scaling: bool
    ) -> None:
        self._is_due = is_due
        self._unchecked: Set[str] = set(layers) if checks_scaling else set()
        self._largest: Dict[str, List[Tensor]] = {name: [] for name in layers}
        self._running: Dict[Tuple[int, str], Tuple[ExitStack, Optional[ScalingCheck]]] = {}
        """The forward passes that are being read, by thread and layer."""
        watched = {name: layer.module for name, layer in layers.items()}
        self._hooks = ForwardHooks(watched, self._leave, self._enter)

    def take(self) -> Dict[Tuple[str, str], Tensor]:
        """Returns each head's largest logit, for the layers that have run since the last call."""
        found = {}
        for name, passes in self._largest.items():
            if passes:  # DataParallel's are on several devices.
                found["logits", name] = torch.stack(
                    [largest.float().to(passes[0].device) for largest in passes]
                ).amax(0)
                passes.clear()
        return found

    def close(self) -> None:
        """Stops watching the layers."""
        self._hooks.remove()
        for _, name in list(self._running):  # An interrupt ends a layer without its hook.
            self._leave(name, {}, None)

    @outside_compile
    def _enter(self, name: str, module: nn.Module, args: Any) -> None:
        self._leave(name, {}, None)
        if self._is_due() and modules.is_training(module):
            check = ScalingCheck(name, module) if name in self._unchecked else None
            stack = ExitStack()
            stack.enter_context(_reading(module, self._largest[name], check))
            self._running[threading.get_ident(), name] = stack, check

    @outside_compile
    def _leave(self, name: str, kwargs: Any, output: Any) -> None:
        stack, check = self._running.pop((threading.get_ident(), name), (None, None))
        if stack is not None:
            stack.close()
        if check is not None and check.has_passed:
            self._unchecked.discard(name)


class _LogitReader(overrides.TorchFunctionMode):
    """Sees each torch function that one pass of a layer calls, in that thread alone."""

    def __init__(self, module: Any, largest: List[Tensor], check: Optional[ScalingCheck]) -> None:
        self._module = module
        self._largest = largest
        self._check = check

    @outside_compile
    def __torch_function__(
        self, function: Callable, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        name = getattr(function, "__name__", "")
        if name == "softmax":
            self._read_softmax(args[0] if args else kwargs["input"])
        elif name == "scaled_dot_product_attention":
            self._read_fused({**dict(zip(_FUSED_ARGUMENTS, args)), **kwargs})
        elif name == "multi_head_attention_forward":  # A mode would see only this one call.
            with _reading(self._module, self._largest, self._check):
                return _without_dispatch(function)(*args, **kwargs)
        if self._check is not None and not self._check.has_passed:
            return self._check.follow(function, args, kwargs)
        return function(*args, **kwargs)

    def _read_softmax(self, logits: Tensor) -> None:
        heads = next((getattr(self._module, n) for n in _HEADS if hasattr(self._module, n)), 0)
        if logits.numel() and (logits.dim() == 4 or (logits.dim() == 3 and heads)):
            shape = logits.shape if logits.dim() == 4 else (-1, heads, *logits.shape[1:])
            self._largest.append(logits.detach().reshape(shape).amax((0, 2, 3)))
            if self._check is not None:
                self._check.compare(
                    [variant.reshape(shape) for variant in self._check.variants(logits)]
                )

    def _read_fused(self, given: Dict[str, Any]) -> None:
        query, key = given["query"], given["key"]
        if query.dim() == 4 and query.numel() and key.numel():
            options = map(given.get, ("attn_mask", "is_causal", "scale"))
            self._largest.append(largest_logits(query, key, *options))
            if self._check is not None:
                pairs = zip(self._check.variants(query), self._check.variants(key))
                self._check.compare([q[:, :, :_MAX_ROWS] @ _keys_for(q, k) for q, k in pairs])


@contextmanager
def _reading(module: Any, largest: List[Tensor], check: Optional[ScalingCheck]) -> Iterator[None]:
    new_mode = partial(_LogitReader, module, largest, check)
    push = getattr(overrides, "push_torch_function_mode", None)
    with push(new_mode) if push and TORCH < (1, 13) else new_mode():
        yield


def _without_dispatch(function: Any) -> Callable:
    """
    Returns a copy of one of torch's Python functions that runs its body, though a mode is active.
    """
    names = {**function.__globals__, "has_torch_function": lambda tensors: False}
    return FunctionType(function.__code__, names, argdefs=function.__defaults__)


def _keys_for(query: Tensor, key: Tensor) -> Tensor:
    """Returns the keys as columns, with any that several heads share repeated for each."""
    return key.repeat_interleave(query.shape[1] // key.shape[1], 1).transpose(-2, -1)


@torch.no_grad()
def largest_logits(query: Tensor, key: Tensor, mask: Any, is_causal: Any, scale: Any) -> Tensor:
    """Returns each head's largest logit. To bound the memory, it takes a few queries at a time."""
    (batch, heads, rows, width), columns = query.shape, key.shape[2]
    size = max(1, min(_MAX_ROWS, _MAX_LOGITS // (batch * heads * columns)))
    keys = _keys_for(query, key.float())
    places = torch.arange(max(rows, columns), device=query.device)
    largest = []
    with torch.autocast(query.device.type, enabled=False):
        for start in range(0, rows, size):
            span = slice(start, min(rows, start + size))
            logits = query[:, :, span].float() @ keys
            if is_causal:
                logits.masked_fill_(places[:columns] > places[span, None], -math.inf)
            if mask is not None:
                logits.masked_fill_(_hidden(mask, span), -math.inf)
            largest.append(logits.amax((0, 2, 3)))
    return torch.stack(largest).amax(0) * (width**-0.5 if scale is None else scale)


def _hidden(mask: Tensor, span: slice) -> Tensor:
    mask = mask[..., span, :] if mask.dim() > 1 and mask.shape[-2] > 1 else mask
    return ~mask if mask.dtype == torch.bool else mask <= mask.new_tensor(MASKED)
