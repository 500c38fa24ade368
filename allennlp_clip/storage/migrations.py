"""
Brings what each earlier release saved up to today's format.

Format 1 is the release `dcb4af6`. Format 2 is `cb47054`, and `a027601` with more keys. Format 3 is
`49a87c7`. Formats 4 and 5 were not released. Everything here works on plain dicts, so it stays as
it is when `schema.py` changes.
"""

import copy
import math
import sys
from types import ModuleType
from typing import Any, Dict, Iterable, Sequence

from allennlp_clip.history import History


def upgrade_run(
    saved: Dict[str, Any], version: int, rules: Iterable[Dict[str, Any]]
) -> Dict[str, Any]:
    """Returns a pipeline's state in today's format. `rules` has each of its rules' `state`."""
    if version < 3:
        saved = _run_from_format_2(saved)
    if version < 4:
        saved = _run_from_format_3(saved)
    if version < 5:
        _run_from_format_4(saved["callbacks"], rules if version > 1 else [])
    if version < 6 and "judge" in saved["callbacks"].get("guard", {}):
        _guard_from_format_5(saved["callbacks"]["guard"])
    return saved


def epoch_from_format_1(saved: Dict[str, Any]) -> Dict[str, Any]:
    """Returns AllenNLP's metrics for the epoch so far."""
    norms = saved["norms"].tolist()
    kept = {key: saved[key] for key in ("clipped", "skipped", "threshold")}
    steps = len(norms) + saved["skipped"]
    highest = max(norms, default=None)
    return {**kept, "steps": steps, "norm_max": highest, "norms": History(None, norms)}


class _LeftoverHook:
    """Stands for a hook that the release `49a87c7` left in a pickled model. It does nothing."""

    def __call__(self, *seen: Any) -> None:
        pass


def accept_pickled_models() -> None:
    """Lets `torch.load` find the hooks in a whole model that `49a87c7` was watching."""
    module = ModuleType("allennlp_clip.inside.modules")
    vars(module)["Hook"] = _LeftoverHook
    sys.modules["allennlp_clip.inside"] = sys.modules[module.__name__] = module


def rule_from_format_1(rule: Dict[str, Any]) -> Sequence[Any]:
    """Returns a rule's type, identity, state and inner rules, which were nested dicts."""
    identity: Dict[str, Any] = {
        key: rule[key] for key in ("scope", "norm_type", "regexes") if key in rule
    }
    own = {"parts": copy.deepcopy(dict(rule["parts"]))} if "parts" in rule else None
    return rule["type"], identity, own, rule.get("children", {})


def _run_from_format_2(saved: Dict[str, Any]) -> Dict[str, Any]:
    """
    Upgrades a pipeline's state from format 1 or 2 to format 3.

    Format 1 has none of these keys, and the release cb47054 only the log's.
    """
    rate = saved.get("stepping", {})
    guard = saved.get("guard")
    block = saved.get("block")
    was_lowered = guard is not None and guard["recovery"]["ceiling"] < math.inf
    if not (was_lowered or "max_learning_rate=" in (block or "")):
        rate.pop("highest_rate", None)
    guard = guard and _guard_from_format_2(guard["watch"], guard["recovery"], guard)
    log = {
        key: saved[key]
        for key in ("recent", "overspent", "folder", "backlog", "marks")
        if key in saved
    }
    return {"block": block, "log": log, "place": {"batches": None}, "rate": rate, "guard": guard}


