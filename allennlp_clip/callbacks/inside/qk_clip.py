"""QK-clip, from Kimi K2's report (arXiv:2507.20534): scales down heads with large logits."""

import logging
from typing import TYPE_CHECKING, Dict, List, Mapping, Optional
from weakref import WeakSet

import numpy as np
import torch
from torch import nn

from allennlp_clip.callbacks.base import Callback
from allennlp_clip.callbacks.inside import attention, modules
from allennlp_clip.callbacks.inside.attention import Attention, Rows
from allennlp_clip.callbacks.inside.gathering import log_largest_logits
from allennlp_clip.callbacks.inside.logits import Logits
from allennlp_clip.callbacks.inside.scaling_check import refuse
from allennlp_clip.gradients.ranks.peers import Ranks
from allennlp_clip.results import StepRecord

if TYPE_CHECKING:
    from allennlp_clip.pipeline import Pipeline

logger = logging.getLogger(__name__)

_taken: "WeakSet[nn.Module]" = WeakSet()  # With several optimizers, one pipeline scales a layer.


class QkClip(Callback):
    """Carries out `max_attention_logit`."""

    def __init__(self, pipeline: "Pipeline", limit: float) -> None:
        self._pipeline = pipeline
        self._limit = limit
        self._steps = 0
        self.layers: Dict[str, Attention] = {}
        self._logits: Optional[Logits] = None

    def on_start(self, pipeline: "Pipeline") -> None:
        model = modules.require_model(pipeline.module, "max_attention_logit")
        _check_setting(model, pipeline.ranks)
        layers = _trainable_layers(model)
        self.layers = {name: layer for name, layer in layers.items() if layer.module not in _taken}
        _taken.update(layer.module for layer in self.layers.values())
        self._logits = Logits(self.layers, is_due=lambda: True, checks_scaling=True)

    def before_optimizer_step(self, record: StepRecord) -> None:
        if self._logits is not None:
            record.device_values.update(self._logits.take())

    def after_optimizer_step(self, record: StepRecord) -> None:
        largest = log_largest_logits(record, self._pipeline.ranks)
        if not record.result.skipped:
            self._apply(largest)

    def on_finish(self, error: Optional[BaseException]) -> None:
        if self._logits is not None:
            self._logits.close()
        _taken.difference_update(layer.module for layer in self.layers.values())
        self.layers = {}
        self._logits = None
        self._steps = 0

    def _apply(self, largest: Mapping[str, np.ndarray]) -> None:
        """Scales down each head whose largest logit in this step was over the limit."""
        self._steps += 1
        if self._steps == 2:  # The first forward pass may have come before our hooks.
            self._check_seen([name for name in self.layers if name not in largest])
        for name, layer in self.layers.items():
            logits = np.nan_to_num(largest.get(name, np.zeros(1)), posinf=0)
            if logits.max() > self._limit:
                self._scale(layer, self._limit / logits.clip(min=self._limit))

    def _scale(self, layer: Attention, factors: np.ndarray) -> None:
        """
        Scales each head's query and key weights, so that its logits shrink by its factor.

        The query and the key share a factor. A shared key shrinks no more than all its heads.
        """
        sizes = [len(rows[0].of(rows[0].parameter)) for rows in (layer.queries, layer.keys)]
        sharing = sizes[0] // sizes[1]
        of_keys = np.sqrt(factors.reshape(-1, sharing).max(1))
        of_queries = factors / of_keys.repeat(sharing)
        copies = self._pipeline.require_training().copies_of(layer.parameters)
        for own, factor in ((layer.queries, of_queries), (layer.keys, of_keys)):
            for rows in own:
                twins = [twin for twin, parameter in copies if parameter is rows.parameter]
                for tensor in (rows.parameter, *twins):
                    _multiply(rows, tensor, factor)

    def _check_seen(self, unseen: List[str]) -> None:
        if unseen and len(unseen) == len(self.layers):
            refuse(
                f"{unseen[0]!r} has called neither torch's scaled_dot_product_attention nor its "
                "softmax, so its logits cannot be seen"
            )
        if unseen:
            logger.warning("max_attention_logit has seen no logits of %s so far.", unseen)


def _multiply(rows: Rows, tensor: torch.Tensor, factors: np.ndarray) -> None:
    view = rows.of(tensor)
    by_row = torch.as_tensor(factors.repeat(len(view) // len(factors)), dtype=torch.float32)
    view.mul_(by_row.to(view.device).reshape(-1, *[1] * (view.dim() - 1)))


def _trainable_layers(model: nn.Module) -> Dict[str, Attention]:
    """Returns the attention layers that are trained, and refuses any that cannot be scaled."""
    found = attention.find(model)
    layers = {
        name: layout
        for name, layout in found.items()
        if any(parameter.requires_grad for parameter in layout.module.parameters())
    }
    if not layers:
        refuse("every attention layer is frozen" if found else "no attention layer was found")
    for name, layer in layers.items():
        if layer.qk_norm:
            refuse(
                f"{name + '.' + layer.qk_norm!r} normalises its input, and so undoes any scaling"
            )
        if not all(isinstance(p, nn.Parameter) and p.requires_grad for p in layer.parameters):
            refuse(f"the queries or keys of {name!r} have frozen weights, as under LoRA")
        kernel = getattr(getattr(layer.module, "config", None), "_attn_implementation", None)
        if kernel not in (None, "sdpa", "eager"):
            refuse(f"{name!r} uses {kernel}, and only 'sdpa' and 'eager' show their logits")
    for name, module in modules.named(model).items():
        is_known = any(modules.is_within(layer_name, name) for layer_name in found)
        if type(module).__name__.endswith("Attention") and not is_known:
            logger.warning("max_attention_logit leaves out %r, whose layout is not known.", name)
    return layers


def _check_setting(model: nn.Module, ranks: Ranks) -> None:
    engine = ranks.sharding.engine if ranks.sharding else None
    if engine or any("ds_id" in vars(parameter) for parameter in model.parameters()):
        refuse(f"{engine or 'DeepSpeed'} shards the weights")
    if ranks.stages > 1:
        refuse("the model is cut into pipeline stages")
    if ranks.has_unknown_peers:
        refuse("the other ranks are not known. Give the DDP wrapper as the model")
