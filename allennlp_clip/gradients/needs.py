"""What a rule says about itself before it runs."""

from typing import Iterable, NamedTuple, Tuple

from allennlp_clip.gradients import for_rules
from allennlp_clip.gradients.setup import Layout


class Needs(NamedTuple):
    """
    What a rule needs of the parameters, and what it will read from them.

    The first fields let a wrong set-up be refused before training starts, and the last three let
    everything be fetched in one read. A rule that leaves any out is still right.
    """

    names: bool = False
    """Whether it needs the parameters' names, and one tensor for each."""
    separate_parameters: bool = False
    """Whether it needs one tensor for each parameter, named or not."""
    whole_tensors: bool = False
    """Whether it needs tensors that are not cut into shards."""
    other_parameters: bool = True
    """Whether what it does to one parameter's gradient depends on the others."""
    norm_types: Tuple[float, ...] = ()
    """The norm types that it will ask for, besides its own `norm_type`."""
    clamps: bool = False
    """Whether it calls `clamp`."""
    units: bool = False
    """Whether it reads the norms of units."""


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
