"""The life of a run. Each framework translates its own hooks into the ones here."""

import math
import os
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, Callable, Dict, Iterable, Iterator, List, Optional, Tuple, Union

import torch

from allennlp_clip.gradients import buffers
from allennlp_clip.gradients.optim import optimizers
from allennlp_clip.gradients.optim.parameters import FinalNames
from allennlp_clip.gradients.ranks import peers
from allennlp_clip.gradients.step import Step
from allennlp_clip.gradients.tensors.compat import outside_compile
from allennlp_clip.health.verdict import healthy_norms
from allennlp_clip.patching import Patches
from allennlp_clip.results import ClipResult
from allennlp_clip.rule_api import runner
from allennlp_clip.rule_api import state as states
from allennlp_clip.rule_api.adoption import adopt
from allennlp_clip.rule_api.base import GradientClipper
from allennlp_clip.rule_api.callers import CLIP_LOOP, RATE_SEARCH, Caller
from allennlp_clip.rule_api.skips import NonFiniteGradientError
from allennlp_clip.runlog.recorder import Recorder
from allennlp_clip.runlog.tally import Tally
from allennlp_clip.supervision import resuming
from allennlp_clip.supervision.attachment import Attachment
from allennlp_clip.supervision.binding import Binding
from allennlp_clip.supervision.observed import Describe, Observed
from allennlp_clip.supervision.snapshot import Snapshot, Trained
from allennlp_clip.supervision.stepping import Stepping

Block = Union[Dict[str, Any], str, GradientClipper]
Folder = Union[str, "os.PathLike[str]", None]


