"""Finds a model's attention layers, and the weights that make their queries and keys."""

import re
from typing import Any, Dict, List, NamedTuple, Optional

from torch import Tensor, nn

from allennlp_clip.callbacks.inside import modules

_APART = ("q_proj", "k_proj"), ("query", "key"), ("q_lin", "k_lin"), ("q", "k"), ("wq", "wk")
_FUSED = "c_attn", "qkv"  # All the queries, then the keys, and then the values.
_QK_NORM = re.compile(r"(q|k|qk|query|key)_?(layer_?)?(norm|ln)")


class Rows(NamedTuple):
    """A range of a parameter's output rows, which hold one head after another."""

    parameter: Tensor
    span: slice = slice(None)
    axis: int = 0

    def of(self, tensor: Tensor) -> Tensor:
        """Returns a view of these rows in `tensor`, which is the parameter or a copy of it."""
        return tensor.detach().transpose(0, self.axis)[self.span]


class Attention(NamedTuple):
    """An attention layer, with the rows of weights and biases that make its queries and keys."""

    module: Any
    queries: List[Rows]
    keys: List[Rows]

    @property
    def parameters(self) -> List[Tensor]:
        """The parameters that hold those rows."""
        return [rows.parameter for rows in (*self.queries, *self.keys)]

    @property
    def qk_norm(self) -> Optional[str]:
        """The name of the submodule that normalises queries or keys, if there is one."""
        inner = ((n, m) for n, m in self.module.named_children() if type(m) is not nn.Identity)
        return next((name for name, _ in inner if _QK_NORM.fullmatch(name)), None)


def find(model: nn.Module) -> Dict[str, Attention]:
    """Returns the model's attention layers whose layout is known, by name."""
    found = {name: layout_of(module) for name, module in modules.named(model).items()}
    return {name: layout for name, layout in found.items() if layout is not None}


def layout_of(module: Any) -> Optional[Attention]:
    """Returns where a module keeps its queries' and keys' weights, if it is an attention layer."""
    if isinstance(module, nn.MultiheadAttention):
        return _of_torch(module)
    own = {n: m for n, m in module.named_children() if isinstance(getattr(m, "weight", 0), Tensor)}
    for query, key in _APART:
        if query in own and key in own:
            return Attention(module, _rows(own[query]), _rows(own[key]))
    for fused in (own[name] for name in _FUSED if name in own and own[name].weight.dim() == 2):
        width, outputs = sorted(fused.weight.shape)
        first, second = (_rows(fused, slice(i * width, (i + 1) * width)) for i in (0, 1))
        if "q_attn" in own:  # GPT-2's cross-attention fuses only the keys and the values.
            return Attention(module, _rows(own["q_attn"]), first)
        if outputs == 3 * width:
            return Attention(module, first, second)
    return None


def _rows(layer: Any, span: slice = slice(None)) -> List[Rows]:
    axis = int(type(layer).__name__ == "Conv1D")
    bias = getattr(layer, "bias", None)
    return [Rows(layer.weight, span, axis), *([] if bias is None else [Rows(bias, span)])]


def _of_torch(module: Any) -> Attention:
    """Returns the layout of `nn.MultiheadAttention`, which may pack its three projections."""
    width, packed = module.embed_dim, (module.in_proj_weight, module.in_proj_bias)
    first, second = (
        [
            Rows(packed_tensor, slice(i * width, (i + 1) * width))
            for packed_tensor in packed
            if packed_tensor is not None
        ]
        for i in (0, 1)
    )
    if module.q_proj_weight is not None:
        first = [*first, Rows(module.q_proj_weight)]
        second = [*second, Rows(module.k_proj_weight)]
    extra = [] if module.bias_k is None else [Rows(module.bias_k, axis=2)]
    return Attention(module, first, second + extra)
