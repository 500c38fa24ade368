"""
Every key that a checkpoint holds, and how to read each format that a release has written.

The fields of the classes here are the keys. To change one, raise the format's number, and add a
migration. `tests/storage/test_schema.py` fails if a key changes without that.
"""

import copy
import math
from dataclasses import dataclass, field, is_dataclass
from typing import Any, Dict, List, Mapping, NamedTuple, Optional, Sequence

from torch import Tensor

from allennlp_clip.history import History
from allennlp_clip.registry import ConfigurationError
from allennlp_clip.storage import encoding

RULE_FORMAT = 2
"""Of a clipper's `state_dict()`, and of a scaler's state beside it."""
RUN_FORMAT = 4
"""Of a pipeline's `state_dict()`, which holds the clipper's."""


class RuleState(NamedTuple):
    steps: int
    consecutive_skips: int
    type: str
    identity: Dict[str, Any]
    state: Optional[Dict[str, Any]]
    """`None` where the rule saved its state by itself, or had none in its format."""
    inner_rules: Dict[str, Any]
    """Their own `state_dict`s."""


class LogState(NamedTuple):
    recent: Optional[History] = None
    """The norms that tell what a spike is."""
    overspent: float = 0.0
    """Bytes, on lists of parts."""
    folder: Optional[str] = None
    backlog: Sequence[str] = ()
    """Lines that could not be written yet."""
    marks: Mapping[int, Optional[float]] = {}
    """The norms of a few steps, by which the run knows its log."""


class PlaceState(NamedTuple):
    epoch: Any = 0
    batches: Optional[int] = 0
    """So far in the epoch. `None` where that is not known."""


class RateState(NamedTuple):
    highest_rate: float = 0.0
    """Under a ceiling."""
    asked_rate: Optional[float] = None
    update: Optional[List[Any]] = None
    """The fields of the last `Update`."""
    direction: Optional[Tensor] = None


class Window(NamedTuple):
    """Some steps of the figure that is judged. It is saved as a list. 0 stands for unknown."""

    first_step: int
    last_step: int
    size: int
    level: float
    """The median, which is infinite if most values were not finite."""
    spread: float
    """The deviation of one value from the next."""
    log_spread: float
    """The same for their logarithms."""
    rate: float = 0.0
    """The highest in force."""
    update_ratio: float = 0.0
    norm: float = 0.0
    share: float = 0.0
    """A typical parameter's share of the norm."""


@dataclass
class JudgeState:
    figure: str = "-loss"
    window: int = 10
    is_sized: bool = False
    """Whether the window has been fitted to how often the figure comes."""
    windows: List[Window] = field(default_factory=list)
    opening: Optional[List[float]] = None
    """The first finite point. A point is a step, a cost, and then the last four of a window."""
    points: List[List[float]] = field(default_factory=list)
    """Those of the last few windows, and of the one that is being filled."""
    filled: int = 0
    is_positive: bool = True
    is_calm: bool = True
    says_nothing: bool = False
    healthy_step: int = 0
    """The last that those after it have shown to be healthy."""


class Trial(NamedTuple):
    """A roll-back that the next few losses will either confirm or undo."""

    to_step: int
    from_step: int
    limit: Optional[float]
    """A loss at or below this confirms it. `None` where another optimizer's guard decides."""
    blames_the_steps: bool
    losses: List[float]
    """The finite ones so far."""
    level: float
    """The loss that set it off."""
    ceiling: float
    lowered_to: float
    """These two are as they were before it."""


@dataclass
class RecoveryState:
    phase: str = "watching"
    until: int = 0
    """The step at which the phase ends, if nothing else ends it."""
    attempts: int = 0
    was_the_data: bool = False
    highest_normal: float = -math.inf
    """The highest loss that has turned out to be the task's doing."""
    ceiling: float = math.inf
    lowered_to: float = 0.0
    last_asked: float = 0.0
    trial: Optional[Trial] = None
    undone_at: int = 0
    """The step at which this guard last undid a roll-back."""


class SavedCheckpoint(NamedTuple):
    """One of the framework's checkpoints."""

    step: int
    path: str
    written_at: Optional[float] = None
    """Its time of modification, once that has been read."""


@dataclass
class CheckpointsState:
    good: Optional[SavedCheckpoint] = None
    """The last one that has proved healthy."""
    latest: Optional[SavedCheckpoint] = None
    """A later one, which has not been judged yet."""


@dataclass
class GuardState:
    judge: JudgeState = field(default_factory=JudgeState)
    recovery: RecoveryState = field(default_factory=RecoveryState)
    checkpoints: CheckpointsState = field(default_factory=CheckpointsState)
    metrics: List[float] = field(default_factory=list)
    """Those that have been observed since the last step."""
    has_had_a_figure: bool = False
    has_moved: bool = False


class RunState(NamedTuple):
    block: Optional[str] = None
    log: LogState = LogState()
    place: PlaceState = PlaceState()
    rate: RateState = RateState()
    guard: Optional[GuardState] = None


EPOCH_KEYS = (
    *("steps", "clipped", "skipped", "norm", "norm_max", "threshold", "update_ratio"),
    *("learning_rate_factor", "rollbacks", "steps_lost"),
    *("norms", "loss_sum", "finite_losses", "nonfinite_losses"),
)
"""AllenNLP's figures for the epoch so far."""


def write_rule(rule: RuleState, place: str) -> Dict[str, Any]:
    """The keys are the same whether the rule is fresh or used."""
    own = {"type": rule.type, "identity": rule.identity, "state": rule.state}
    return {
        "format_version": RULE_FORMAT,
        "steps": rule.steps,
        "consecutive_skips": rule.consecutive_skips,
        "rule": encoding.dumps(own, place),
        **({"inner_rules": rule.inner_rules} if rule.inner_rules else {}),
    }


