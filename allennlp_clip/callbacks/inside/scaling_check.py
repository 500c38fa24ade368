"""Checks that scaling a layer's query and key weights would scale its attention logits."""

from typing import Any, Callable, Dict, List, NoReturn, Sequence

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_map

from allennlp_clip.callbacks.inside.attention import layout_of
from allennlp_clip.registry import ConfigurationError

MASKED = -1e4
"""What an additive mask has, or less, where it hides a key."""

_FACTORS = 0.5, 0.0
_TOLERANCE = 0.1  # As a share of the logits. It leaves room for a soft cap on them.


class ScalingCheck:
    """
    Repeats a layer's operations on copies of its weights, up to the logits.

    In one copy the queries' and keys' rows are halved, and in the other they are 0, which leaves
    only masks and position biases. Beyond those, halving must quarter the logits of every head.
    The layer itself runs once, with its own weights.
    """

    def __init__(self, name: str, module: nn.Module) -> None:
        self._name = name
        self.has_passed = False
        self._variants: Dict[int, List[Tensor]] = {}
        """By a tensor's id: the tensor itself, and then what it would be under each factor."""
        layout = layout_of(module)
        assert layout is not None
        for parameter in layout.parameters:
            self._variants[id(parameter)] = [parameter, *_copies(parameter)]
        for rows in (*layout.queries, *layout.keys):
            for factor, copy in zip(_FACTORS, self._variants[id(rows.parameter)][1:]):
                rows.of(copy).mul_(factor)

    def variants(self, tensor: Tensor) -> List[Tensor]:
        """Returns the tensor as it is, and as it would be under each factor."""
        found = self._variants.get(id(tensor), [tensor] * (1 + len(_FACTORS)))
        return [variant.detach() for variant in found]

    def follow(self, function: Callable, args: Any, kwargs: Any) -> Any:
        """Calls a torch function, and again for each factor if it depends on the weights."""
        if not any(id(value) in self._variants for value in tree_flatten((args, kwargs))[0]):
            return function(*args, **kwargs)
        calls = [self._arguments_under(index, (args, kwargs)) for index in range(len(_FACTORS))]
        result = function(*args, **kwargs)
        outputs = _tensors_in(result)
        if outputs:
            with torch.no_grad():
                others = [_tensors_in(function(*own, **keywords)) for own, keywords in calls]
            for variants in zip(outputs, *others):
                self._variants[id(variants[0])] = list(variants)
        return result

    @torch.no_grad()
    def compare(self, variants: Sequence[Tensor]) -> None:
        """Takes the variants of the logits, each by batch, head, query and key. It may refuse."""
        rounding = 4 * torch.finfo(variants[0].dtype).eps
        logits, halved, constant = (variant.float() for variant in variants)
        is_visible = logits > MASKED / 2

        def size_by_head(values: Tensor) -> Tensor:
            return values.masked_fill(~is_visible, 0).square().sum((0, 2, 3)).sqrt()

        size = size_by_head(logits)
        effect = size_by_head(logits - constant)
        if not (size.isfinite().all() and size.any()):
            return  # Nothing can be told yet, as from weights that start at 0.
        if not logits.amax(-1).any():
            self._refuse("subtracts the largest logit before softmax, so that one cannot be seen")
        error = size_by_head(halved - constant - (logits - constant) / 4)
        has_no_effect = (effect == 0) & (size > 0)
        if (has_no_effect | (error > _TOLERANCE * effect + rounding * size)).any():
            self._refuse("has logits that do not shrink with its query and key weights")
        self.has_passed = True

    def _arguments_under(self, index: int, arguments: Any) -> Any:
        def substitute(value: Any) -> Any:
            if id(value) in self._variants:
                return self._variants[id(value)][1 + index]
            # The function may write to it.
            return value.detach().clone() if isinstance(value, Tensor) else value

        return tree_map(substitute, arguments)

    def _refuse(self, finding: str) -> NoReturn:
        refuse(f"{self._name!r} {finding}")


def refuse(reason: str) -> NoReturn:
    """Raises the error that says why `max_attention_logit` cannot work on this model."""
    raise ConfigurationError(
        f"max_attention_logit cannot work here: {reason}. Remove it from the block."
    )


def _copies(parameter: Tensor) -> List[Tensor]:
    return [parameter.detach().clone() for _ in _FACTORS]


def _tensors_in(result: Any) -> List[Tensor]:
    values = result if isinstance(result, (tuple, list)) else [result]
    return [value for value in values if isinstance(value, Tensor)]
