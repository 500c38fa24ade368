"""
Every key that a checkpoint holds.

The fields of the classes here are the keys. To change one, raise the format's number, and add a
migration. `tests/storage/test_schema.py` fails if a key changes without that.
"""

import math
from dataclasses import dataclass, field, is_dataclass
from typing import (
    Any,
    Dict,
    Iterator,
    List,
    Mapping,
    NamedTuple,
    Optional,
    Sequence,
    Type,
    TypeVar,
    Union,
    get_args,
    get_origin,
    get_type_hints,
)

from torch import Tensor

from allennlp_clip.diagnosis.curve import Curve, Point, Window
from allennlp_clip.history import History
from allennlp_clip.registry import ConfigurationError
from allennlp_clip.storage import encoding, migrations

State = TypeVar("State")

RULE_FORMAT = 2
"""The format of a clipper's `state_dict()`, and of a scaler's state beside it."""
RUN_FORMAT = 6
"""The format of a pipeline's `state_dict()`, which holds the clipper's."""


class RuleState(NamedTuple):
    """What one rule saves."""

    steps: int
    consecutive_skips: int
    type: str
    identity: Dict[str, Any]
    state: Optional[Dict[str, Any]]
    """The rule's `state`, or `None` where it saved that by itself, or had none in its format."""
    inner_rules: Dict[str, Any]
    """The `state_dict()` of each rule inside it, by label."""


class PlaceState(NamedTuple):
    """Where the next batch stands in its epoch."""

    epoch: Any = 0
    batches: Optional[int] = 0
    """How many batches the epoch has had so far, or `None` if that is not known."""


class LogState(NamedTuple):
    """What the step log needs to go on after a resume."""

    recent: Optional[History] = None
    """The norms that tell what a spike is."""
    overspent: float = 0.0
    """By how many bytes the lists of parts have overrun their budget."""
    folder: Optional[str] = None
    backlog: Sequence[str] = ()
    """Lines that could not be written yet."""
    marks: Mapping[int, Optional[float]] = {}
    """The norms of a few steps, by which the run knows its log."""
    place: PlaceState = PlaceState()


class RateState(NamedTuple):
    """What the lowering of the rate and the measuring of updates save."""

    highest_rate: float = 0.0
    """The highest rate asked for since there has been a ceiling."""
    asked_rate: Optional[float] = None
    update: Optional[List[Any]] = None
    """The fields of the last `Update`."""
    direction: Optional[Tensor] = None
    peak_rate: float = 0.0


@dataclass
class ChecksState:
    """What the checks save."""

    highest_rate: float = 0.0
    """The highest rate that any step has asked for."""


@dataclass
class WatchState:
    """What the guard remembers of the loss, or of the metric that it follows."""

    curve: Curve = field(default_factory=Curve)
    is_calm: bool = True
    healthy_step: int = 0
    """The last step that the steps after it have shown to be healthy."""


class StepLength(NamedTuple):
    """How long one step was, mostly from its `Update`."""

    step: int
    rate: float
    ratio: float
    decrease: float
    weight_size: float
    loss: float
    """The loss of the step's own batch."""


@dataclass
class Suspicion:
    """The first very long step of a rate that is on probation."""

    length: StepLength
    start: Optional[float]
    """The mean of `losses_before`, if there are any."""
    losses_before: List[float]
    lowest: float = math.inf
    """The lowest mean loss since."""
    noise: Optional[float] = None
    """A running mean of the typical change from one loss to the next."""
    reach: float = 0.0
    """The sum of the predicted decreases since: about the most that they can change the loss."""


@dataclass
class ProbationState:
    """What `auto` has seen of a rate that is new."""

    peak_rate: float = 0.0
    """The highest rate in force so far."""
    until: int = 0
    """The last step of that rate's probation."""
    first_step: Optional[StepLength] = None
    highest_loss: float = 0.0
    """The highest of the run's first losses. It is infinite where the loss gives no scale."""
    losses: List[List[float]] = field(default_factory=list)
    """The last few losses, each as a step's number and its loss."""
    suspicion: Optional[Suspicion] = None


@dataclass
class Adjustment:
    """The search for a good rate, which follows when a run has gone back for its long steps."""

    until: int
    highest_rate: float
    start: float
    """The loss before the long steps."""
    most_decrease: float
    first_step: StepLength
    ratios: List[float] = field(default_factory=list)
    decreases: List[float] = field(default_factory=list)
    slopes: List[float] = field(default_factory=list)
    """Like `ratios` and `decreases`, it has an entry for each step since the last decision."""


@dataclass
class CeilingState:
    """The ceiling on the rate that going back has set."""

    rate: float = math.inf
    healthy_rate: float = 0.0
    """The rate from before it rose, or 0 if it had not risen."""
    last_asked: float = 0.0
    is_for_long_steps: bool = False
    """Whether very long steps have proved the rate too high. It is then never given back."""
    adjustment: Optional[Adjustment] = None


class Trial(NamedTuple):
    """A roll-back that the next few losses will either confirm or undo."""

    to_step: int
    from_step: int
    limit: Optional[float]
    """A loss at or below this confirms it. `None` where another optimizer's guard decides."""
    blames_the_steps: bool
    losses: List[float]
    """The trial's finite losses so far."""
    level: float
    """The loss that set the roll-back off."""
    ceiling: float
    healthy_rate: float
    """With `ceiling`, what an undoing puts back into the `CeilingState`."""


@dataclass
class RecoveryState:
    """Where the run stands with its roll-backs."""

    phase: str = "watching"
    until: int = 0
    """The step at which the phase ends, if nothing else ends it."""
    attempts: int = 0
    was_the_data: bool = False
    highest_normal: float = -math.inf
    """The highest loss that has turned out to be the task's doing."""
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
    """The two checkpoints that the guard follows."""

    good: Optional[SavedCheckpoint] = None
    """The last checkpoint that has proved healthy."""
    latest: Optional[SavedCheckpoint] = None
    """A later one, which has not been judged yet."""


