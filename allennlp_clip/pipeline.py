"""The life of a run. Each framework translates its own hooks into the ones here."""

import math
import os
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, Callable, Dict, Generator, Iterator, List, Mapping, Optional, Union

import torch

from allennlp_clip.callbacks.batch_norm import RunningStatistics
from allennlp_clip.callbacks.batches import Batches, Describe
from allennlp_clip.callbacks.guard.checkpoints import GoodCheckpoints
from allennlp_clip.callbacks.guard.guard import Guard
from allennlp_clip.callbacks.hooks import Hooks
from allennlp_clip.callbacks.inside.probes import Probes
from allennlp_clip.callbacks.metrics import Tally
from allennlp_clip.callbacks.rate_control import RateControl
from allennlp_clip.diagnosis.verdict import healthy_norms
from allennlp_clip.gradients.optim import amp
from allennlp_clip.gradients.optim.rates import Rates, finds_its_own_rate
from allennlp_clip.gradients.ranks import peers
from allennlp_clip.gradients.setup import ModelSetup
from allennlp_clip.gradients.tensors.compat import outside_compile
from allennlp_clip.patching import Patches
from allennlp_clip.record import SAT_OUT, StepRecord
from allennlp_clip.registry import ConfigurationError
from allennlp_clip.results import ClipResult
from allennlp_clip.rules.base import GradientClipper
from allennlp_clip.rules.config.run_settings import RunSettings
from allennlp_clip.rules.running import ranks, resuming, runner
from allennlp_clip.rules.running.callers import CLIP_LOOP, RATE_SEARCH, Caller
from allennlp_clip.rules.running.skips import NonFiniteGradientError
from allennlp_clip.storage import schema
from allennlp_clip.storage.log.lines import finite, loggable
from allennlp_clip.storage.log.recorder import Recorder
from allennlp_clip.storage.snapshots.averages import check_averages
from allennlp_clip.storage.snapshots.snapshot import Snapshot
from allennlp_clip.storage.snapshots.trained import Trained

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
        after a spike or a skip, under `log_examples`. A list of strings describes itself.
    """

    _caller = CLIP_LOOP

    def __init__(
        self, block: Block, log_dir: Folder = None, describe_batch: Optional[Describe] = None
    ) -> None:
        self.clipper = GradientClipper.from_config(block)
        self.log_dir = None if log_dir is None else Path(log_dir)
        self.last_result: Optional[ClipResult] = None
        self.patches = Patches()
        """An adapter adds its changes to the framework here, and `close` removes them."""
        self.framework: Optional[str] = None
        """An adapter names its own here, so that the report can advise in its terms."""
        self._unused_state = self.clipper.state_dict()
        self._rules_without_history: List[GradientClipper] = []
        self._batches, self._statistics = Batches(describe_batch), RunningStatistics()
        self._recorder = Recorder(self.clipper.run_settings.log_parts_every)
        self._rate, self._guard, self._metrics = RateControl(), self._new_guard(None), Tally()
        self._ranks, self._probes, self._rates = peers.Ranks(), Probes(), Rates()
        self._setup: Optional[ModelSetup] = None
        self._hooks: Optional[Hooks] = None
        self._open_step: Optional[Generator[None, None, None]] = None

    def __getstate__(self) -> Dict[str, Any]:
        """A copy has the history, and is tied to no model."""
        self._rate.save(self._trained)
        untied = dict.fromkeys(["_setup", "_hooks", "_open_step"])
        return {**vars(self), **untied, "_ranks": peers.Ranks(), "_rates": Rates()}

    def step(
        self,
        record: StepRecord,
        model: Any,
        clip: Callable[[], ClipResult],
        trained: Optional[Trained] = None,
    ) -> Generator[None, None, None]:
        """
        The whole order of a step, which pauses for the optimizer. An adapter runs the first half
        through `before_step`, and the second through `after_step`. A loop that never says when a
        step has ended runs both at once, without `trained`. A bare call is `clip` alone.
        """
        self.open_files()
        self._probes.before_clipping()
        self._clip_into(record, clip)
        try:
            self._probes.after_clipping(record, self._ranks)
            self._statistics.check(model, record)
            self._note_batches(record)
            if trained is not None:
                ceiling = self.clipper.run_settings.max_learning_rate or math.inf
                self._rate.lower(record, trained, self._rates, min(ceiling, self._guard.ceiling))
            yield  # The optimizer steps.
            if trained is not None:
                self._rate.measure(record, trained)
                self._probes.after_the_optimizer(record, self._ranks)
            self._guard.judge(record, self._ranks, self._has_finite_weights)
            if record.result.rollback is not None:
                self._rate.forget_update()
        finally:
            self._write(record)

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
        averages: Any = None,
    ) -> None:
        """
        Checks the block against the model, and takes charge of the optimizer until `finish`.

        Where `model` is only named parameters, `module` gives the buffers. Where the weights are
        not only in the module, `engine.weights()` lists them for a snapshot, and
        `engine.weights_written()` is called after they have been put back. `averages` are the
        averages of the weights that a roll-back takes back too, such as an `AveragedModel`.
        """
        check_averages(averages)
        self._detach()
        self.log_dir = self.log_dir if log_dir is None else Path(log_dir)
        setup = self.bind(model, optimizer, process_group)
        module = model if isinstance(model, torch.nn.Module) else module
        trained = Trained(module, setup.optimizers, scaler, engine, averages)
        self._hooks = Hooks(trained, self._rate.rate)
        self._guard.watch(self._hooks.trained, self.clipper)
        self._look_inside()
        self._batches.clear()
        if setup.ranks.has_unknown_peers and peers.rank() == 0 and self.log_dir is not None:
            self._recorder.reserve(self.log_dir)  # Every rank logs. The others go to subfolders.

    def resume(self, state: Optional[Dict[str, Any]], steps: Optional[int] = None) -> None:
        """
        Goes on from a checkpoint. `state` is our `state_dict()` in it, from any block, or `None`
        if it has none. `steps` is the framework's own count, where 0 means a new run.
        """
        saved = schema.RunState(place=schema.PlaceState(0, 0 if steps == 0 else None))
        saved = saved if state is None else schema.read_run(state)
        self._end_open_step()
        is_taken, self._rules_without_history = self.clipper.bookkeeping.is_taken, []
        if state is None:
            resuming.resume_without_state(self.clipper, self._unused_state, steps)
        else:
            new = resuming.resume(self.clipper, state["clipper"], saved.block, steps)
            self._rules_without_history = new
        self.clipper.bookkeeping.is_taken = is_taken
        self._batches.place = saved.place
        self._rate.load(saved.rate, self._trained)
        self._replace_guard(saved.guard)
        self._recorder.start_again(saved.log)

    def observe(self, loss: Any = None, batch: Any = None, metric: Any = None) -> None:
        """
        Takes a batch, or its unscaled loss as it is backpropagated. The losses are added up.
        `metric` is the figure that `divergence_metric` names, whenever there is a new one.
        """
        if metric is not None:
            self._guard.note_metric(metric)
        if loss is not None:
            self._batches.add_loss(loss)
            if self._hooks is not None:
                self._hooks.watchdog.note_batch()
        if batch is not None:
            self._batches.add_batch(batch, with_text=self.clipper.run_settings.log_examples)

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
        setup = self.bind(model, optimizer, process_group)
        if self._hooks is None or not self._hooks.are_on(setup.optimizers):
            self.start(model, optimizer, scaler, process_group=process_group)
            setup = self.bind(model, optimizer, process_group)
        assert self._hooks is not None
        trained, watchdog = self._hooks.trained, self._hooks.watchdog
        was_written = watchdog.note_step(scaler)
        record = self._new_record(setup, scaler, loss_scale, log)
        if not self._recorder.is_open:  # The report's advice depends on it.
            record.more.update(optimizer_kind=setup.optimizers.kind(), framework=self.framework)
            if any(finds_its_own_rate(group) for _, group in setup.optimizers.groups()):
                record.more["finds_its_own_rate"] = True
        sits_out = self._guard.before_step(record, setup.ranks, self._rate.rate.highest)
        caller = Caller(
            "a pipeline", meter=self._rate.meter, setup=setup, rates=self._rates, sits_out=sits_out
        )
        clip = partial(self._call_clipper, caller, setup, optimizer, scaler, loss, loss_scale)
        step = self.step(record, trained.module, clip, trained)
        next(step)
        self._open_step = step
        if was_written and "norm_before_grad_norm" not in record.more:
            watchdog.note_written_norm(record.result.norm)
        return record.result

    @outside_compile
    def after_step(self) -> Optional[ClipResult]:
        """
        Ends the step, taken or skipped, and returns its result. A second call does nothing.
        Here the run may be rolled back, or stopped with `DivergenceError`.
        """
        step, self._open_step = self._open_step, None
        if step is None:
            return None
        next(step, None)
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
        self._end_open_step()
        run = schema.RunState(
            repr(self.clipper),
            self._recorder.save(),
            self._batches.place,
            self._rate.save(self._trained),
            self._guard.save(),
        )
        return schema.write_run(run, self.clipper.state_dict())

    def snapshot(self) -> Snapshot:
        """Copies the weights, the buffers and the state of optimizer, scaler and rules."""
        if self._trained is None:
            raise RuntimeError("Pipeline.snapshot() needs a run. Call start() first.")
        return Snapshot([self._trained], [self.clipper])

    def restore(self, snapshot: Snapshot) -> None:
        """Puts a snapshot back in place. The rates, the count of steps and the log go on."""
        snapshot.restore()

    def take_metrics(self) -> Dict[str, float]:
        """The figures of the steps since the last call, for a framework's loggers."""
        interval, self._metrics = self._metrics, Tally()
        return {f"gradient_clipping/{key}": value for key, value in interval.metrics().items()}

    def observe_figures(self, figures: Mapping[str, Any], are_all: bool = False) -> None:
        """Takes a framework's figures by name. `are_all` says that it has no others to give."""
        self._guard.note_figures(figures, are_all)

    def note_checkpoint(self, path: Any, keep_a_copy: Optional[Callable[[], None]] = None) -> None:
        """
        Call it before the framework writes a checkpoint, so that the last good one can be spared.

        If the good one is at `path`, it is about to be overwritten. Then `keep_a_copy` is called,
        and may copy it and tell `good_checkpoints.note_copy`.
        """
        if self.clipper.run_settings.on_divergence == "ignore":
            return
        step, skips = self.clipper.completed_steps, self.clipper.bookkeeping.skips
        is_finite = self._setup is None or self._setup.has_finite_weights_here()
        self._guard.judge_latest_checkpoint(step, skips.nonfinite_in_a_row, is_finite)
        if keep_a_copy is not None and self.good_checkpoints.step_of(path) is not None:
            keep_a_copy()
        if is_finite:
            self.good_checkpoints.add(step, path)
        else:  # The last step was the fatal one.
            self.good_checkpoints.forget(path)

    @property
    def good_checkpoints(self) -> GoodCheckpoints:
        """Says which checkpoint of `note_checkpoint` must not be removed or overwritten yet."""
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
        setup = self.bind(model, optimizer, process_group)
        if self._hooks is not None:
            self._hooks.watchdog.note_step(scaler)
        record = self._new_record(setup, scaler, loss_scale, log)
        caller = self._caller._replace(setup=setup, rates=self._rates)
        clip = partial(self._call_clipper, caller, setup, optimizer, scaler, loss, loss_scale)
        list(self.step(record, self._trained.module if self._trained else model, clip))
        return record.result

    def bind(self, model: Any, optimizer: Any, process_group: Any = None) -> ModelSetup:
        """Checks the block against a module or its named parameters, whenever they change."""
        if self._setup is None or not self._setup.fits(model, optimizer, process_group):
            setup = ModelSetup(model, optimizer, process_group)
            runner.prepare(self.clipper, setup.layout)
            ranks.check_peers(self.clipper, setup)
            self._setup, self._ranks = setup, setup.ranks
        return self._setup

    def replace_clipper(self, clipper: GradientClipper) -> None:
        """Another rule takes over from the next step."""
        if clipper is not self.clipper:
            self.clipper, self._setup = clipper, None
            self._replace_guard(self._guard.save())
            self._look_inside()

    def join_run(self, steps: int) -> None:
        """`resume(None, steps)`, unless the pipeline has a count of its own."""
        if steps and not self.clipper.completed_steps:
            self.resume(None, steps)

    def load_state_dict(self, state_dict: Dict[str, Any]) -> None:
        self.resume(state_dict or {})

    def mend_after_skip(self, model: Any) -> None:
        """Repairs batch-norm statistics. A pipeline that was given the module does so itself."""
        self._statistics.repair(model, self.clipper.completed_steps)

    # The parts of a step

    def open_files(self) -> None:
        """Does what must wait for the first step, when all processes are known to be there."""
        recorder, steps = self._recorder, self.clipper.completed_steps
        folder = self.log_dir if self._ranks.is_first else None
        if folder is not None and not recorder.is_open:
            self.log_dir = folder = recorder.take_folder(folder, peers.rank())
        if self._rules_without_history:
            run = recorder.readable_run(folder) if folder else None
            norms = max(self._ranks.from_each(healthy_norms(run, steps) if run else []), key=len)
            resuming.start_from_norms(self._rules_without_history, norms)
            self._rules_without_history = []
        if folder is not None and not recorder.is_open:
            recorder.open(folder, steps, self.clipper.to_config())

    def _new_record(self, setup: ModelSetup, scaler: Any, scale: float, log: Any) -> StepRecord:
        self._rates = setup.optimizers.rates()
        is_scaled = amp.is_enabled(scaler) or scale != 1
        return StepRecord(self._rates.highest, is_scaled, dict(log or {}))

    def _call_clipper(
        self,
        caller: Caller,
        setup: ModelSetup,
        optimizer: Any,
        scaler: Any,
        loss: Any,
        scale: float,
    ) -> ClipResult:
        observed = self._batches.take_losses()
        result = runner.call_for(
            caller,
            self.clipper,
            setup.parameters,
            optimizer,
            scaler,
            loss=observed if loss is None else loss,
            loss_scale=scale,
            process_group=setup.process_group,
        )
        ranks.check_replicas_stay_alike(self.clipper, setup)
        return result

    def _clip_into(self, record: StepRecord, clip: Callable[[], ClipResult]) -> None:
        """A step that ends the run is logged too."""
        try:
            record.result, record.step = clip(), self.clipper.completed_steps
        except NonFiniteGradientError as error:
            if error.result is not None:
                record.result, record.step = error.result, self.clipper.completed_steps
                self._note_batches(record)
                self._write(record)
            raise
        record.nonfinite_in_a_row = self.clipper.bookkeeping.skips.nonfinite_in_a_row
        self.last_result = record.result

    def _note_batches(self, record: StepRecord) -> None:
        ratio, record.is_spike = self._recorder.compare_with_usual(record.result)
        found = []
        if record.is_spike and record.result.reason != SAT_OUT:
            own = self._batches.examples(with_text=self.clipper.run_settings.log_examples)
            found = self._ranks.from_each((peers.rank(), own))
        place = self._batches.end_step(loggable(record.more.get("epoch", 0)))
        self._recorder.write_examples({"step": record.step, "ratio": finite(ratio), **place}, found)

    def _has_finite_weights(self) -> bool:
        return not self._setup or all(self._ranks.from_each(self._setup.has_finite_weights_here()))

    def _write(self, record: StepRecord) -> None:
        self.last_result = record.result
        self._metrics.add(record.result)
        self._recorder.write(record)

    def _end_open_step(self) -> None:
        """Logs a step whose end has not been announced, as far as it is known."""
        step, self._open_step = self._open_step, None
        if step is not None:
            step.close()

    @property
    def _trained(self) -> Optional[Trained]:
        return self._hooks.trained if self._hooks else None

    def _look_inside(self) -> None:
        self._probes.close()
        self._probes, clipper = Probes(), self.clipper
        try:
            if self._trained is not None:
                steps = partial(getattr, clipper, "completed_steps")
                self._probes.watch(self._trained, self._ranks, clipper.run_settings, steps)
        except ConfigurationError:
            self._detach()  # So that another block can be attached.
            raise

    def _new_guard(self, saved: Optional[schema.GuardState]) -> Guard:
        return Guard(self.clipper.run_settings, saved)

    def _replace_guard(self, saved: Optional[schema.GuardState]) -> None:
        self._guard.let_go()
        self._guard = self._new_guard(saved)
        if self._trained is not None:
            self._guard.watch(self._trained, self.clipper)

    def _end_files(self, error: Optional[BaseException], summary: Optional[dict]) -> None:
        """Another step would open them again."""
        self._end_open_step()
        if self.log_dir is not None and self._ranks.is_first:
            self._recorder.write_ending(self.log_dir, error, summary or {"finished": True})
        self._recorder.close()

    def _detach(self) -> None:
        self._end_open_step()
        self._rate.let_go(self._trained)
        self._guard.let_go()
        self._statistics.watch(None)
        self._probes.close()
        self._probes = Probes()
        if self._hooks is not None:
            self._hooks.patches.remove()
        self._hooks, self._setup, self._rates = None, None, Rates()
        self._ranks = peers.Ranks(is_first=self._ranks.is_first)


class RateSearch(Pipeline):
    """For a sweep of the rate, which must see what each rate does. So it only clips."""

    _caller = RATE_SEARCH

    def before_step(self, *args: Any, **kwargs: Any) -> ClipResult:
        return self.clip(*args, **kwargs)

    def _look_inside(self) -> None:
        pass

    def _new_guard(self, saved: Optional[schema.GuardState]) -> Guard:
        return Guard(RunSettings(on_divergence="ignore"))  # It is meant to diverge.
