"""Parameters that the optimizer holds, and that the loss does not reach."""

from typing import Any, Dict, Iterator, List, Mapping, Optional, Set

from torch import Tensor, nn

from allennlp_clip.callbacks.checks.base import Check, Mistake, Probe, listed
from allennlp_clip.callbacks.inside import modules
from allennlp_clip.callbacks.inside.forward_hooks import ForwardHooks

_STEPS_TO_PROVE = 3


class NoGradient(Check):
    """
    Proves that no parameter gets a gradient, or that the front of the model runs and gets none.

    An expert that is seldom used does not run. A side branch whose output is not used, such as
    BERT's pooler, is computed from parameters that do train. Neither is a sure mistake.
    """

    code = "no_gradient"

    def __init__(self) -> None:
        self._empty_steps = self._steps_watched = 0
        self._had_gradients: Set[int] = set()
        self._watched: Set[int] = set()
        self._hooks: Optional[ForwardHooks] = None
        self._suspects: Dict[str, nn.Module] = {}
        self._is_cut_off: Dict[str, bool] = {}
        """Whether each suspect that has run since the last step is cut off from what trains."""

    def find(self, probe: Probe) -> Optional[Mistake]:
        found, positions = probe.setup.found, probe.record.gradient_positions
        if not positions:
            return self._count_empty_step(probe)
        self._empty_steps = 0
        self._had_gradients.update(id(found.tensors[i]) for i in positions)
        if self._hooks is not None:
            return self._judge_suspects(probe)
        if len(positions) < len(found.tensors):
            self._watch_suspects(probe)
        return None

    def close(self) -> None:
        if self._hooks is not None:
            self._hooks.remove()
        self._hooks, self._suspects = None, {}

    def _count_empty_step(self, probe: Probe) -> Optional[Mistake]:
        """Counts a step on which no parameter had a gradient. A few in a row are a mistake."""
        found = probe.setup.found
        # The batch may be for another optimizer's part of the model, or the step a skipped one.
        if probe.record.result.skipped or any(p.grad is not None for p in found.unowned):
            return None
        self._empty_steps += 1
        probe.is_followed_up = True
        if self._empty_steps < _STEPS_TO_PROVE:
            return None
        evidence = (
            f"None of the optimizer's {len(found.names)} parameters, such as {found.names[0]!r}, "
            f"has had a gradient for {_STEPS_TO_PROVE} steps, so nothing is being clipped."
        )
        if not any(p.requires_grad for p in found.tensors):
            fix = "Call requires_grad_(True) on those that should train."
            return Mistake(f"{evidence} All of them are frozen.", fix)
        return Mistake(
            evidence,
            "Step after backward() and before zero_grad(), and remove any detach() or no_grad() "
            "before the loss. Under DeepSpeed, use allennlp_clip.frameworks.deepspeed.attach. If "
            "the optimizer steps during the backward pass, use allennlp_clip.BackwardClipping.",
        )

    def _watch_suspects(self, probe: Probe) -> None:
        """Watches the modules of the parameters that should train and have not, once for each."""
        model, known = probe.pipeline.module, self._had_gradients | self._watched
        idle = {id(p) for p in probe.setup.found.tensors if p.requires_grad} - known
        self._watched |= idle
        if not idle or model is None or modules.is_compiled(model):
            return
        self._suspects = {
            name: module
            for name, module in modules.named(model).items()
            if not idle.isdisjoint(map(id, module.parameters(recurse=False)))
        }
        self._hooks = ForwardHooks(self._suspects, self._after_forward)
        self._steps_watched = 0
        self._is_cut_off = {}
        probe.is_followed_up = True

    def _after_forward(self, name: str, keywords: Mapping[str, Any], output: Any) -> None:
        if self._is_cut_off.get(name, True):
            sources = (id(leaf) for tensor in modules.floats_in(output) for leaf in _leaves(tensor))
            self._is_cut_off[name] = self._had_gradients.isdisjoint(sources)

    def _judge_suspects(self, probe: Probe) -> Optional[Mistake]:
        """Keeps the suspects that have run cut off on every step, and still have no gradient."""
        is_cut_off, self._is_cut_off = self._is_cut_off, {}
        self._suspects = {
            name: module
            for name, module in self._suspects.items()
            if is_cut_off.get(name) and self._had_gradients.isdisjoint(map(id, module.parameters()))
        }
        self._steps_watched += 1
        names = list(self._suspects)
        if names and self._steps_watched < _STEPS_TO_PROVE:
            probe.is_followed_up = True
            return None
        self.close()
        if not names:
            return None
        return Mistake(
            f"The optimizer holds the weights of {listed(names)}, which ran on each of the last "
            f"{_STEPS_TO_PROVE} steps, but have never had a gradient. They are cut off from the "
            "loss.",
            "Remove the detach(), no_grad() or copy through NumPy that comes after them. If they "
            "are meant to stay as they are, call requires_grad_(False) on them.",
        )


def _leaves(tensor: Tensor) -> Iterator[Tensor]:
    """Yields the parameters that a tensor's autograd graph starts from."""
    waiting: List[Any] = [tensor.grad_fn]
    seen = set()
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
            if hasattr(node, "variable"):
                yield node.variable
