"""The one piece that clips, records and saves a step. Each framework translates its hooks to it."""

import logging
import os
from collections import deque
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, Callable, Deque, Dict, Iterable, Iterator, List, Optional, Union

import torch
import torch.distributed as dist

from allennlp_clip.gradients import buffers
from allennlp_clip.gradients.optim import optimizers
from allennlp_clip.gradients.optim.parameters import FinalNames, everything_trained
from allennlp_clip.gradients.ranks.sharding import Replicas, Sharding, is_distributed
from allennlp_clip.gradients.step import Step
from allennlp_clip.gradients.tensors.compat import outside_compile
from allennlp_clip.health.verdict import healthy_norms
from allennlp_clip.results import ClipResult
from allennlp_clip.rule_api import state as states
from allennlp_clip.rule_api.adoption import adopt
from allennlp_clip.rule_api.base import GradientClipper, type_name
from allennlp_clip.rule_api.runner import prepare
from allennlp_clip.rule_api.skips import NonFiniteGradientError
from allennlp_clip.runlog import examples, lines
from allennlp_clip.runlog.recorder import Recorder, write_ending
from allennlp_clip.runlog.tally import Tally

logger = logging.getLogger(__name__)

Block = Union[Dict[str, Any], str, GradientClipper]
Folder = Union[str, "os.PathLike[str]", None]
Describe = Callable[[Any], Iterable[str]]

LOGGED_SPIKE = 3
"""A step whose norm is this many times the recent median gets its examples and parts logged."""

_MOST_BATCHES = 1024


