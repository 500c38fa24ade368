"""Measures each layer's activations, gradient and update, on the steps that record them."""

import math
from typing import TYPE_CHECKING, Any, Dict, Iterator, List, Optional, Sequence, Tuple

import numpy as np
import torch
from torch import Tensor, nn

from allennlp_clip.callbacks.base import Callback
from allennlp_clip.callbacks.inside import attention, modules
from allennlp_clip.callbacks.inside.forward_hooks import ForwardHooks
from allennlp_clip.callbacks.inside.gathering import gather, log_largest_logits
from allennlp_clip.callbacks.inside.logits import Logits
from allennlp_clip.gradients.tensors.compat import local_part, outside_compile
from allennlp_clip.gradients.tensors.samples import sample_of
from allennlp_clip.results import StepRecord

if TYPE_CHECKING:
    from allennlp_clip.pipeline import Pipeline

Terms = Dict[Tuple[str, str], Tensor]
"""Vectors by kind and layer. The squares of their terms add up, over ranks too."""

_WHOLE = "whole gradient"  # The one kind that is of no layer.


class LayerStatistics(Callback):
    """Carries out `log_activations_every`."""

    def __init__(self, pipeline: "Pipeline", every: int) -> None:
        self._pipeline, self._every = pipeline, every
        self._layers: Dict[str, nn.Module] = {}
        self._hooks: Optional[ForwardHooks] = None
        self._logits: Optional[Logits] = None

    @property
    def _model(self) -> nn.Module:
        return modules.require_model(self._pipeline.module, "log_activations_every")

    def on_start(self, pipeline: "Pipeline") -> None:
        named = modules.named(self._model)
        names = {id(module): name for name, module in named.items()}
        self._layers = {names[id(m)]: m for m in _layers_in(named[""]) if id(m) in names}
        self._terms: Terms = {}
        self._before: Dict[str, List[Tensor]] = {}
        self._activations: Dict[str, List[Tensor]] = {name: [] for name in self._layers}
        self._hooks = ForwardHooks(self._layers, after=self._see)
        if pipeline.clipper.run_settings.max_attention_logit is None:  # Or QK-clip reads them.
            self._logits = Logits(attention.find(self._model), self._is_due, checks_scaling=False)

    def on_finish(self, error: Optional[BaseException]) -> None:
        if self._hooks is not None:
            self._hooks.remove()
        if self._logits is not None:
            self._logits.close()
        self._layers = {}
        self._hooks = None
        self._logits = None

    def before_clipping(self, record: StepRecord) -> None:
        if not self._is_due():
            return
        gradients = ((p, p.grad) for p in self._model.parameters() if p.grad is not None)
        norms = {id(parameter): _norm(gradient) for parameter, gradient in gradients}
        self._add(_WHOLE, "", list(norms.values()))
        for name, layer in self._layers.items():
            own = [parameter for parameter in layer.parameters() if id(parameter) in norms]
            self._add("gradient", name, [norms[id(parameter)] for parameter in own])
            self._before[name] = _samples(layer)

    def after_optimizer_step(self, record: StepRecord) -> None:
        if (record.step - 1) % self._every != 0:
            return
        own = self._take_terms()
        prefix = self._pipeline.name_prefix
        if self._logits is not None:
            own.update(self._logits.take())
        for (kind, name), terms in own.items():
            record.device_values[kind, name if kind == _WHOLE else prefix + name] = terms
        ranks = self._pipeline.ranks
        log_largest_logits(record, ranks)
        names = [prefix + name for name in self._layers]
        if ranks.stages > 1:
            names = [name for of_a_rank in ranks.from_each(names) for name in of_a_rank]
        values = gather(record, ranks)
        norm = record.result.norm
        record.log["layers"] = {name: as_logged(name, values, norm) for name in names}

    def _is_due(self) -> bool:
        """
        Returns whether the step whose forward and backward passes are under way will be logged.
        """
        return self._pipeline.clipper.completed_steps % self._every == 0

    def _take_terms(self) -> Terms:
        for name, before in self._before.items():
            pairs = list(zip(before, _samples(self._layers[name])))
            self._add("weights", name, [_norm(old) for old, _ in pairs])
            self._add("update", name, [_norm(new - old) for old, new in pairs])
        for name, sizes in self._activations.items():
            if sizes:  # DataParallel's are on several devices.
                together = torch.stack([size.to(sizes[0].device) for size in sizes])
                self._terms["activation", name] = together.amax().reshape(1)
                sizes.clear()
        found = self._terms
        self._terms = {}
        self._before = {}
        return found

    @outside_compile
    def _see(self, name: str, kwargs: Any, output: Any) -> None:
        is_wanted = self._is_due() and modules.is_training(self._model)
        tensor = next(modules.floats_in(output), None) if is_wanted else None
        if tensor is not None:
            self._activations[name].append(_norm(tensor) / math.sqrt(local_part(tensor).numel()))

    def _add(self, kind: str, name: str, terms: Sequence[Tensor]) -> None:
        if terms:
            self._terms[kind, name] = torch.stack([term.to(terms[0].device) for term in terms])


def as_logged(
    name: str, ranks: Sequence[Dict[Tuple[str, str], np.ndarray]], norm: float
) -> Dict[str, Optional[float]]:
    """
    Returns one layer's statistics for the step log, from the values of all ranks.

    A gradient is given as its share of the step's `norm`, which no scaler has touched.
    """

    def ratio(part: str, whole: Tuple[str, str]) -> float:
        above, below = (
            math.sqrt(sum(float(np.square(values[key]).sum()) for values in ranks if key in values))
            for key in ((part, name), whole)
        )
        return above / below if below else math.nan

    sizes = [values["activation", name] for values in ranks if ("activation", name) in values]
    logits = [
        float(values.max())
        for rank in ranks
        for (kind, inner), values in rank.items()
        if kind == "logits" and modules.is_within(inner, name)
    ]
    found = {
        "activation": float(np.max(sizes)) if sizes else math.nan,
        "attention_logit": float(np.max(logits)) if logits else math.nan,
        "norm": norm * ratio("gradient", (_WHOLE, "")),
        "update_ratio": ratio("update", ("weights", name)),
    }
    return {key: float(f"{value:.3g}") for key, value in found.items() if math.isfinite(value)}


def _layers_in(module: nn.Module) -> Iterator[nn.Module]:
    """
    Yields the members of the outermost lists of modules, and whatever has weights beside them.
    """
    own = [
        submodule
        for submodule in module.children()
        if next(submodule.parameters(), None) is not None
    ]
    for child in own:
        has_a_list = any(isinstance(inner, nn.ModuleList) for inner in child.modules())
        is_a_holder = has_a_list or isinstance(child, nn.Sequential) or len(own) == 1
        if is_a_holder and not isinstance(module, nn.ModuleList):
            yield from _layers_in(child)
        else:
            yield child
    if not own:
        yield module


def _norm(tensor: Tensor) -> Tensor:
    values = local_part(tensor.detach())
    values = values.coalesce().values() if values.is_sparse else values
    return torch.linalg.vector_norm(values.abs().float() if values.is_complex() else values.float())


def _samples(layer: nn.Module) -> List[Tensor]:
    """Samples a layer's weights evenly, scaled so that their squares add up as the whole would."""
    pairs = ((p, sample_of(p)) for p in layer.parameters() if p.requires_grad)
    return [
        sample.float() * math.sqrt(local_part(parameter).numel() / len(sample))
        for parameter, sample in pairs
        if sample is not None
    ]
