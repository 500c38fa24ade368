"""The base of everything that a pipeline does around clipping."""

from functools import cached_property
from typing import TYPE_CHECKING, Any, Dict, Optional

from allennlp_clip.registry import Registrable
from allennlp_clip.results import StepRecord

if TYPE_CHECKING:
    from allennlp_clip.pipeline import Pipeline


class Callback(Registrable):
    """
    Runs code at each stage of a step, on every rank. Override only the methods that you need.

    Register a subclass under a name, and list it in the outermost block. The constructor's
    arguments are its keys. Whatever it keeps in the dict `state` is checkpointed.

    ```jsonnet
    gradient_clipper: { type: 'auto', callbacks: [{ type: 'my_callback', my_key: 3 }] }
    ```
    """

    config_block: Optional[Dict[str, Any]] = None
    """The block that it was built from, if it was."""

    @cached_property
    def state(self) -> Dict[str, Any]:
        """
        The checkpointed state. It can hold numbers, strings, tensors, lists, dicts and a `History`.
        """
        return {}

    def on_start(self, pipeline: "Pipeline") -> None:
        """Is called when the pipeline is given a model and its optimizer."""

    def before_clipping(self, record: StepRecord) -> None:
        """Is called after the last backward pass, while the gradients may still be scaled."""

    def before_optimizer_step(self, record: StepRecord) -> None:
        """Is called once the gradients are clipped, or dropped. `record.result` says which."""

    def after_optimizer_step(self, record: StepRecord) -> None:
        """Is called after the optimizer's step, taken or skipped, unless the run is stopping."""

    def on_step_end(self, record: StepRecord) -> None:
        """Is called last with the whole record, also on a step that stops the run."""

    def on_finish(self, error: Optional[BaseException]) -> None:
        """Is called when training ends, with the error that ended it if there is one."""

    def state_dict(self) -> Dict[str, Any]:
        """Returns what a checkpoint must hold."""
        return self.state

    def load_state_dict(self, state_dict: Dict[str, Any]) -> None:
        """Restores `state_dict()`: a checkpoint's, or else the one that the callback began with."""
        self.state = state_dict