def _guard_from_format_2(watch: Any, recovery: Any, guard: Any) -> Dict[str, Any]:
    """Returns the guard's state in format 3."""
    levels, unknown = watch["judge"], [0.0] * 4
    judge = {
        **{key: levels[key] for key in ("window", "windows", "is_positive")},
        **{key: watch[key] for key in ("is_calm", "says_nothing", "healthy_step")},
        "figure": ("-" if watch["_sign"] > 0 else "+") + watch["name"],
        "opening": None if levels["opening"] is None else [0, levels["opening"], *unknown],
        "points": [[*point, *unknown] for point in watch["_recent"]],
        "is_sized": len(watch["_recent"]) > 1 or bool(levels["windows"]),
        "filled": len(levels["_values"]),
    }
    rates = {"lowered_to": recovery["_held_rate"], "last_asked": recovery["_last_rate"]}
    return {
        "judge": judge,
        "recovery": {"ceiling": recovery["ceiling"], **rates},
        **{key: guard[key] for key in ("checkpoints", "metrics")},
        **dict(zip(["has_had_a_figure", "has_moved"], guard["flags"])),
    }


def _guard_from_format_3(guard: Dict[str, Any]) -> None:
    """
    Upgrades the guard's state in place.

    Format 3 has a phase in which the old weights were in place, and steps were sat out.
    """
    recovery = guard["recovery"]
    recovery["trial"] = None
    if recovery.get("phase") == "testing":
        recovery["phase"] = "retrying"
    # It lists the checkpoint that had proved healthy, if any, and all those since.
    listed = [{"step": step, "path": path} for step, path in guard["checkpoints"]]
    guard["checkpoints"] = {
        "good": listed[0] if len(listed) > 1 else None,
        "latest": listed[-1] if listed else None,
    }


def _run_from_format_3(saved: Dict[str, Any]) -> Dict[str, Any]:
    """Upgrades a pipeline's state to format 4, which files each part under its callback's name."""
    callbacks = {"log": {**saved["log"], "place": saved["place"]}, "rate": saved["rate"]}
    if saved["guard"]:
        _guard_from_format_3(saved["guard"])
        callbacks["guard"] = saved["guard"]
    return {"block": saved["block"], "callbacks": callbacks}


def _run_from_format_4(callbacks: Dict[str, Any], rules: Iterable[Dict[str, Any]]) -> None:
    """Upgrades the callbacks' states in place. A rate that `auto` lowered becomes the ceiling."""
    rate = callbacks["rate"]
    guard = callbacks.setdefault("guard", {})
    recovery = guard.get("recovery", {})
    ceiling = guard["ceiling"] = {
        "rate": recovery.pop("ceiling", math.inf),
        "healthy_rate": recovery.pop("lowered_to", 0.0),
        "last_asked": recovery.pop("last_asked", 0.0),
    }
    if recovery.get("trial"):
        recovery["trial"]["healthy_rate"] = recovery["trial"].pop("lowered_to")
    rate["peak_rate"] = rate.get("highest_rate", 0.0)
    for rule in rules:
        bound = rule.get("update")
        if not isinstance(bound, dict) or not {"highest", "ratio"} <= bound.keys():
            continue
        rate["peak_rate"] = max(rate["peak_rate"], bound["highest"])
        if bound.get("held_since") is not None:  # a027601 held the update ratio at 0.06.
            lowered = 0.06 / math.exp(bound["ratio"])
        else:  # Only the default max_update has a "bound".
            lowered = bound["highest"] * bound.get("factor", 1) if "bound" in bound else math.inf
        if lowered < min(bound["highest"], ceiling["rate"]):
            ceiling.update(rate=lowered, is_for_long_steps=True)
            rate["highest_rate"] = rate["peak_rate"]


def _guard_from_format_5(guard: Dict[str, Any]) -> None:
    """Upgrades the guard's state in place. What its judge remembered becomes a curve."""
    judge = guard.pop("judge")
    guard["has_had_a_value"] = guard.pop("has_had_a_figure")
    curve = {
        "metric": judge["figure"],
        "window_size": judge["window"],
        "first_points": [judge["opening"]] if judge["opening"] else judge["points"][:1],
        "open_points": judge["filled"],
        "has_moved": guard.pop("has_moved"),
        **{key: judge[key] for key in ("windows", "points", "is_positive")},
    }
    guard["watch"] = {"curve": curve, **{key: judge[key] for key in ("is_calm", "healthy_step")}}
