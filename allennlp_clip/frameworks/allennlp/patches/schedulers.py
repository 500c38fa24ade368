"""
AllenNLP sets a step's learning rate after it has clipped. A rule that reads the rate would see
that of the step before, so the schedulers' turn is moved ahead of the clipping.
"""

from contextlib import ExitStack, contextmanager
from typing import Any, Callable, Iterator, Sequence

from allennlp_clip.patching import patched, without_patches


@contextmanager
def stepping_before_clipping(
    trainer: Any, schedulers: Sequence[Any], batch_number: Callable[[], int]
) -> Iterator[None]:
    """Steps the schedulers just before `clip_gradient`, and not again after it."""

    def clip_gradient(stock: Callable) -> None:
        for scheduler in schedulers:
            scheduler.step_batch(batch_number())
        stock()

    with ExitStack() as stack:
        for scheduler in schedulers:
            stack.enter_context(patched(scheduler, "step_batch", _OncePerBatch()))
            stack.enter_context(
                patched(scheduler, "state_dict", lambda own: without_patches(own()))
            )
        if schedulers:
            stack.enter_context(patched(trainer, "clip_gradient", clip_gradient))
        yield


def forget_saved_methods(schedulers: Sequence[Any]) -> None:
    """
    Removes the `step_batch` that a mid-epoch checkpoint of format 2 holds. It would step a copy of
    the scheduler.
    """
    for scheduler in schedulers:
        vars(scheduler).pop("step_batch", None)


class _OncePerBatch:
    def __init__(self) -> None:
        self._last: Any = None

    def __call__(self, step_batch: Callable, batch_num_total: Any = None) -> None:
        if batch_num_total is None or batch_num_total != self._last:
            self._last = batch_num_total
            step_batch(batch_num_total)
