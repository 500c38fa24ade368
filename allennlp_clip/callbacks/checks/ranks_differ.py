"""Replicas whose gradients have not been averaged."""

from typing import Optional

from allennlp_clip.callbacks.checks.base import Check, Mistake, Probe, listed
from allennlp_clip.gradients.ranks.peers import ddp_wrappers


class RanksDiffer(Check):
    """Proves that this replica's gradient is not that of the others, by its norm."""

    code = "ranks_differ"

    def find(self, probe: Probe) -> Optional[Mistake]:
        norms = probe.record.own_and_shared_norms
        positions = probe.setup.ranks.unlike_the_others(norms)
        if norms is None or not positions or _may_differ_on_purpose(probe):
            return None
        differing = [probe.setup.found.names[i] for i in positions]
        own, shared = (values[positions[0]] for values in norms)
        return Mistake(
            f"The replicas have different gradients for {listed(differing)}, so they drift apart. "
            f"The first has a norm of {own:.4g} on this rank, and {shared:.4g} over all ranks.",
            "Call the DistributedDataParallel wrapper, and not its .module or a method of that. "
            "Wrap the model only once it is complete, and run each step's last backward pass "
            "outside no_sync().",
        )


def _may_differ_on_purpose(probe: Probe) -> bool:
    """Returns whether DDP has been told to leave parameters out, or to run local SGD."""
    for wrapper in ddp_wrappers(probe.pipeline.module or []):
        hooks = [hook.__name__ for hook, _ in getattr(wrapper, "_comm_hooks", [])]
        if wrapper.parameters_to_ignore or "post_localSGD_hook" in hooks:
            return True
    return False
