import logging
import re
from typing import Any, Dict, List, Optional, Sequence, Tuple

from allennlp.common.checks import ConfigurationError

from allennlp_clip import checks
from allennlp_clip.clippers import blocks, state
from allennlp_clip.clippers.base import GradientClipper, Layout
from allennlp_clip.clippers.combinator import Combinator
from allennlp_clip.gradients.selection import Gradients
from allennlp_clip.results import Decision, PartResult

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
        self._label_of = _Matcher(tuple((k, tuple(v)) for k, v in self._regexes.items()))

    def clip(self, gradients: Gradients) -> Decision:
        parts: Dict[str, PartResult] = {}
        members = gradients.split(self._label_of)
        for label in self._children:
            if label in members:
                parts.update(self._run(label, members[label]))
        if "default" in members and "default" not in self._children:
            parts["default"] = PartResult(members["default"].norm(), None, False)
        return Decision(any(part.clipped for part in parts.values()), None, parts)

    def _check(self, layout: Layout) -> None:
        layout.require_names("'groups'")
        for label, regexes in self._regexes.items():
            for regex in regexes:
                if not any(re.search(regex, name) for name in layout.names):
                    raise ConfigurationError(
                        f"{label}: the regex '{regex}' matches no parameter, but must match at "
                        f"least one of: {_listed(layout.names)}."
                    )
        labels = [self._label_of(name) for name in layout.names]
        for label in [*self._regexes, "default"]:
            names = tuple(name for name, own in zip(layout.names, labels) if own == label)
            if names and label in self._children:
                with blocks.located(label):
                    self._children[label]._check(layout._replace(names=names))
            elif names:
                logger.info("In no group, and so not clipped by 'groups': %s.", _listed(names))
            elif label != "default":
                logger.warning("%s has no effect: earlier groups take all that it matches.", label)

    def _settings(self) -> Dict[str, Any]:
        children = {label: child._to_params() for label, child in self._children.items()}
        groups = [[regexes, children[label]] for label, regexes in self._regexes.items()]
        return {"groups": groups, "default": children.get("default")}

    def _save_rule(self) -> Dict[str, Any]:
        return {**super()._save_rule(), "regexes": [list(r) for r in self._regexes.values()]}

    def _load_rule(self, saved: Dict[str, Any]) -> None:
        super()._load_rule(saved)
        state.check_same("list of regexes", saved["regexes"], list(self._regexes.values()))


class _Matcher(tuple):
    """Names a parameter's group. As a tuple it can key a cache without keeping a clipper alive."""

    def __call__(self, name: str) -> str:
        for label, regexes in self:
            if any(re.search(regex, name) for regex in regexes):
                return label
        return "default"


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
    return ", ".join(names[:most]) + more
