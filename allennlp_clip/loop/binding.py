"""Which parameters a pipeline clips, and with which ranks. It is worked out on a change."""

from typing import Any, List, Optional

import torch

from allennlp_clip.clipping import runner
from allennlp_clip.gradients.optim import optimizers
from allennlp_clip.gradients.optim.parameters import FinalNames, everything_trained
from allennlp_clip.gradients.ranks import peers
from allennlp_clip.gradients.ranks.exchange import Exchange
from allennlp_clip.gradients.ranks.sharding import Sharding
from allennlp_clip.gradients.step import Step
from allennlp_clip.gradients.tensors.views import stored_values
from allennlp_clip.registry import ConfigurationError
from allennlp_clip.rule_api.base import GradientClipper
from allennlp_clip.saving import rules as saving


class Binding:
    def __init__(self) -> None:
        self.is_first_rank = True
        """Whether this is the first of the ranks that decide together, which writes their files."""
        self.has_unknown_peers = False
        self.let_go()

    def let_go(self) -> None:
        self.parameters = FinalNames()
        self.process_group: Any = None
        self.sharding: Optional[Sharding] = None
        self._ddp_wrappers: List[Any] = []
        self._key: Any = None

    def update(self, clipper: GradientClipper, model: Any, optimizer: Any, declared: Any) -> None:
        trained = optimizers.owned(optimizers.as_list(optimizer))
        is_joining = peers.is_joining(self._ddp_wrappers)
        key = id(clipper), id(model), list(map(id, trained)), declared, is_joining
        if key == self._key:
            return
        self.parameters = everything_trained(model, optimizer)
        self._ddp_wrappers = peers.ddp_wrappers(model)
        declared = peers.replicas_of(model) if declared is None else declared
        self.process_group = None if peers.is_joining(self._ddp_wrappers) else declared
        step = Step(self.parameters, optimizer, process_group=self.process_group)
        runner.prepare(clipper, step.layout)
        self._key, self.sharding = key, step.sharding
        self.is_first_rank = peers.is_first(step.sharding)
        self.has_unknown_peers = step.has_unknown_peers
        if step.has_unknown_peers:
            if clipper.run_settings.on_divergence == "rollback":
                raise ConfigurationError(
                    "on_divergence is 'rollback', but there is no telling whether other ranks hold "
                    "copies of these weights, and must go back too. Pass the DDP wrapper as the "
                    "model, outside any join(), or process_group=allennlp_clip.Replicas(group)."
                )
            runner.warn_of_unknown_peers(clipper)

    def from_each_peer(self, value: Any) -> List[Any]:
        device = self.parameters[0][1].device if self.parameters else torch.device("cpu")
        return peers.from_each(self.sharding, device, value)

    def mean_over_peers(self, values: List[float]) -> Optional[float]:
        """`None` if no rank has any, or if there may be ranks whose values are out of reach."""
        count, total = float(len(values)), sum(values)
        if self.sharding is not None:
            exchange = Exchange(self.sharding.group, self.parameters[0][1].device)
            count, total = exchange.add_up([count, total]).tolist()
        return float(total / count) if count and not self.has_unknown_peers else None

    def has_finite_weights(self) -> bool:
        return all(self.from_each_peer(self.has_finite_weights_here()))

    def has_finite_weights_here(self) -> bool:
        weights = (stored_values(p.detach()) for _, p in self.parameters if p.is_floating_point())
        sums = (each.sum(dtype=torch.float32) for each in weights if each.element_size() > 1)
        return all(each.isfinite() for each in sums)

    def check_replicas_stay_alike(self, clipper: GradientClipper) -> None:
        if not peers.is_joining(self._ddp_wrappers):
            return
        for rule in runner.every_rule(clipper):
            if saving.has_history(rule.state):
                raise ConfigurationError(
                    f"'{rule.bookkeeping.type_name}' cannot run under DDP's join(): a rank that "
                    "runs out of data would keep another history, and the replicas would drift "
                    "apart. Give every rank as many batches, or use 'norm', 'value' or 'agc'."
                )
