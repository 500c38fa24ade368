"""Compares several runs, by a metric that they all have, and says which rate to take."""

import math
import re
from statistics import mean
from typing import Any, Dict, List, NamedTuple, Optional, Sequence

from allennlp_clip.reporting.summary import Summary, has_failed

_RATE_OR_NO_MATTER = re.compile(r"(^|[._])(lr|learning_rate|seed|dir|name)$")


class Results(NamedTuple):
    """The metric by which a sweep's runs are compared."""

    name: str
    values: List[Optional[float]]
    """The metric's value for each run."""
    higher_is_better: bool = False


def results(summaries: Sequence[Summary]) -> Results:
    """
    Returns the best validation metric, if all healthy runs share one, or else the last loss.
    """
    healthy = [summary for summary in summaries if not has_failed(summary)] or summaries
    names = {summary["best"] and summary["best"]["metric"] for summary in healthy}
    if len(names) > 1 or None in names:
        return Results("final loss", [summary["loss"] for summary in summaries])
    best = [summary["best"] or {} for summary in summaries]
    values = [entry["value"] if entry.get("metric") in names else None for entry in best]
    return Results(f"best {names.pop()}", values, healthy[0]["best"]["higher_is_better"])


def advise(summaries: Sequence[Summary]) -> Optional[Dict[str, Any]]:
    """
    Says which rate of a sweep to take, of those that were in force.

    `None` unless the runs are a sweep of rates. Runs that share a rate count by their mean.
    """
    others = [key for key in summaries[0]["settings"] if not _RATE_OR_NO_MATTER.search(key)]
    if others or len({summary["framework"] for summary in summaries}) > 1:
        return None
    found = results(summaries)
    costs: Dict[float, List[float]] = {}
    for summary, value in zip(summaries, found.values):
        cost = math.inf
        if value is not None and not has_failed(summary):
            cost = -value if found.higher_is_better else value
        if summary["learning_rate_in_force"]:
            costs.setdefault(summary["learning_rate_in_force"], []).append(cost)
    asked = {summary["learning_rate"] for summary in summaries if summary["learning_rate"]}
    if len(asked) < 2:
        return None
    best = min(costs, key=lambda rate: mean(costs[rate]))
    if mean(costs[best]) == math.inf:
        text = f"No rate has worked. Try {min(costs) / 10:.2g}, which is below them all."
        return {"text": text, "learning_rate": float(f"{min(costs) / 10:.2g}"), "is_at_edge": True}
    result = mean(costs[best]) * (-1 if found.higher_is_better else 1)
    text = f"Take a learning rate of {best:g}, whose {found.name} is {result:.3g}."
    if best not in asked:
        text += " That is the rate that was in force, in a run whose own was lowered."
    is_at_edge = best in (min(asked), max(asked))
    if is_at_edge:
        side, further = ("highest", best * 3) if best == max(asked) else ("lowest", best / 3)
        text += f" That rate is the {side} of the sweep, so try {further:.2g} too."
    return {"text": text, "learning_rate": best, "is_at_edge": is_at_edge}