def read_rule(state_dict: Any) -> RuleState:
    version = check_version(state_dict, "the gradient clipper")
    try:
        counts = int(state_dict["steps"]), int(state_dict["consecutive_skips"])
        if version == 1:
            return _rule_from_format_1(state_dict["rule"], *counts)
        rule, inner = encoding.loads(state_dict["rule"]), dict(state_dict.get("inner_rules", {}))
        return RuleState(*counts, rule["type"], rule["identity"], rule["state"], inner)
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise damaged(error) from error


def write_run(run: RunState, clipper: Dict[str, Any]) -> Dict[str, Any]:
    text = encoding.dumps(_by_name(run), "The run's state")
    return {"format_version": RUN_FORMAT, "clipper": clipper, "recorder": text}


def read_run(state_dict: Mapping[str, Any]) -> RunState:
    version = check_version(state_dict, "gradient clipping", RUN_FORMAT)
    try:
        saved = encoding.loads(state_dict.get("recorder", "{}"))
        if version < 3:
            saved = _run_from_format_2(saved)
        if version < 4 and saved["guard"]:
            _guard_from_format_3(saved["guard"])
        parts = LogState(**saved["log"]), PlaceState(**saved["place"]), RateState(**saved["rate"])
        return RunState(saved["block"], *parts, saved["guard"] and _read_guard(**saved["guard"]))
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise damaged(error) from error


def read_epoch(saved: Any) -> Dict[str, Any]:
    if isinstance(saved, str):
        return {key: value for key, value in encoding.loads(saved).items() if key in EPOCH_KEYS}
    norms = saved["norms"].tolist()  # Format 1.
    kept = {key: saved[key] for key in ("clipped", "skipped", "threshold")}
    steps, highest = len(norms) + saved["skipped"], max(norms, default=None)
    return {**kept, "steps": steps, "norm_max": highest, "norms": History(None, norms)}


def check_version(state: Any, what: str, newest: int = RULE_FORMAT) -> int:
    version = state.get("format_version") if isinstance(state, Mapping) else None
    if type(version) is not int or version < 1:
        raise ConfigurationError(
            f"The saved state of {what} has no valid format_version, so it is damaged or did not "
            "come from allennlp_clip."
        )
    if version > newest:
        raise ConfigurationError(
            f"The saved state of {what} has format_version {version}, which is newer than the "
            f"{newest} that this allennlp_clip reads. Upgrade allennlp_clip."
        )
    return version


def damaged(error: Exception) -> ConfigurationError:
    return ConfigurationError(
        f"The saved state of the gradient clipper is damaged ({error!r}). Resume from another "
        "checkpoint."
    )


def _by_name(value: Any) -> Any:
    if isinstance(value, list):
        return [list(each) if isinstance(each, Window) else each for each in value]
    if not (is_dataclass(value) or hasattr(value, "_asdict")):
        return value
    named = vars(value) if is_dataclass(value) else value._asdict()
    return {key: _by_name(each) for key, each in named.items()}


def _read_guard(
    judge: Dict[str, Any], recovery: Dict[str, Any], checkpoints: Dict[str, Any], **rest: Any
) -> GuardState:
    judge["windows"] = [Window(*each) for each in judge["windows"]]
    recovery["trial"] = recovery["trial"] and Trial(**recovery["trial"])
    saved = {key: value and SavedCheckpoint(**value) for key, value in checkpoints.items()}
    return GuardState(
        JudgeState(**judge), RecoveryState(**recovery), CheckpointsState(**saved), **rest
    )


def _rule_from_format_1(rule: Dict[str, Any], steps: int, consecutive_skips: int) -> RuleState:
    """Format 1 has nested dicts, and a state only for subclasses of `ThresholdClipper`."""
    identity: Dict[str, Any] = {
        key: rule[key] for key in ("scope", "norm_type", "regexes") if key in rule
    }
    own = {"parts": copy.deepcopy(dict(rule["parts"]))} if "parts" in rule else None
    return RuleState(
        steps, consecutive_skips, rule["type"], identity, own, rule.get("children", {})
    )


def _run_from_format_2(saved: Dict[str, Any]) -> Dict[str, Any]:
    """Format 1 has none of these keys, and the release cb47054 only the log's."""
    rate, guard, block = saved.get("stepping", {}), saved.get("guard"), saved.get("block")
    was_lowered = guard is not None and guard["recovery"]["ceiling"] < math.inf
    if not (was_lowered or "max_learning_rate=" in (block or "")):
        rate.pop("highest_rate", None)
    guard = guard and _guard_from_format_2(guard["watch"], guard["recovery"], guard)
    log = {key: saved[key] for key in LogState._fields if key in saved}
    return {"block": block, "log": log, "place": {"batches": None}, "rate": rate, "guard": guard}


def _guard_from_format_2(watch: Any, recovery: Any, guard: Any) -> Dict[str, Any]:
    levels, unknown = watch["judge"], [0.0] * 4
    judge = {
        **{key: levels[key] for key in ("window", "windows", "is_positive")},
        **{key: watch[key] for key in ("is_calm", "says_nothing", "healthy_step")},
        "figure": ("-" if watch["_sign"] > 0 else "+") + watch["name"],
        "opening": None if levels["opening"] is None else [0, levels["opening"], *unknown],
        "points": [[*each, *unknown] for each in watch["_recent"]],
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
    """Format 3 has a phase in which the old weights were in place, and steps were sat out."""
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
