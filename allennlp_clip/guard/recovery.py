"""
Rolls a run back, and then finds out what was at fault. If the loss is still high at the restored
weights, it is the data, and those batches are sat out. If not, and the rate has risen or the
trouble comes back, it is the rate, which is then held lower.
"""

import logging
import math
from typing import Any, Callable, Dict, List, Optional

from allennlp_clip.gradients.optim import optimizers
from allennlp_clip.guard.snapshots import Member, Snapshots, refuse_hidden_state
from allennlp_clip.health.live import Alarm, Watch

logger = logging.getLogger(__name__)

MOST_ROLLBACKS = 4
"""In a row, with no progress between them."""

_PROGRESS = 100  # Healthy steps past the trouble that clear the count.
_MOST_SAT_OUT = 100  # Batches that stay hard for longer are a new phase, and no garbage.
_SOUND_IN_A_ROW = 5  # These end a stretch of garbage, in which one batch may be easy by chance.
_RISEN, _LEAPT = 1.5, 3.0  # The rate now, over that of the snapshot.
_CUT = 5.0  # What the rate is divided by when the trouble comes back.


class Recovery:
    def __init__(self, watch: Watch) -> None:
        self._watch = watch
        self._member: Optional[Member] = None
        self._restores_seen = 0
        self.attempts = self._last_trouble = 0
        self.ceiling = math.inf
        self._held_rate = self._last_rate = 0.0
        self._rates: List[List[float]] = []
        """The step and the rate in force at each snapshot."""
        self._probe: Optional[Dict[str, Any]] = None
        """From a roll-back until the batches after it are sound."""

    def __getstate__(self) -> Dict[str, Any]:
        return {**vars(self), "_member": None}

    def begin(self, member: Member, step: int, from_each_rank: Callable[[Any], List[Any]]) -> None:
        """Takes the first snapshot, or joins those that another of the model's optimizers has."""
        if member.snapshots is None:
            refuse_hidden_state(member.trained)
            shared = (each.snapshots for each in member.with_others() if each.snapshots)
            member.snapshots = next(shared, None) or Snapshots(member, step, from_each_rank)
            self._restores_seen, self._rates = member.snapshots.restores, []
        self._member = member

    def let_go(self) -> None:
        self._member = None

    def advance(self, step: int, healthy_step: int, is_calm: bool) -> None:
        if self._member is None or self._member.snapshots is None:
            return
        if self._member.snapshots.owner is self._member:
            self._member.snapshots.advance(step, healthy_step, is_calm)
        if healthy_step > self._last_trouble + _PROGRESS:
            self.attempts = 0

    def roll_back(self, step: int, alarm: Alarm) -> int:
        assert self._member is not None and self._member.snapshots is not None
        self._member.snapshots.restore()
        is_repeat = self.attempts > 0 or alarm.since <= self._watch.judge.window < step
        self.attempts, self._last_trouble = self.attempts + 1, step
        return self._follow(alarm.limit, is_repeat, has_stale_gradients=False)

    def follow_others(self) -> bool:
        """Whether the guard of another of the model's optimizers has just rolled back."""
        snapshots = self._member and self._member.snapshots
        if not snapshots or snapshots.restores == self._restores_seen:
            return False
        self._watch.go_back_to(snapshots.healthy.step)
        self._follow(self._watch.highest_usual(), is_repeat=False, has_stale_gradients=True)
        return True

    def sits_out(self, step: int, asked: float, highest: float, loss: Optional[float]) -> bool:
        """Comes before each step. `highest` is the highest rate that has been asked for."""
        snapshots = self._member and self._member.snapshots
        if not snapshots:
            return False
        self.follow_others()
        if asked < self._last_rate / _LEAPT and asked < _RISEN * self._held_rate:
            self.ceiling, self._held_rate = math.inf, 0.0  # The rate has come down by itself.
        self._last_rate, highest = asked, max(highest, asked)
        if self._probe is None:
            self._note_rate(step, asked * min(1.0, self.ceiling / highest) if highest else 0.0)
            return False
        probe = self._probe
        is_bad = loss is not None and not (math.isfinite(loss) and loss <= probe["limit"])
        if (is_bad or probe.pop("is_stale", False)) and probe["sat_out"] < _MOST_SAT_OUT:
            probe["sat_out"], probe["taken"] = probe["sat_out"] + 1, 0
            return True
        probe["taken"] += 1
        if is_bad or probe["sat_out"] < 2 or probe["taken"] == _SOUND_IN_A_ROW:
            self._probe = None
        if is_bad and math.isfinite(loss or 0):
            self._watch.start_again()
            logger.warning(
                "Step %d: the loss has stayed high for %d steps at weights that were healthy, so "
                "the data has changed for good. Training goes on from here.",
                step,
                probe["sat_out"],
            )
        self._hold_rate(step, probe, asked, highest)
        return False

    def save(self) -> Dict[str, Any]:
        keys = "attempts", "ceiling", "_last_trouble", "_held_rate", "_last_rate", "_probe"
        return {key: getattr(self, key) for key in keys}

    def load(self, saved: Dict[str, Any]) -> None:
        vars(self).update(saved)

    def _follow(self, limit: float, is_repeat: bool, has_stale_gradients: bool) -> int:
        assert self._member is not None and self._member.snapshots is not None
        snapshots = self._member.snapshots
        self._restores_seen, to_step = snapshots.restores, snapshots.healthy.step
        self._watch.go_back_to(to_step)
        self._rates = [each for each in self._rates if each[0] <= to_step + 1] or self._rates[:1]
        owned = optimizers.owned(self._member.trained.optimizers.given)
        self._probe = {
            "limit": limit if self._watch.name == "loss" else math.inf,
            "sat_out": 0,
            "taken": 0,
            "is_repeat": is_repeat,
            "is_stale": has_stale_gradients and any(p.grad is not None for p in owned),
            "healthy_rate": self._rates[-1][1] if self._rates else 0.0,
        }
        return to_step

    def _note_rate(self, step: int, rate: float) -> None:
        assert self._member is not None and self._member.snapshots is not None
        if rate and (not self._rates or rate != self._rates[-1][1]):
            self._rates.append([step, rate])
        while len(self._rates) > 1 and self._rates[1][0] <= self._member.snapshots.healthy.step:
            del self._rates[0]

    def _hold_rate(self, step: int, probe: Dict[str, Any], asked: float, highest: float) -> None:
        if not asked:
            return
        in_force = asked * min(1.0, self.ceiling / highest)
        healthy, is_the_data = probe["healthy_rate"] or in_force, probe["sat_out"] > 1
        if in_force > (_LEAPT if is_the_data else _RISEN) * healthy:
            self._held_rate = healthy
        elif probe["is_repeat"] and not is_the_data:
            self._held_rate = in_force / _CUT
        else:
            return
        self.ceiling = self._held_rate * highest / asked  # The schedule keeps its decay from here.
        self._rates = [[step, self._held_rate]]
        logger.warning(
            "Step %d: the learning rate of %.3g is held to %.3g from here on.",
            step,
            asked,
            self._held_rate,
        )
