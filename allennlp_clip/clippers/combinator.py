"""The base of rules that are made of other rules."""

from typing import Any, Dict, Iterator, Mapping, Set, Tuple

from allennlp.common.checks import ConfigurationError

from allennlp_clip.clippers import blocks, nonfinite, state
from allennlp_clip.clippers.base import GradientClipper
from allennlp_clip.gradients.selection import Gradients
from allennlp_clip.results import PartResult


class Combinator(GradientClipper):
    """Holds children, each under the label that the config, results and checkpoints know it by."""

    def __init__(self, children: Mapping[str, Any], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._children: Dict[str, GradientClipper] = {}
        for label, child in children.items():
            with blocks.located(label):
                self._children[label] = _as_child(child)

        descendants = list(self._descendants())
        depth = max(level for level, _ in descendants)
        if depth > blocks.MAX_DEPTH:
            raise ConfigurationError(
                f"'chain' and 'groups' are nested {depth} deep, but at most "
                f"{blocks.MAX_DEPTH} levels are allowed."
            )
        if len({id(child) for _, child in descendants}) < len(descendants):
            raise ConfigurationError(
                f"One clipper object appears twice in this '{self._type()}', which would mix its "
                "state. Build a separate one for each place."
            )

    def _run(self, label: str, gradients: Gradients) -> Dict[str, PartResult]:
        """Runs one child, and returns its figures and those of its own parts."""
        child = self._children[label]
        norm = gradients.norm(child.norm_type)
        decision = child._decide(gradients)
        return {
            label: PartResult(norm, decision.threshold, decision.clipped),
            **{f"{label}/{name}": part for name, part in decision.parts.items()},
        }

    def _descendants(self) -> Iterator[Tuple[int, GradientClipper]]:
        for child in self._children.values():
            yield 1, child
            if isinstance(child, Combinator):
                yield from ((level + 1, clipper) for level, clipper in child._descendants())

    def _orders(self) -> Set[float]:
        return {2.0}.union(*(child._orders() for child in self._children.values()))

    def _save_rule(self) -> Dict[str, Any]:
        children = {label: child.state_dict() for label, child in self._children.items()}
        return {**super()._save_rule(), "children": children}

    def _load_rule(self, saved: Dict[str, Any]) -> None:
        super()._load_rule(saved)
        state.check_same("list of parts", list(saved["children"]), list(self._children))
        for label, child in self._children.items():
            with blocks.located(label):
                child.load_state_dict(saved["children"][label])


def _as_child(child: Any) -> GradientClipper:
    if isinstance(child, GradientClipper):
        misplaced = child._policy.changed_settings()
    else:
        settings = blocks.as_settings(child)
        misplaced = {key: settings[key] for key in nonfinite.DEFAULTS if key in settings}
        child = blocks.build(GradientClipper, GradientClipper, settings)
    for key, value in misplaced.items():
        raise ConfigurationError(
            f"'{key}' is set to {value!r} here, but only the outermost block may have it."
        )
    return child
