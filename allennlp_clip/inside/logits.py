"""Measures each head's largest attention logit, as the model itself computes it."""

import math
from contextlib import ExitStack
from functools import partial
from typing import Any, Callable, Dict, Mapping

import torch
from torch import Tensor
from torch.nn import functional

from allennlp_clip.gradients.tensors.compat import outside_compile
from allennlp_clip.inside import modules
from allennlp_clip.inside.attention import Attention
from allennlp_clip.patching import Patches, patched

_FUSED = "scaled_dot_product_attention"
_MOST_LOGITS, _MOST_ROWS = 1 << 24, 128  # At a time.
_MASKED = -1e4  # What an additive mask has, or less, where it hides a key.
_HEADS = "num_heads", "num_attention_heads", "n_heads", "n_head"


class Logits:
    """
    While an attention layer runs, this looks at what it hands to fused attention or to softmax.
    So rotary embeddings, masks and scales are all as the model has them.
    """

    def __init__(self, layers: Mapping[str, Attention], is_due: Callable[[], bool]) -> None:
        self._is_due, self._patches = is_due, Patches()
        self._largest: Dict[str, Tensor] = {}
        for name, layer in layers.items():
            around = outside_compile(partial(self._forward, name, layer.module))
            self._patches.add(layer.module, "forward", around)

    def take(self) -> Dict[str, Tensor]:
        """For each layer that has run since the last call, one figure for each head."""
        found, self._largest = self._largest, {}
        return found

    def close(self) -> None:
        self._patches.remove()

    def _forward(self, name: str, module: Any, forward: Callable, *args: Any, **kwargs: Any) -> Any:
        with ExitStack() as stack:
            if self._is_due() and modules.is_training(module):
                for owner in (functional, torch):
                    around = partial(self._softmax, name, module)
                    stack.enter_context(patched(owner, "softmax", around))
                if hasattr(functional, _FUSED):
                    stack.enter_context(patched(functional, _FUSED, partial(self._fused, name)))
            return forward(*args, **kwargs)

    def _softmax(
        self, name: str, module: Any, softmax: Callable, input: Tensor, *args: Any, **kwargs: Any
    ) -> Tensor:
        heads = next((getattr(module, each) for each in _HEADS if hasattr(module, each)), 0)
        if input.numel() and (input.dim() == 4 or (input.dim() == 3 and heads)):
            largest = input.detach().amax((-2, -1))
            self._note(name, (largest if input.dim() == 4 else largest.view(-1, heads)).amax(0))
        return softmax(input, *args, **kwargs)

    def _fused(self, name: str, attend: Callable, *args: Any, **kwargs: Any) -> Tensor:
        names = "query", "key", "value", "attn_mask", "dropout_p", "is_causal"
        given = {**dict(zip(names, args)), **kwargs}
        query, key = given["query"].detach(), given["key"].detach()
        if query.dim() == 4 and query.numel() and key.numel():
            options = map(given.get, ("attn_mask", "is_causal", "scale"))
            self._note(name, largest_logits(query, key, *options))
        return attend(*args, **kwargs)

    def _note(self, name: str, largest: Tensor) -> None:
        largest = largest.float()
        self._largest[name] = torch.maximum(self._largest.get(name, largest), largest)


@torch.no_grad()
def largest_logits(query: Tensor, key: Tensor, mask: Any, is_causal: Any, scale: Any) -> Tensor:
    """For each head. It takes a few rows of queries at a time."""
    (batch, heads, rows, width), columns = query.shape, key.shape[2]
    size = max(1, min(_MOST_ROWS, _MOST_LOGITS // (batch * heads * columns)))
    keys = key.float().repeat_interleave(heads // key.shape[1], 1).transpose(-2, -1)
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
    return ~mask if mask.dtype == torch.bool else mask <= mask.new_tensor(_MASKED)
