"""Clips one parameter at a time, for an optimizer that steps during the backward pass."""

import math
from dataclasses import replace
from functools import partial
from typing import Any, Dict, Optional

import torch
from torch import Tensor

from allennlp_clip.callbacks.batches import Describe
from allennlp_clip.gradients.losses import as_scalars
from allennlp_clip.gradients.optim.parameters import NamedParameters, collect
from allennlp_clip.gradients.setup import Layout, Setup
from allennlp_clip.gradients.step import StepGradients
from allennlp_clip.gradients.tensors.norms import combine
from allennlp_clip.pipeline import Block, Folder, Pipeline
from allennlp_clip.registry import ConfigurationError
from allennlp_clip.results import ClipResult, PartResult, StepRecord
from allennlp_clip.rules.running import refusals
from allennlp_clip.rules.running.ownership import clipper_for_new_run
from allennlp_clip.rules.running.runner import every_rule

_CALLER = "a fused back pass"


class BackwardClipping(Pipeline):
    """
    A pipeline for a fused back pass, where each parameter is stepped as its gradient arrives.

    Call `clip_parameter` from the hook that steps each parameter, and `end_step` after the backward
    pass. Only rules that treat each parameter alone are accepted.
    """

    def __init__(
        self,
        block: Block,
        model: torch.nn.Module,
        log_dir: Folder = None,
        describe_batch: Optional[Describe] = None,
    ) -> None:
        super().__init__(clipper_for_new_run(block), log_dir, describe_batch)
        for rule in every_rule(self.clipper):
            if rule.get_needs().other_parameters:
                raise ConfigurationError(
                    f"'{rule.type_name}' needs a norm over several parameters, which a fused back "
                    "pass never has at once. Use 'value', 'agc', or a norm rule with scope "
                    "'parameter'."
                )
        if any(isinstance(m, torch.nn.parallel.DistributedDataParallel) for m in model.modules()):
            raise ConfigurationError(
                "A fused back pass cannot be clipped under DistributedDataParallel, whose "
                "gradients are not yet averaged when a parameter's hook runs."
            )
        refusals.refuse_rate_keys(self.clipper, _CALLER)
        found = collect(model)
        self._name_of = dict(zip(map(id, found.tensors), found.names))
        self.clipper.runner.prepare(Layout(found.names, True, None, False))
        self._results: Dict[str, ClipResult] = {}
        self._learning_rate: Optional[float] = None
        self.module = model
        self.checks.watch(found.tensors)
        self.patches.on_removal(partial(self.checks.on_finish, None))

    def clip_parameter(self, parameter: Tensor, optimizer: Any = None) -> bool:
        """Returns whether to step it. If not, its gradient has been dropped."""
        if id(parameter) not in self._name_of:
            raise ValueError("clip_parameter() got a tensor that is not a parameter of the model.")
        name = self._name_of[id(parameter)]
        if name in self._results:  # A new backward pass has begun.
            self.end_step()
        setup = Setup(NamedParameters([(name, parameter)]), optimizer)
        if not self._results:
            self.logger.open()
            self._learning_rate = setup.optimizers.rates().highest
        self.checks.note_clipping()
        step = StepGradients(setup, record=StepRecord())
        if step.sharding is not None:
            raise ConfigurationError("A fused back pass cannot be clipped on sharded parameters.")
        with torch.no_grad():
            self.clipper.runner.measure(step)
            result = self._results[name] = self.clipper.runner.decide(step)
            step.write()
        refusals.refuse_lowered_rate(result, _CALLER)
        if result.skipped:
            parameter.grad = None
        return not result.skipped

    def end_step(self, loss: Any = None) -> Optional[ClipResult]:
        """Counts and logs the step. It counts as skipped if any of its parameters was."""
        results, self._results = self._results, {}
        if not results:
            return None
        record = StepRecord(self.clipper.completed_steps + 1, self._learning_rate)
        with self.closing_on_error():
            self.run_until_optimizer(record, partial(self._whole_step, results, loss))
            self.after_step()
        if record.skip_step:
            raise ConfigurationError(f"A callback cannot skip a step of {_CALLER}, which is over.")
        return record.result

    def _whole_step(self, results: Dict[str, ClipResult], loss: Any) -> ClipResult:
        clipper = self.clipper
        loss = None if loss is None else float(*as_scalars(loss))
        clipper.completed_steps += 1
        result = replace(_merged(results, clipper.norm_type), loss=loss)
        skips, settings = clipper.runner.skips, clipper.run_settings
        skips.count(clipper.completed_steps, result, settings, amp=False)
        return result

    def state_dict(self) -> Dict[str, Any]:
        self.end_step()
        return super().state_dict()

    def finish(self, error: Optional[BaseException] = None, summary: Optional[dict] = None) -> None:
        """Ends any open step, and then the run."""
        self.end_step()
        super().finish(error, summary)


def _merged(results: Dict[str, ClipResult], norm_type: float) -> ClipResult:
    """Returns the values of a whole step, from those of its parameters."""
    parts: Dict[str, PartResult] = {}
    for name, part in (item for result in results.values() for item in result.parts.items()):
        earlier = parts.get(name, PartResult(0.0, None, False))
        parts[name] = PartResult(
            math.hypot(earlier.norm, part.norm), part.threshold, earlier.clipped or part.clipped
        )
    largest = max(results, key=lambda name: (results[name].skipped, results[name].norm))
    worst = results[largest]
    everything = results.values()
    after = combine([result.norm_after or 0.0 for result in everything], norm_type)
    return replace(
        worst,
        norm=combine([result.norm for result in everything], norm_type),
        clipped=any(result.clipped for result in everything),
        largest=largest,
        parts=parts,
        median_norm=sorted(result.norm for result in everything)[len(results) // 2],
        norm_after=None if worst.skipped else after,
    )