class Pipeline:
    """
    Clips, records and saves a run. On every rank, call `start`, and `resume` if there is a
    checkpoint. Then for each step call `observe`, `before_step` and `after_step`. End with `close`.

    # Parameters

    block :
        A config block, or a clipper.
    log_dir : optional
        Where the first rank writes the step log. Without it there is none.
    describe_batch : optional
        Turns what `observe` got as a batch into one string for each example. It is called only
        after a spike or a skip. By default, a batch that is a list of strings describes itself.
    """

    _clip_caller = CLIP_LOOP

    def __init__(
        self, block: Block, log_dir: Folder = None, describe_batch: Optional[Describe] = None
    ) -> None:
        self.clipper = GradientClipper.from_config(block)
        self.log_dir = None if log_dir is None else Path(log_dir)
        self.last_result: Optional[ClipResult] = None
        self.patches = Patches()
        """An adapter adds its changes to the framework here, and `close` removes them."""
        self._unused_state = self.clipper.state_dict()
        self._recorder = Recorder(self.clipper.run_settings.log_parts_every)
        self._observed = Observed(describe_batch)
        self._interval = Tally()
        self._statistics = buffers.RunningStatistics()
        self._rules_without_history: List[GradientClipper] = []
        self._unwritten: Optional[Tuple[ClipResult, Dict[str, Any], bool]] = None
        self._stepping = Stepping()
        self._binding = Binding()
        self._attachment: Optional[Attachment] = None

    def __getstate__(self) -> Dict[str, Any]:
        """A copy has the history, and is tied to no model."""
        return {**vars(self), "_attachment": None, "_binding": Binding()}

    # The hooks, in their order

    def start(
        self,
        model: Any,
        optimizer: Any,
        scaler: Any = None,
        *,
        process_group: Any = None,
        log_dir: Folder = None,
        module: Optional[torch.nn.Module] = None,
        weight_copies: Callable[[], Iterable[torch.Tensor]] = tuple,
    ) -> None:
        """
        Checks the block against the model, and takes charge of the optimizer until `finish`.

        Where `model` is only named parameters, `module` gives the buffers. `weight_copies` lists
        any other tensors in which an engine keeps the weights, so that a snapshot has them.
        """
        self._detach()
        self.log_dir = self.log_dir if log_dir is None else Path(log_dir)
        self.bind(model, optimizer, process_group)
        module = model if isinstance(model, torch.nn.Module) else module
        trained = Trained(module, optimizers.as_list(optimizer), scaler, weight_copies)
        self._attachment = Attachment(trained, self._stepping.rate)
        self._observed.clear()
        if self._binding.has_unknown_peers and peers.rank() == 0 and self.log_dir is not None:
            self._recorder.reserve(self.log_dir)  # Every rank logs. The others go to subfolders.

    def resume(self, state: Optional[Dict[str, Any]], steps: Optional[int] = None) -> None:
        """
        Goes on from a checkpoint. `state` is our `state_dict()` in it, from any block, or `None`
        if it has none. `steps` is the framework's own count, where 0 means a new run.
        """
        if state is not None:
            states.check_version(state, "gradient clipping")
        saved = states.loads((state or {}).get("recorder", "{}"))
        is_taken = self.clipper.bookkeeping.is_taken
        adopted = adopt(self.clipper, self._unused_state if state is None else state["clipper"])
        self.clipper.bookkeeping.is_taken = is_taken
        self._stepping.load(saved.pop("stepping", {}))
        self._recorder.start_again(saved)
        self._rules_without_history, self._unwritten = adopted.new, None
        if state is None and steps != 0:
            self.clipper.completed_steps = steps or 0
            resuming.warn_of_empty_history()
        elif not adopted.is_exact or saved.get("block", repr(self.clipper)) != repr(self.clipper):
            resuming.warn_of_changed_block(self.clipper, adopted)
        if state is not None and (steps or 0) > self.clipper.completed_steps:
            resuming.warn_of_old_state(self.clipper.completed_steps)
            self.clipper.completed_steps = steps or 0

    def observe(self, loss: Any = None, batch: Any = None) -> None:
        """Takes a batch, or its unscaled loss as it is backpropagated. The losses are added up."""
        if loss is not None:
            self._observed.add_loss(loss)
            if self._attachment is not None:
                self._attachment.watchdog.note_batch()
        if batch is not None and self.clipper.run_settings.log_examples:
            self._observed.add_batch(batch)

    @outside_compile
    def before_step(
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
        """Clips. The optimizer's step and `after_step` must follow. `log` has more keys to log."""
        self.after_step()
        if self._attachment is None or not self._attachment.is_for(optimizer):
            self.start(model, optimizer, scaler, process_group=process_group)
        assert self._attachment is not None
        watchdog = self._attachment.watchdog
        was_written = watchdog.note_step(scaler)
        if not self._recorder.is_open:  # The report's advice depends on it.
            log = {**(log or {}), "optimizer_kind": optimizers.kind_of_all(optimizer)}
        with runner.called_by(self.clipper, Caller("a pipeline", self._stepping.meter)):
            result = self._clip(model, optimizer, scaler, loss, loss_scale, process_group, log)
        ceiling = self.clipper.run_settings.max_learning_rate or math.inf
        asked = optimizers.highest_learning_rate(optimizer)
        self._stepping.before(result, self._attachment.trained, scaler, asked, ceiling)
        if was_written and "norm_before_grad_norm" not in (log or {}):
            watchdog.note_written_norm(result.norm)
        return result

    @outside_compile
    def after_step(self) -> Optional[ClipResult]:
        """Ends the step, taken or skipped, and returns its result. A second call does nothing."""
        if self._unwritten is None:
            return None
        result, more, is_spike = self._unwritten
        self.last_result = result = self._stepping.after(result)
        update = {key: getattr(result, key) for key in ("update_ratio", "learning_rate_factor")}
        self._unwritten = result, {**more, **update}, is_spike
        self._write_line()
        return self.last_result

    def finish(self, error: Optional[BaseException] = None, summary: Optional[dict] = None) -> None:
        """Tells `clip-report` that the run is over, and why, and lets go of the optimizer."""
        self._end_files(error, summary)
        self._detach()

    def close(self, error: Optional[BaseException] = None, summary: Optional[dict] = None) -> None:
        """`finish`, for good: the framework is left as it was before the adapter."""
        self.finish(error, summary)
        self.patches.remove()

    # At any time between steps

    def state_dict(self) -> Dict[str, Any]:
        self._write_line()
        recorder = {
            **self._recorder.save(),
            "block": repr(self.clipper),
            "stepping": self._stepping.save(),
        }
        return {
            "format_version": states.FORMAT_VERSION,
            "clipper": self.clipper.state_dict(),
            "recorder": states.dumps(recorder, "The recorder"),
        }

    def snapshot(self) -> Snapshot:
        """Copies the weights, the buffers and the state of optimizer, scaler and rules."""
        if self._attachment is None:
            raise RuntimeError("Pipeline.snapshot() needs a run. Call start() first.")
        return Snapshot([self._attachment.trained], [self.clipper])

    def restore(self, snapshot: Snapshot) -> None:
        """Puts a snapshot back in place. The rates, the count of steps and the log go on."""
        snapshot.restore()

    def take_metrics(self) -> Dict[str, float]:
        """The figures of the steps since the last call, for a framework's loggers."""
        interval, self._interval = self._interval, Tally()
        return {f"gradient_clipping/{key}": value for key, value in interval.metrics().items()}

    @contextmanager
    def closing_on_error(self) -> Iterator[None]:
        """Leaves any error for `clip-report`. The caller may catch it, and train on."""
        try:
            yield
        except BaseException as error:
            self._end_files(error, None)
            raise

    # For a loop that does not say when a step has ended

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
        """Clips, and logs the step at once."""
        if self._attachment is not None:
            self._attachment.watchdog.note_step(scaler)
        with runner.called_by(self.clipper, self._clip_caller):
            result = self._clip(model, optimizer, scaler, loss, loss_scale, process_group, log)
        self._write_line()
        return result

    def bind(self, model: Any, optimizer: Any, process_group: Any = None) -> FinalNames:
        """Checks the block against a module or its named parameters. Returns what is clipped."""
        self._binding.update(self.clipper, model, optimizer, process_group)
        return self._binding.parameters

    def replace_clipper(self, clipper: GradientClipper) -> None:
        """Another rule takes over from the next step."""
        self.clipper = clipper

    def join_run(self, steps: int) -> None:
        """`resume(None, steps)`, unless the pipeline has a count of its own."""
        if steps and not self.clipper.completed_steps:
            self.resume(None, steps)

    def load_state_dict(self, state_dict: Dict[str, Any]) -> None:
        states.check_version(state_dict, "gradient clipping")
        self.resume(state_dict)

    def mend_after_skip(self, model: Any) -> None:
        """Repairs batch-norm statistics. A pipeline that was given the module does so itself."""
        self._statistics.repair(model, self.clipper.completed_steps)

    # One step

    def _clip(
        self,
        model: Any,
        optimizer: Any,
        scaler: Any,
        loss: Any,
        loss_scale: float,
        process_group: Any,
        log: Optional[Dict[str, Any]],
    ) -> ClipResult:
        parameters = self.bind(model, optimizer, process_group)
        self._begin_step()
        where = {"loss_scale": loss_scale, "process_group": self._binding.process_group}
        more = {"learning_rate": optimizers.highest_learning_rate(optimizer), **(log or {})}
        observed = self._observed.take_losses()
        try:
            loss = observed if loss is None else loss
            result = self.clipper(parameters, optimizer, scaler, loss=loss, **where)
        except NonFiniteGradientError as error:
            if error.result is not None:
                self._note_result(error.result, more)
                self._write_line()
            raise
        self._binding.check_replicas_stay_alike(self.clipper)
        module = self._attachment.trained.module if self._attachment else model
        if result.skipped or result.nonfinite_batches:
            self.mend_after_skip(module)
        else:
            self._statistics.keep(module)
        if result.norm_after is None and not result.skipped:  # A clamp leaves it unknown.
            after = Step(parameters, optimizer, **where).total_norm(self.clipper.norm_type)
            result = replace(result, norm_after=after)
        self._note_result(result, more)
        return result

    def _begin_step(self) -> None:
        """Does what must wait for the first step, when all processes are known to be there."""
        steps = self.clipper.completed_steps
        folder = self.log_dir if self._binding.is_first_rank else None
        if self._rules_without_history:
            run = self._recorder.readable_run(folder) if folder else None
            norms = self._binding.from_each_peer(healthy_norms(run, steps) if run else [])
            resuming.start_from_norms(self._rules_without_history, max(norms, key=len))
            self._rules_without_history = []
        if folder is not None and not self._recorder.is_open:
            self.log_dir = self._recorder.open(
                folder, steps, self.clipper.to_config(), peers.rank()
            )

    def _note_result(self, result: ClipResult, more: Dict[str, Any]) -> None:
        self.last_result = result
        ratio, is_spike = self._recorder.compare_with_usual(result)
        self._unwritten = result, more, is_spike
        if is_spike and self.clipper.run_settings.log_examples:
            by_rank = self._binding.from_each_peer(self._observed.examples())
            found = [example for each in by_rank for example in each]
            self._recorder.write_examples(self.clipper.completed_steps, ratio, found)
        self._observed.clear()

    def _write_line(self) -> None:
        if self._unwritten is not None:
            (result, more, is_spike), self._unwritten = self._unwritten, None
            self._interval.add(result)
            self._recorder.write(self.clipper.completed_steps, result, is_spike, more)

    def _end_files(self, error: Optional[BaseException], summary: Optional[dict]) -> None:
        """Another step would open them again."""
        self._write_line()
        if self.log_dir is not None and self._binding.is_first_rank:
            self._recorder.write_ending(self.log_dir, error, summary or {"finished": True})
        self._recorder.close()

    def _detach(self) -> None:
        if self._attachment is not None:
            self._attachment.remove()
        self._attachment = None
        self._stepping.let_go()
        self._binding.let_go()
        self._statistics.watch(None)


class RateSearch(Pipeline):
    """For a sweep of the rate, which must see what each rate does. So it only clips."""

    _clip_caller = RATE_SEARCH

    def before_step(self, *args: Any, **kwargs: Any) -> ClipResult:
        return self.clip(*args, **kwargs)
