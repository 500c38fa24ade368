"""What each way of calling a clipper can do. A key that would have no effect is refused."""

from typing import Iterable, NamedTuple, Optional

from allennlp_clip.gradients.optim.rates import Rates
from allennlp_clip.gradients.setup import Setup
from allennlp_clip.gradients.update import UpdateMeter
from allennlp_clip.registry import ConfigurationError


class Caller(NamedTuple):
    name: str
    meter: Optional[UpdateMeter] = None
    """Given by a caller that says when a step has ended, and so can lower the rate."""
    refuses_keys: bool = True
    setup: Optional[Setup] = None
    """Given by a pipeline, which has inspected the parameters and needs all of a step's figures."""
    rates: Optional[Rates] = None
    sits_out: bool = False
    """Whether to skip the step without asking the rule."""

    def refuse(self, keys: Iterable[str]) -> None:
        for key in keys if self.meter is None and self.refuses_keys else ():
            raise ConfigurationError(
                f"{key} cannot work under {self.name}, which never says when a step has ended. "
                "Remove it, or use allennlp_clip.attach, or Pipeline's before_step and after_step."
            )


BARE_CALL = Caller("a bare call to the clipper")
CLIP_LOOP = Caller("Pipeline.clip")
FUSED_BACK_PASS = Caller("a fused back pass")
RATE_SEARCH = Caller("a search for the learning rate", refuses_keys=False)
"""It must see what each rate does, so it only clips."""
