"""The base of every check, and what a check sees of a step."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Iterable, List, NamedTuple, Optional, Tuple

import numpy as np
from torch import Tensor

from allennlp_clip.gradients.optim.rates import RateSetting
from allennlp_clip.gradients.tensors.transfer import Transfer
from allennlp_clip.results import StepRecord
from allennlp_clip.storage.schema import ChecksState

if TYPE_CHECKING:
    from allennlp_clip.callbacks.checks.passes import GradientHistory
    from allennlp_clip.gradients.setup import ModelSetup
    from allennlp_clip.pipeline import Pipeline

_NAMES_SHOWN = 3


class Mistake(NamedTuple):
    """What a check has proved."""

    evidence: str
    """What is wrong, with the names and the numbers that prove it."""
    fix: str
    """Which line to change."""


@dataclass
class Probe:
    """One step that the checks look at. They see the first few, and then every sixteenth."""

    record: StepRecord
    pipeline: "Pipeline"
    batches: int
    """How many batches the step was said to have."""
    histories: "List[GradientHistory]"
    """What happened since the last step to the gradients of a few parameters."""
    state: ChecksState
    """What the checks keep in a checkpoint."""
    rates_around_load: Optional[Tuple[RateSetting, RateSetting]]
    """On the first step after a resume, the optimizer's rate before and after it was loaded."""
    transfer: Transfer = field(default_factory=Transfer)
    is_followed_up: bool = False
    """Whether the checks look at the next step too. A check sets it while it gathers a proof."""

    @property
    def setup(self) -> "ModelSetup":
        """The parameters, their optimizers and their ranks."""
        assert self.pipeline.setup is not None
        return self.pipeline.setup

    def read(self, tensor: Tensor) -> np.ndarray:
        """
        Returns an array that will hold the tensor's values by the time of `find`. Call it in
        `before_clipping`. The values come with the step's norms, so they cost no read of their own.
        """
        return self.transfer.fetch(tensor.detach().reshape(-1).float())


class Check:
    """Proves one kind of mistake. It must never change the run, nor fail on a correct one."""

    code: str
    """The check's name in the step log, the report and `ignore_checks`."""

    needs_optimizer = True
    """Whether it uses `Probe.setup`, which a fused back pass does not have."""

    def before_clipping(self, probe: Probe) -> None:
        """Is called while the gradients are as the user's loop has left them."""

    def find(self, probe: Probe) -> Optional[Mistake]:
        """Is called once the gradients are measured, before the optimizer's step."""
        return None

    def close(self) -> None:
        """Takes off any hooks. It is called when the check has failed, or the run has ended."""


def listed(names: Iterable[str]) -> str:
    """Returns the first few names for a message, and counts the rest."""
    everything = list(names)
    more = len(everything) - _NAMES_SHOWN
    shown = ", ".join(map(repr, everything[:_NAMES_SHOWN]))
    return f"{shown} and {more} more" if more > 0 else shown
