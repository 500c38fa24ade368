"""What a rule says about itself before it runs."""

from typing import Iterable, NamedTuple, Tuple

from allennlp_clip.gradients import for_rules
from allennlp_clip.gradients.setup import Layout


class Needs(NamedTuple):
    """
    The first three let a wrong set-up be refused before training starts, and the last three let
    everything be fetched in one read. A rule that leaves any out is still right.
    """

    names: bool = False
    """The parameters' names, one tensor to each."""
    separate_parameters: bool = False
    """One tensor to each parameter, named or not."""
    whole_tensors: bool = False
    """Tensors that are not cut into shards."""
    other_parameters: bool = True
    """False if each parameter's fate depends on that parameter alone."""
    norm_types: Tuple[float, ...] = ()
    """Those that it will ask for, besides its own `norm_type`."""
    clamps: bool = False
    units: bool = False


def check(needs: Needs, layout: Layout, rule: str) -> None:
    """Refuses parameters that lack something that a rule needs."""
    if needs.whole_tensors:
        for_rules.require_whole_tensors(layout, rule)
    if needs.names:
        for_rules.require_names(layout, rule)
    if needs.separate_parameters:
        for_rules.require_separate_parameters(layout, rule)


def reads(rules: Iterable[Tuple[float, Needs]]) -> Needs:
    """Returns all that some rules will read, given each one's `norm_type` and needs."""
    pairs = list(rules)
    types = {float(kind) for own, needs in pairs for kind in (own, *needs.norm_types)}
    return Needs(
        norm_types=tuple(types),
        clamps=any(needs.clamps for _, needs in pairs),
        units=any(needs.units for _, needs in pairs),
    )
