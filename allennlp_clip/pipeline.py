"""The life of a run. Each framework translates its own hooks into the ones here."""

import math
import os
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Dict, Iterator, List, Mapping, Optional, Union

import torch

from allennlp_clip.clipping import runner
from allennlp_clip.clipping.callers import CLIP_LOOP, RATE_SEARCH, Caller
from allennlp_clip.clipping.skips import NonFiniteGradientError
from allennlp_clip.gradients import buffers
from allennlp_clip.gradients.optim import amp, optimizers
from allennlp_clip.gradients.optim.parameters import FinalNames
from allennlp_clip.gradients.ranks import peers
from allennlp_clip.gradients.step import Step
from allennlp_clip.gradients.tensors.compat import outside_compile
from allennlp_clip.guard.checkpoints import GoodCheckpoints
from allennlp_clip.guard.guard import DivergenceError, Guard
from allennlp_clip.loop import resuming
from allennlp_clip.loop.adoption import adopt
from allennlp_clip.loop.batches import Describe, Observed
from allennlp_clip.loop.binding import Binding
from allennlp_clip.loop.hooks import Attachment
from allennlp_clip.loop.journal import Journal
from allennlp_clip.loop.rate_control import Stepping
from allennlp_clip.patching import Patches
from allennlp_clip.results import ClipResult
from allennlp_clip.rule_api.base import GradientClipper
from allennlp_clip.saving import encoding
from allennlp_clip.saving.snapshot import Snapshot, Trained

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
        self._journal = Journal(self.clipper.run_settings.log_parts_every)
        self._guard = Guard(self.clipper.run_settings)
        self._observed = Observed(describe_batch)
        self._statistics = buffers.RunningStatistics()
        self._rules_without_history: List[GradientClipper] = []
        self._is_scaled = False
        self._last_asked: Optional[float] = None
        self._stepping = Stepping()
        self._binding = Binding()
        self._attachment: Optional[Attachment] = None

    def __getstate__(self) -> Dict[str, Any]:
        """A copy has the history, and is tied to no model."""
        self._rate_asked()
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
        engine: Any = None,
    ) -> None:
        """
        Checks the block against the model, and takes charge of the optimizer until `finish`.

        Where `model` is only named parameters, `module` gives the buffers. Where the weights are
        not only in the module, `engine.weights()` lists them for a snapshot, and
        `engine.weights_written()` is called after they have been put back.
        """
        self._detach()
        self.log_dir = self.log_dir if log_dir is None else Path(log_dir)
        self.bind(model, optimizer, process_group)
        module = model if isinstance(model, torch.nn.Module) else module
        trained = Trained(module, optimizers.as_list(optimizer), scaler, engine)
        self._attachment = Attachment(trained, self.clipper, self._stepping.rate)
        self._observed.clear()
        if self._binding.has_unknown_peers and peers.rank() == 0 and self.log_dir is not None:
            self._journal.recorder.reserve(
                self.log_dir
            )  # Every rank logs. The others go to subfolders.

    def resume(self, state: Optional[Dict[str, Any]], steps: Optional[int] = None) -> None:
        """
        Goes on from a checkpoint. `state` is our `state_dict()` in it, from any block, or `None`
        if it has none. `steps` is the framework's own count, where 0 means a new run.
        """
        if state is not None:
            encoding.check_version(state, "gradient clipping")
        saved = encoding.loads((state or {}).get("recorder", "{}"))
        is_taken = self.clipper.bookkeeping.is_taken
        adopted = adopt(self.clipper, self._unused_state if state is None else state["clipper"])
        self.clipper.bookkeeping.is_taken = is_taken
        self._guard = Guard(self.clipper.run_settings, saved.pop("guard", None))
        place = saved.pop("place", [0, 0 if state is None and not steps else None])
        self._observed.epoch, self._observed.batches_before = place
        stepping = saved.pop("stepping", {})
        has_ceiling = self._guard.recovery.ceiling < math.inf
        if not (has_ceiling or "max_learning_rate=" in saved.get("block", "")):
            stepping.pop("highest_rate", None)  # The release a027601 kept it all the same.
        self._stepping.load(stepping, self._rate_asked())
        if self._attachment is not None:
            self._attachment.member.snapshots = None  # They are of other weights.
        self._journal.waiting = None
        self._journal.recorder.start_again(saved)
        self._rules_without_history = adopted.new
        if state is None and steps != 0:
            self.clipper.completed_steps = steps or 0
            resuming.warn_of_empty_history()
        elif not adopted.is_exact or saved.get("block", repr(self.clipper)) != repr(self.clipper):
            resuming.warn_of_changed_block(self.clipper, adopted)
        if state is not None and (steps or 0) > self.clipper.completed_steps:
            resuming.warn_of_old_state(self.clipper.completed_steps)
            self.clipper.completed_steps = steps or 0

    def observe(self, loss: Any = None, batch: Any = None, metric: Any = None) -> None:
        """
        Takes a batch, or its unscaled loss as it is backpropagated. The losses are added up.
        `metric` is the figure that `divergence_metric` names, whenever there is a new one.
        """
        if metric is not None:
            self._guard.note_metric(metric)
        if loss is not None:
            self._observed.add_loss(loss)
            if self._attachment is not None:
                self._attachment.watchdog.note_batch()
        if batch is not None:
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
        if self._journal.waiting is not None:
            self.after_step()
        if self._attachment is None or not self._attachment.is_for(optimizer):
            self.start(model, optimizer, scaler, process_group=process_group)
        assert self._attachment is not None
        attachment, recovery = self._attachment, self._guard.recovery
        was_written = attachment.watchdog.note_step(scaler)
        asked = optimizers.highest_learning_rate(optimizer)
        log = {"learning_rate": asked, **(log or {})}
        if not self._journal.recorder.is_open:  # The report's advice depends on it.
            log["optimizer_kind"] = optimizers.kind_of_all(optimizer)
        caller, steps = Caller("a pipeline", self._stepping.meter), self.clipper.completed_steps
        if self.clipper.run_settings.on_divergence == "rollback":
            self.bind(model, optimizer, process_group)
            recovery.begin(attachment.member, steps, self._binding.from_each_peer)
            rates = asked or 0.0, self._stepping.rate.highest
            caller = caller._replace(sits_out=partial(recovery.sits_out, steps + 1, *rates))
        with runner.called_by(self.clipper, caller):
            result = self._clip(model, optimizer, scaler, loss, loss_scale, process_group, log)
        ceiling = min(self.clipper.run_settings.max_learning_rate or math.inf, recovery.ceiling)
        self._stepping.before(result, attachment.trained, asked, ceiling)
        if was_written and "norm_before_grad_norm" not in log:
            attachment.watchdog.note_written_norm(result.norm)
        return result

    @outside_compile
    def after_step(self) -> Optional[ClipResult]:
        """
        Ends the step, taken or skipped, and returns its result. A second call does nothing.
        Here the run may be rolled back, or stopped with `DivergenceError`.
        """
        if self._journal.waiting is None or self._attachment is None:
            return None
        result = self._stepping.after(self._journal.waiting.result, self._attachment.trained)
        factor = result.learning_rate_factor
        self._journal.amend(
            result,
            update_ratio=result.update_ratio,
            learning_rate_factor=factor,
            learning_rate_in_force=None if result.skipped else self._stepping.rate.in_force,
        )
        return self._end_step(result)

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
        self._journal.write()
        recorder = {
            **self._journal.recorder.save(),
            "block": repr(self.clipper),
            "stepping": self._stepping.save(self._rate_asked()),
            "place": [self._observed.epoch, self._observed.batches_before],
            "guard": self._guard.save(),
        }
        return {
            "format_version": encoding.FORMAT_VERSION,
            "clipper": self.clipper.state_dict(),
            "recorder": encoding.dumps(recorder, "The recorder"),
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
        return self._journal.take_metrics()

    def observe_figures(self, figures: Mapping[str, Any], are_all: bool = False) -> None:
        """Takes a framework's figures by name. `are_all` says that it has no others to give."""
        self._guard.note_figures(figures, are_all)

    def note_checkpoint(self, path: Any) -> None:
        """Call it before the framework writes one, so that the last good one can be kept."""
        if self.clipper.run_settings.on_divergence == "ignore":
            return
        if self._binding.has_finite_weights_here():  # The last step may have been the fatal one.
            self._guard.checkpoints.add(self.clipper.completed_steps, path)
        else:
            self._guard.checkpoints.is_in_doubt = True

    @property
    def good_checkpoints(self) -> GoodCheckpoints:
        """Those of `note_checkpoint` that must not be removed or overwritten yet."""
        return self._guard.checkpoints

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
        """Clips, and logs the step at once. It can neither lower the rate nor roll back."""
        if self._attachment is not None:
            self._attachment.watchdog.note_step(scaler)
        log = {"learning_rate": optimizers.highest_learning_rate(optimizer), **(log or {})}
        with runner.called_by(self.clipper, self._clip_caller):
            result = self._clip(model, optimizer, scaler, loss, loss_scale, process_group, log)
        self._end_step(result)
        return result

    def bind(self, model: Any, optimizer: Any, process_group: Any = None) -> FinalNames:
        """Checks the block against a module or its named parameters. Returns what is clipped."""
        self._binding.update(self.clipper, model, optimizer, process_group)
        return self._binding.parameters

    def replace_clipper(self, clipper: GradientClipper) -> None:
        """Another rule takes over from the next step."""
        if clipper is not self.clipper:
            self.clipper, self._guard = clipper, Guard(clipper.run_settings, self._guard.save())
            if self._attachment is not None:
                self._attachment.member.clipper = clipper

    def join_run(self, steps: int) -> None:
        """`resume(None, steps)`, unless the pipeline has a count of its own."""
        if steps and not self.clipper.completed_steps:
            self.resume(None, steps)

    def load_state_dict(self, state_dict: Dict[str, Any]) -> None:
        encoding.check_version(state_dict, "gradient clipping")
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
        log: Dict[str, Any],
    ) -> ClipResult:
        parameters = self.bind(model, optimizer, process_group)
        self._begin_step()
        where = {"loss_scale": loss_scale, "process_group": self._binding.process_group}
        observed = self._observed.take_losses()
        try:
            loss = observed if loss is None else loss
            result = self.clipper(parameters, optimizer, scaler, loss=loss, **where)
        except NonFiniteGradientError as error:
            if error.result is not None:
                self._note_result(error.result, log)
                self._journal.write()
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
        self._is_scaled = amp.is_enabled(scaler) or loss_scale != 1
        self._note_result(result, log)
        return result

    def _begin_step(self) -> None:
        """Does what must wait for the first step, when all processes are known to be there."""
        recorder, steps = self._journal.recorder, self.clipper.completed_steps
        folder = self.log_dir if self._binding.is_first_rank else None
        must_open = folder is not None and not recorder.is_open
        if folder is not None and must_open:
            self.log_dir = folder = recorder.take_folder(folder, peers.rank())
        if self._rules_without_history:
            norms = self._journal.healthy_norms(folder, steps, self._binding)
            resuming.start_from_norms(self._rules_without_history, norms)
            self._rules_without_history = []
        if folder is not None and must_open:
            recorder.open(folder, steps, self.clipper.to_config())

    def _note_result(self, result: ClipResult, more: Dict[str, Any]) -> None:
        self.last_result = result
        self._journal.add(self.clipper, result, more, self._observed, self._binding)

    def _end_step(self, result: ClipResult) -> ClipResult:
        """Shows the step to the guard, and writes its line whatever the guard does."""
        assert self._journal.waiting is not None
        step, rate = self.clipper.completed_steps, self._journal.waiting.more["learning_rate"]
        rate = rate if isinstance(rate, float) else None  # The caller may log anything there.
        self.last_result, metric = result, self._guard.take_metric(self._binding)
        if metric is not None:
            self._journal.amend(result, metric=metric)
        try:
            rollback = self._guard.after_step(
                step, result, metric, rate, self._is_scaled, self._binding
            )
            if rollback is not None:
                self.last_result = result = replace(result, rollback=rollback)
                self._journal.amend(result, rollback=rollback._asdict())
                self._stepping.forget_update()
        except DivergenceError as error:
            self._journal.amend(result, diverged_since=error.step)
            raise
        finally:
            self._journal.write()
        return result

    def _end_files(self, error: Optional[BaseException], summary: Optional[dict]) -> None:
        """Another step would open them again."""
        self._journal.write()
        if self.log_dir is not None and self._binding.is_first_rank:
            self._journal.recorder.write_ending(self.log_dir, error, summary or {"finished": True})
        self._journal.recorder.close()

    def _rate_asked(self) -> Optional[float]:
        """The optimizer's as it now is, which a scheduler may have changed since the last step."""
        if self._attachment is not None:
            self._last_asked = optimizers.highest_learning_rate(self._attachment.trained.optimizers)
        return self._last_asked

    def _detach(self) -> None:
        self._rate_asked()
        if self._attachment is not None:
            self._attachment.remove()
        self._attachment = None
        self._guard.recovery.let_go()
        self._stepping.let_go()
        self._binding.let_go()
        self._statistics.watch(None)


class RateSearch(Pipeline):
    """For a sweep of the rate, which must see what each rate does. So it only clips."""

    _clip_caller = RATE_SEARCH

    def before_step(self, *args: Any, **kwargs: Any) -> ClipResult:
        return self.clip(*args, **kwargs)

    def _end_step(self, result: ClipResult) -> ClipResult:
        self._journal.write()  # It is meant to diverge, so nothing guards it.
        return result
