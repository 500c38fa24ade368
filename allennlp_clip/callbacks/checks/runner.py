"""Runs the checks on a few of the steps, and says once what each has proved."""

import logging
from typing import TYPE_CHECKING, Any, Callable, Dict, List, Optional, Sequence, Tuple

import torch
from torch import Tensor

from allennlp_clip.callbacks.base import Callback
from allennlp_clip.callbacks.checks import opening_line, passes
from allennlp_clip.callbacks.checks.base import Check, Mistake, Probe
from allennlp_clip.callbacks.checks.catalogue import CHECKS
from allennlp_clip.callbacks.checks.steps_unseen import StepsUnseen
from allennlp_clip.gradients.optim import optimizers
from allennlp_clip.gradients.optim.rates import RateSetting
from allennlp_clip.results import StepRecord
from allennlp_clip.storage import schema
from allennlp_clip.storage.schema import ChecksState

if TYPE_CHECKING:
    from allennlp_clip.pipeline import Pipeline

logger = logging.getLogger(__name__)

_FIRST_PROBES, _STEPS_BETWEEN_PROBES = 3, 16


class Checks(Callback):
    """Shows the checks the first few steps, every sixteenth, and any that one of them asks for."""

    def __init__(self, pipeline: "Pipeline") -> None:
        self._pipeline = pipeline
        self._checks: List[Check] = [check() for check in CHECKS]
        self._failed: List[str] = []
        self._unlogged: Dict[str, Mistake] = {}
        self._steps_unseen: Optional[StepsUnseen] = None
        self._histories: List[passes.GradientHistory] = []
        self._followed: Tuple[object, List[Tuple[str, Tensor]]] = None, []
        """The set-up, and those of its parameters whose gradients are followed."""
        self._probe: Optional[Probe] = None
        self._steps, self._next_probe = 0, 1
        self._state = ChecksState()
        self._rates_around_load: Optional[Tuple[RateSetting, RateSetting]] = None

    def __getstate__(self) -> Dict[str, Any]:
        """Returns the state for a copy, which is tied to no model."""
        return {**vars(Checks(self._pipeline)), "_state": self._state}

    def on_start(self, pipeline: "Pipeline") -> None:
        self.watch(optimizers.owned(pipeline.require_training().optimizers.given))

    def watch(self, parameters: Sequence[Tensor]) -> None:
        """Starts to count the backward passes through some parameters."""
        if self._is_wanted(StepsUnseen.code):
            self._steps_unseen = StepsUnseen(parameters, self._fail)

    def note_loss(self) -> None:
        """Notes that a loss has been observed, and so that a backward pass is due."""
        if self._steps_unseen is not None:
            self._steps_unseen.note_loss()

    def note_clipping(self) -> None:
        """Notes that gradients have reached the clipper."""
        if self._steps_unseen is not None:
            self._steps_unseen.note_step()

    def note_load(self, before: RateSetting, after: RateSetting) -> None:
        """Notes what loading a checkpoint has done to the rate, and looks at the next step."""
        self._rates_around_load, self._next_probe = (before, after), self._steps + 1

    def before_clipping(self, record: StepRecord) -> None:
        self.note_clipping()
        self._steps += 1
        self._state.highest_rate = max(self._state.highest_rate, record.learning_rate or 0.0)
        if self._steps < self._next_probe:
            return
        if self._steps == 1 and record.is_main_process:
            self._safely(opening_line.show, self._pipeline, record)
        histories, self._histories = self._histories, []
        rates, self._rates_around_load = self._rates_around_load, None
        batches = self._pipeline.logger.batches.count
        probe = self._probe = Probe(record, self._pipeline, batches, histories, self._state, rates)
        record.transfer = probe.transfer
        for history in histories:
            history.stop()
            self._safely(history.read, probe.read)
        for check in self._active_checks():
            self._safely(check.before_clipping, probe)

    def before_optimizer_step(self, record: StepRecord) -> None:
        probe, self._probe = self._probe, None
        if probe is not None:
            probe.transfer.run()  # It is empty by now, unless the step has measured nothing.
            for check in self._active_checks():
                mistake = self._safely(check.find, probe)
                if mistake is not None:
                    check.close()
                    self._fail(check.code, mistake, f"Step {record.step}: ")
            is_followed_up = probe.is_followed_up or self._steps < _FIRST_PROBES
            self._next_probe = self._steps + (1 if is_followed_up else _STEPS_BETWEEN_PROBES)
        if self._unlogged:
            record.log["checks"] = list(self._unlogged)
            record.log["mistakes"] = {code: one._asdict() for code, one in self._unlogged.items()}
            self._unlogged = {}

    def on_step_end(self, record: StepRecord) -> None:
        if self._steps + 1 == self._next_probe and not self._histories:
            self._safely(self._start_histories)

    def on_finish(self, error: Optional[BaseException]) -> None:
        for history in self._histories:
            history.stop()
        for check in (*self._checks, self._steps_unseen):
            if check is not None:
                check.close()
        self._checks = [check() for check in CHECKS]
        self._histories = []
        self._probe = None
        self._steps_unseen = None
        self._steps = 0
        self._next_probe = 1
        self._followed = (None, [])

    def state_dict(self) -> Dict[str, Any]:
        return schema.to_dict(self._state)

    def load_state_dict(self, state_dict: Dict[str, Any]) -> None:
        self._state = schema.from_dict(ChecksState, state_dict)

    def _start_histories(self) -> None:
        setup = self._pipeline.setup
        if setup is None:
            return
        chosen_for, chosen = self._followed
        if chosen_for is not setup or not all(p.requires_grad for _, p in chosen):
            chosen = passes.choose(setup.found.names, setup.found.tensors)
            self._followed = setup, chosen
        self._histories = [passes.GradientHistory(*pair) for pair in chosen]

    def _is_wanted(self, code: str) -> bool:
        ignored = self._pipeline.clipper.run_settings.ignore_checks
        return code not in ignored and code not in self._failed

    def _active_checks(self) -> List[Check]:
        has_optimizer = self._pipeline.setup is not None
        wanted = (check for check in self._checks if self._is_wanted(check.code))
        return [check for check in wanted if has_optimizer or not check.needs_optimizer]

    def _fail(self, code: str, mistake: Mistake, when: str = "") -> None:
        self._failed.append(code)
        self._unlogged[code] = mistake
        logger.warning(
            "%s%s %s To turn this check off, set ignore_checks: ['%s'].", when, *mistake, code
        )

    def _safely(self, call: Callable, *arguments: Any) -> Any:
        """Calls a part of a check. A model that it cannot read must not cost the run."""
        try:
            with torch.no_grad():
                return call(*arguments)
        except Exception:
            logger.debug("A check could not look at this step.", exc_info=True)
            return None