class Pipeline:
    """
    Call `observe` for each batch and `clip` once for each optimizer step, on every rank.

    # Parameters

    block :
        A config block, or a clipper.
    log_dir : optional
        Where the first rank writes the step log. Without it there is none.
    describe_batch : optional
        Turns what `observe` got as a batch into one string for each example. It is called only
        after a spike or a skip. By default, a batch that is a list of strings describes itself.
    """

    def __init__(
        self, block: Block, log_dir: Folder = None, describe_batch: Optional[Describe] = None
    ) -> None:
        self.clipper = GradientClipper.from_config(block)
        self.log_dir = None if log_dir is None else Path(log_dir)
        self.describe_batch = describe_batch or _strings
        self.last_result: Optional[ClipResult] = None
        self._recorder = Recorder(self.clipper.run_settings.log_parts_every)
        self._interval = Tally()
        self._loss: Any = None
        self._batches: Deque[Any] = deque(maxlen=_MOST_BATCHES)
        self._rules_without_history: List[GradientClipper] = []
        self._bound_to: Any = None
        self._parameters = FinalNames()
        self._process_group: Any = None
        self._sharding: Optional[Sharding] = None
        self._describe_has_failed = self._has_reset_statistics = False

    def bind(self, model: Any, optimizer: Any, process_group: Any = None) -> FinalNames:
        """
        Checks the block against `model`, a module or its named parameters, and returns what will
        be clipped. `clip` does so too, but calling this first shows a mistake earlier.
        """
        trained = optimizers.owned(optimizers.as_list(optimizer))
        key = id(self.clipper), id(model), list(map(id, trained)), process_group
        if key != self._bound_to:
            self._parameters = everything_trained(model, optimizer)
            self._process_group = _replicas(model) if process_group is None else process_group
            step = Step(self._parameters, optimizer, process_group=self._process_group)
            prepare(self.clipper, step.layout)
            self._bound_to, self._sharding = key, step.sharding
        return self._parameters

    def observe(self, loss: Any = None, batch: Any = None) -> None:
        """Takes a batch, or its unscaled loss as it is backpropagated. The losses are added up."""
        if loss is not None:
            loss = loss.detach().float() if isinstance(loss, torch.Tensor) else loss
            self._loss = loss if self._loss is None else self._loss + loss
        if batch is not None and self.clipper.run_settings.log_examples:
            self._batches.append(batch)

    def forget_observed(self) -> None:
        """For a step that the framework gives up on before it is clipped."""
        self._loss = None
        self._batches.clear()

    @outside_compile
    def clip(
        self,
        model: Any,
        optimizer: Any,
        scaler: Any = None,
        *,
        loss: Any = None,
        loss_scale: float = 1.0,
        process_group: Any = None,
        log: Optional[Dict[str, Any]] = None,
    ) -> ClipResult:
        """Calls the clipper and records the step. `log` holds more keys for its line in the log."""
        parameters = self.bind(model, optimizer, process_group)
        self.begin_step()
        where = {"loss_scale": loss_scale, "process_group": self._process_group}
        more = {"learning_rate": optimizers.highest_learning_rate(optimizer), **(log or {})}
        loss, self._loss = self._loss if loss is None else loss, None
        try:
            result = self.clipper(parameters, optimizer, scaler, loss=loss, **where)
        except NonFiniteGradientError as error:
            if error.result is not None:
                self.record(error.result, more)
            raise
        if result.skipped:
            self.mend_after_skip(model)
        elif result.norm_after is None:
            result = replace(result, norm_after=self._norm(Step(parameters, optimizer, **where)))
        self.record(result, more)
        return result

    def begin_step(self) -> None:
        """Does what must wait for the first step, when all processes are known to be there."""
        if self._rules_without_history:
            self._start_rules_without_history()
        if not self._recorder.is_open and self.log_dir is not None and _is_first_rank():
            self.log_dir = self._recorder.open(
                self.log_dir, self.clipper.completed_steps, self.clipper.to_config()
            )

    def record(self, result: ClipResult, more: Dict[str, Any]) -> None:
        self.last_result = result
        self._interval.add(result)
        step, ratio = self.clipper.completed_steps, self._recorder.spike_ratio(result)
        is_spike = result.skipped or ratio > LOGGED_SPIKE
        rate = lines.finite(more.get("learning_rate"))
        self._recorder.write(step, result, is_spike, {"epoch": 0, **more, "learning_rate": rate})
        if is_spike and self.clipper.run_settings.log_examples:
            by_rank = self._from_every_rank(self._texts())
            texts = [text for each in by_rank for text in each]
            self._recorder.write_examples(step, ratio, texts)
        self._batches.clear()

    def mend_after_skip(self, model: Any) -> None:
        """`clip` does this itself if it is given a module, and not only its parameters."""
        names = buffers.reset_spoilt_statistics(model)
        if names and not self._has_reset_statistics:
            self._has_reset_statistics = True
            logger.warning(
                "Step %d: the skipped batch left the running statistics of '%s'%s not finite, so "
                "they start again. Until they settle, evaluation will be off.",
                self.clipper.completed_steps,
                names[0],
                f" and {len(names) - 1} more" if names[1:] else "",
            )

    def take_metrics(self) -> Dict[str, float]:
        """The figures of the steps since the last call, for a framework's loggers."""
        interval, self._interval = self._interval, Tally()
        return {f"gradient_clipping/{key}": value for key, value in interval.metrics().items()}

    # The start and the end of a run

    def state_dict(self) -> Dict[str, Any]:
        recorder = {**self._recorder.save(), "block": repr(self.clipper)}
        return {
            "format_version": states.FORMAT_VERSION,
            "clipper": self.clipper.state_dict(),
            "recorder": states.dumps(recorder, "The recorder"),
        }

    def load_state_dict(self, state_dict: Dict[str, Any]) -> None:
        """Takes the state of any block, keeps what still has its meaning, and says so."""
        states.check_version(state_dict, "gradient clipping")
        saved = states.loads(state_dict.get("recorder", "{}"))
        adopted = adopt(self.clipper, state_dict["clipper"])
        self._recorder.close()
        self._recorder = Recorder(self.clipper.run_settings.log_parts_every, saved)
        self._rules_without_history = adopted.new
        if not adopted.is_exact or saved.get("block", repr(self.clipper)) != repr(self.clipper):
            kept = " and ".join(f"the history of '{name}'" for name in adopted.kept)
            logger.warning(
                "The block has changed since the checkpoint, and is now %r. It keeps the count of "
                "steps and the step log, and %s.",
                self.clipper,
                kept or "no rule's history",
            )

    def join_run(self, steps: int) -> None:
        """Carries on the count of a run that has done `steps` with no state of ours saved."""
        if steps and not self.clipper.completed_steps:
            self.clipper.completed_steps = steps
            self.warn_of_empty_history()

    def warn_of_empty_history(self) -> None:
        logger.warning(
            "The run was resumed without the state of a gradient clipper, so the clipper's "
            "history starts empty."
        )

    def close(self, error: Optional[BaseException] = None, summary: Optional[dict] = None) -> None:
        """Tells `clip-report` that the run is over, and why."""
        if self.log_dir is not None and _is_first_rank():
            write_ending(self.log_dir, error, summary or {"finished": True})
        self.release_files()

    def release_files(self) -> None:
        """Closes the files. Another step would open them again."""
        self._recorder.close()
        self._recorder = Recorder(self.clipper.run_settings.log_parts_every, self._recorder.save())

    @contextmanager
    def closing_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self.close(error)
            raise

    def _norm(self, step: Step) -> float:
        norm_type = float(self.clipper.norm_type)
        with torch.no_grad():
            step.measure([norm_type])
            return step.measured.norm(step.everything, norm_type)

    def _start_rules_without_history(self) -> None:
        norms: List[float] = []
        if self.log_dir is not None and _is_first_rank():
            run = self._recorder.readable_run(self.log_dir)
            norms = healthy_norms(run, self.clipper.completed_steps) if run else []
        norms = max(self._from_every_rank(norms), key=len)
        for rule in self._rules_without_history:
            if norms and rule.start_from(norms):
                logger.warning(
                    "'%s' starts from the %d healthy norms in the step log, whose median is %.3g.",
                    type_name(rule),
                    len(norms),
                    sorted(norms)[len(norms) // 2],
                )
        self._rules_without_history = []

    def _texts(self) -> List[str]:
        """Describing a batch is never worth a run, nor a change to its random numbers."""
        if not self._batches:
            return []
        try:
            with examples.random_state_kept():
                found = [self.describe_batch(batch) for batch in self._batches]
                texts = [
                    text for each in found for text in ([each] if isinstance(each, str) else each)
                ]
        except Exception as error:
            if not self._describe_has_failed:
                logger.warning("Cannot turn a batch into text (%r), so it is not kept.", error)
            self._describe_has_failed = True
            return []
        return [examples.shortened(str(text)) for text in texts[: examples.MOST_EXAMPLES]]

    def _from_every_rank(self, value: Any) -> List[Any]:
        if self._sharding is None:
            return [value]
        found = [None] * dist.get_world_size(self._sharding.group)
        dist.all_gather_object(found, value, self._sharding.group)
        return found


def _is_first_rank() -> bool:
    return not is_distributed() or dist.get_rank() == 0


def _replicas(model: Any) -> Optional[Replicas]:
    modules = model.modules() if isinstance(model, torch.nn.Module) else ()
    ddp = (each for each in modules if isinstance(each, torch.nn.parallel.DistributedDataParallel))
    return next((Replicas(each.process_group) for each in ddp), None)


def _strings(batch: Any) -> Iterable[str]:
    is_text = isinstance(batch, (list, tuple)) and all(isinstance(each, str) for each in batch)
    return batch if is_text else []