@dataclass
class GuardState:
    """What the guard saves."""

    watch: WatchState = field(default_factory=WatchState)
    recovery: RecoveryState = field(default_factory=RecoveryState)
    ceiling: CeilingState = field(default_factory=CeilingState)
    probation: ProbationState = field(default_factory=ProbationState)
    checkpoints: CheckpointsState = field(default_factory=CheckpointsState)
    metrics: List[float] = field(default_factory=list)
    """The values of `divergence_metric` that have been observed since the last step."""
    has_had_a_value: bool = False
    """Whether any step has had a loss, or a value of `divergence_metric`, to be judged by."""


class RunState(NamedTuple):
    """What a pipeline saves beside its clipper's state."""

    block: Optional[str]
    """The `repr` of the clipper that saved it."""
    callbacks: Dict[str, Any]
    """Each callback's `state_dict()`, by its name."""


EPOCH_KEYS = (
    *("steps", "clipped", "skipped", "norm", "norm_max", "threshold", "update_ratio"),
    *("learning_rate_factor", "rollbacks", "steps_lost"),
    *("norms", "loss_sum", "finite_losses", "nonfinite_losses"),
)
"""AllenNLP's metrics for the epoch so far."""


def write_rule(rule: RuleState, place: str) -> Dict[str, Any]:
    """Returns a rule's `state_dict`, whose keys are the same whether the rule is fresh or used."""
    own = {"type": rule.type, "identity": rule.identity, "state": rule.state}
    return {
        "format_version": RULE_FORMAT,
        "steps": rule.steps,
        "consecutive_skips": rule.consecutive_skips,
        "rule": encoding.dumps(own, place),
        **({"inner_rules": rule.inner_rules} if rule.inner_rules else {}),
    }


def read_rule(state_dict: Any) -> RuleState:
    """Reads a rule's `state_dict` of any format."""
    version = check_version(state_dict, "the gradient clipper")
    try:
        counts = int(state_dict["steps"]), int(state_dict["consecutive_skips"])
        if version == 1:
            return RuleState(*counts, *migrations.rule_from_format_1(state_dict["rule"]))
        rule = encoding.loads(state_dict["rule"])
        inner = dict(state_dict.get("inner_rules", {}))
        return RuleState(*counts, rule["type"], rule["identity"], rule["state"], inner)
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise damaged(error) from error


def write_run(run: RunState, clipper: Dict[str, Any]) -> Dict[str, Any]:
    """Returns a pipeline's `state_dict`, given its clipper's."""
    text = encoding.dumps(run._asdict(), "The run's state")
    return {"format_version": RUN_FORMAT, "clipper": clipper, "recorder": text}


def read_run(state_dict: Mapping[str, Any]) -> RunState:
    """Reads a pipeline's `state_dict` of any format."""
    version = check_version(state_dict, "gradient clipping", RUN_FORMAT)
    try:
        saved = encoding.loads(state_dict.get("recorder", "{}"))
        rules = _states_of_rules(state_dict["clipper"])
        return RunState(**migrations.upgrade_run(saved, version, rules))
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise damaged(error) from error


def _states_of_rules(state_dict: Any) -> Iterator[Dict[str, Any]]:
    """Yields the `state` of a saved rule, and of every rule inside it."""
    rule = read_rule(state_dict)
    yield rule.state or {}
    for inner in rule.inner_rules.values():
        yield from _states_of_rules(inner)


def run_without_state(steps: Optional[int]) -> RunState:
    """Stands in for a checkpoint that has no state of ours. With 0 `steps`, the run is new."""
    place = PlaceState(epoch=0, batches=0 if steps == 0 else None)
    return RunState(None, {"log": to_dict(LogState(place=place))})


def read_epoch(saved: Any) -> Dict[str, Any]:
    """Reads AllenNLP's metrics for the epoch so far, of any format."""
    if isinstance(saved, str):
        return {key: value for key, value in encoding.loads(saved).items() if key in EPOCH_KEYS}
    return migrations.epoch_from_format_1(saved)


def check_version(state: Any, what: str, newest: int = RULE_FORMAT) -> int:
    """Returns a saved state's format, and refuses one that is missing or too new."""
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
    """Returns the error for a saved state that cannot be read."""
    return ConfigurationError(
        f"The saved state of the gradient clipper is damaged ({error!r}). Resume from another "
        "checkpoint."
    )


def to_dict(state: Any) -> Any:
    """Turns one of the classes here into plain dicts and lists."""
    if isinstance(state, list):
        return [list(item) if isinstance(item, (Point, Window)) else item for item in state]
    if not (is_dataclass(state) or hasattr(state, "_asdict")):
        return state
    named = vars(state) if is_dataclass(state) else state._asdict()
    return {key: to_dict(value) for key, value in named.items()}


def from_dict(kind: Type[State], saved: Mapping[str, Any]) -> State:
    """Turns the result of `to_dict` back into a `kind`. A key that is missing gets its default."""
    try:
        hints = get_type_hints(kind)
        return kind(**{key: _as_field(hints[key], value) for key, value in saved.items()})
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise damaged(error) from error


def _as_field(hint: Any, value: Any) -> Any:
    if hint in (List[Point], List[Window]):  # There are many, so each is saved as a list.
        return [get_args(hint)[0](*item) for item in value]
    kind = get_args(hint)[0] if get_origin(hint) is Union else hint
    if value is not None and (is_dataclass(kind) or hasattr(kind, "_asdict")):
        return from_dict(kind, value)
    return value
