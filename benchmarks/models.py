"""Parameters with the shapes of real models, and gradients that can be reset."""

from typing import Callable, Dict, List, Tuple

import torch

Shapes = Dict[str, Tuple[int, ...]]


def bert_base() -> Shapes:
    shapes: Shapes = {}

    def layer(name: str, *shape: int, bias: bool = True) -> None:
        shapes[f"{name}.weight"] = shape
        if bias:
            shapes[f"{name}.bias"] = shape[:1]

    for name, rows in [("word", 30522), ("position", 512), ("token_type", 2)]:
        layer(f"embeddings.{name}", rows, 768, bias=False)
    layer("embeddings.norm", 768)
    for i in range(12):
        for name in ("query", "key", "value", "output"):
            layer(f"encoder.{i}.{name}", 768, 768)
        layer(f"encoder.{i}.attention_norm", 768)
        layer(f"encoder.{i}.up", 3072, 768)
        layer(f"encoder.{i}.down", 768, 3072)
        layer(f"encoder.{i}.output_norm", 768)
    layer("pooler", 768, 768)
    return shapes


def bilstm_tagger() -> Shapes:
    lstm = torch.nn.LSTM(100, 300, num_layers=2, bidirectional=True)
    return {
        "embedding.weight": (20000, 100),
        **{f"lstm.{name}": tuple(weight.shape) for name, weight in lstm.named_parameters()},
        "tags.weight": (17, 600),
        "tags.bias": (17,),
    }


def tiny_tensors() -> Shapes:
    return {f"layers.{i}.weight": (256,) for i in range(2000)}


SHAPES: Dict[str, Callable[[], Shapes]] = {
    "BERT-base": bert_base,
    "BiLSTM tagger": bilstm_tagger,
    "2,000 × 256": tiny_tensors,
}


class Model:
    """Its gradients are standard normal, in separate allocations as autograd leaves them."""

    def __init__(
        self,
        shapes: Shapes,
        dtype: torch.dtype = torch.float32,
        device: str = "cpu",
        half_zero: bool = False,
    ) -> None:
        torch.manual_seed(0)
        self.named = [
            (name, torch.nn.Parameter(torch.full(s, 0.02, dtype=dtype, device=device)))
            for name, s in shapes.items()
        ]
        self.parameters = [parameter for _, parameter in self.named]
        self._originals = [torch.randn(shape).to(device, dtype) for shape in shapes.values()]
        for original in self._originals[: len(shapes) // 2 if half_zero else 0]:
            original.zero_()
        self.gradients: List[torch.Tensor] = [original.clone() for original in self._originals]
        for parameter, gradient in zip(self.parameters, self.gradients):
            parameter.grad = gradient
        self.size = sum(gradient.numel() for gradient in self.gradients)

    def reset(self) -> None:
        for gradient, original in zip(self.gradients, self._originals):
            gradient.copy_(original)
