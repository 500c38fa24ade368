import logging
import re
from typing import Any, Dict, List, Optional, Sequence, Tuple

from allennlp_clip import checks
from allennlp_clip.gradients.for_rules import Gradients
from allennlp_clip.gradients.needs import Needs
from allennlp_clip.gradients.setup import Layout
from allennlp_clip.registry import ConfigurationError
from allennlp_clip.results import Decision, PartResult
from allennlp_clip.rules.base import GradientClipper
from allennlp_clip.rules.combinator import Combinator
from allennlp_clip.rules.running.runner import every_rule

logger = logging.getLogger(__name__)


@GradientClipper.register("groups")
class GroupsClipper(Combinator):
    """
    Gives each group of parameters its own rule. A parameter joins the first group with a regex
    found in its name, and otherwise goes to `default`, which leaves it unclipped if `None`.

    ```jsonnet
    gradient_clipper: {
      type: 'groups',
      groups: [[['^encoder'], { type: 'norm', max_norm: 1 }]],
      default: { type: 'autoclip' },
    }
    ```
    """

    may_skip = may_clip = False

    def __init__(
        self,
        groups: List[Tuple[List[str], GradientClipper]],
        default: Optional[GradientClipper] = None,
        **kwargs: Any,
    ) -> None:
        if not _is_list(groups):
            checks.refuse("groups", groups, "a list of at least one [[regex, ...], block] pair")
        self._regexes: Dict[str, List[str]] = {}
        children = {}
        for i, group in enumerate(groups):
            label = f"groups[{i}]"
            if not (_is_list(group) and len(group) == 2 and _is_list(group[0])):
                checks.refuse(label, group, "a pair of the form [[regex, ...], block]")
            self._regexes[label] = [_valid_regex(label, regex) for regex in group[0]]
            children[label] = group[1]
        if default is not None:
            children["default"] = default
        super().__init__(children, **kwargs)
        for label, inner in self.inner_rules().items():
            keys = [key for rule in every_rule(inner) for key in rule.rate_keys()]
            if keys:
                raise ConfigurationError(
                    f"{label}: '{keys[0]}' would lower the rate of all parameters, and not only "
                    "this group's. Give the group a lower rate in the optimizer, or put the rule "
                    "with that key after 'groups' in a 'chain'."
                )
        self._label_of = _Matcher(self._regexes)

    def clip(self, gradients: Gradients) -> Decision:
        members = gradients.split(self._label_of)
        decision = self.run(
            [(label, members[label]) for label in self.inner_rules() if label in members]
        )
        if "default" in members and "default" not in self.inner_rules():
            decision.parts["default"] = PartResult(members["default"].norm(), None, False)
        return decision

    def get_needs(self) -> Needs:
        return Needs(names=True, other_parameters=False)

    def check_layout(self, layout: Layout) -> None:
        GradientClipper.check_layout(self, layout)
        for label, regexes in self._regexes.items():
            for regex in regexes:
                if not any(re.search(regex, name) for name in layout.names):
                    raise ConfigurationError(
                        f"{label}: the regex '{regex}' matches no parameter, but must match at "
                        f"least one of: {_listed(layout.names)}."
                    )
        for label in [*self._regexes, "default"]:
            names = tuple(name for name in layout.names if self._label_of(name) == label)
            if names and label in self.inner_rules():
                self.check_inner(label, layout._replace(names=names))
            elif names:
                logger.info("In no group, and so not clipped by 'groups': %s.", _listed(names))
            elif label != "default":
                logger.warning("%s has no effect: earlier groups take all that it matches.", label)

    def start_from(self, norms: Sequence[float]) -> bool:
        return super().start_from(norms[-self.norms_for_a_part :])

    def state_identity(self) -> Dict[str, Any]:
        return {"regexes": list(self._regexes.values())}

    def block_settings(self) -> Dict[str, Any]:
        inner = {label: rule.to_config() for label, rule in self.inner_rules().items()}
        groups = [[regexes, inner[label]] for label, regexes in self._regexes.items()]
        return {"groups": groups, "default": inner.get("default")}


class _Matcher:
    """Names a parameter's group, and remembers the answer."""

    def __init__(self, regexes: Dict[str, List[str]]) -> None:
        self._regexes = regexes
        self._labels: Dict[str, str] = {}

    def __call__(self, name: str) -> str:
        if name not in self._labels:
            matching = (
                label
                for label, regexes in self._regexes.items()
                if any(re.search(regex, name) for regex in regexes)
            )
            self._labels[name] = next(matching, "default")
        return self._labels[name]


def _is_list(value: Any) -> bool:
    return isinstance(value, (list, tuple)) and len(value) > 0


def _valid_regex(label: str, regex: Any) -> str:
    try:
        re.compile(regex).search("")
    except (re.error, TypeError) as error:
        raise ConfigurationError(
            f"{label}: the regex {regex!r} is invalid ({error}). It must be a Python regular "
            "expression, as a string."
        ) from None
    return getattr(regex, "pattern", regex)


def _listed(names: Sequence[str], most: int = 12) -> str:
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(repr(name)[1:-1] for name in names[:most]) + more  # No escape codes.
