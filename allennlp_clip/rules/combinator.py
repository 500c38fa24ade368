"""The base of rules that are made of other rules."""

from typing import Any, Dict, Mapping, Sequence, Tuple

from allennlp_clip.gradients.for_rules import Gradients
from allennlp_clip.gradients.setup import Layout
from allennlp_clip.registry import ConfigurationError
from allennlp_clip.results import Decision, PartResult
from allennlp_clip.rules.base import GradientClipper
from allennlp_clip.rules.config import blocks, run_settings
from allennlp_clip.rules.running.runner import every_rule


class Combinator(GradientClipper):
    """
    Holds rules, given as blocks or clippers, each under the label that results and checkpoints
    know it by. It checks, saves and loads them. A subclass's `clip` says which to `run` on what.
    """

    collapse_advice = None

    def __init__(self, rules: Mapping[str, Any], /, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._inner_rules: Dict[str, GradientClipper] = {}
        for label, rule in rules.items():
            with blocks.located(label):
                self._inner_rules[label] = _as_inner(rule)

        if _depth(self) > blocks.MAX_DEPTH:
            raise ConfigurationError(
                f"Blocks are nested {_depth(self)} deep, but at most {blocks.MAX_DEPTH} levels are "
                "allowed."
            )
        everything = list(map(id, every_rule(self)))
        if len(set(everything)) < len(everything):
            raise ConfigurationError(
                f"One clipper object appears twice in this '{self.type_name}', which would mix "
                "its state. Build a separate one for each place."
            )

    def run(self, turns: Sequence[Tuple[str, Gradients]]) -> Decision:
        """Runs each labelled rule on its gradients, until one skips. Each becomes a part."""
        parts: Dict[str, PartResult] = {}
        reason, factor = None, 1.0
        for label, gradients in turns:
            rule = self._inner_rules[label]
            norm = gradients.norm(rule.norm_type)
            decision = rule.runner.apply(gradients)
            if decision.skipped:
                return decision
            parts[label] = PartResult(norm, decision.threshold, decision.clipped)
            parts.update({f"{label}/{name}": part for name, part in decision.parts.items()})
            reason = decision.reason if decision.clipped else reason
            factor = min(factor, decision.learning_rate_factor)
        clipped = any(part.clipped for part in parts.values())
        return Decision(clipped, None, parts, reason=reason, learning_rate_factor=factor)

    def check_inner(self, label: str, layout: Layout) -> None:
        """Checks one inner rule against some parameters, and names it in any error."""
        with blocks.located(label):
            self._inner_rules[label].check_layout(layout)

    def inner_rules(self) -> Dict[str, GradientClipper]:
        return self._inner_rules

    def check_layout(self, layout: Layout) -> None:
        super().check_layout(layout)
        for label in self._inner_rules:
            self.check_inner(label, layout)

    def start_from(self, norms: Sequence[float]) -> bool:
        used = [rule.start_from(norms) for rule in self._inner_rules.values()]
        return any(used)


def _depth(rule: GradientClipper) -> int:
    return max((1 + _depth(inner) for inner in rule.inner_rules().values()), default=0)


def _as_inner(rule: Any) -> GradientClipper:
    """Builds an inner rule, and refuses any key that only the outermost block may have."""
    if isinstance(rule, GradientClipper):
        misplaced = rule.run_settings.changed()
    else:
        settings = blocks.as_settings(rule)
        misplaced = {key: settings[key] for key in run_settings.KEYS if key in settings}
        rule = blocks.build(GradientClipper, GradientClipper, settings)
    if misplaced:
        key, value = next(iter(misplaced.items()))
        raise ConfigurationError(
            f"'{key}' is set to {value!r} here, but only the outermost block may have it."
        )
    return rule
