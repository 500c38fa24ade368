"""Runs a clipper and its callbacks through a run. Each framework's adapter calls the hooks here."""

import copy
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, Callable, Dict, Iterator, List, Mapping, Optional, Union

import torch

from allennlp_clip.callbacks.base import Callback
from allennlp_clip.callbacks.batch_norm import BatchNormRepair
from allennlp_clip.callbacks.batches import Describe
from allennlp_clip.callbacks.checks.runner import Checks
from allennlp_clip.callbacks.guard.checkpoints import GoodCheckpoints
from allennlp_clip.callbacks.guard.guard import Guard
from allennlp_clip.callbacks.inside.layers import LayerStatistics
from allennlp_clip.callbacks.inside.nonfinite import NanTracer
from allennlp_clip.callbacks.inside.qk_clip import QkClip
from allennlp_clip.callbacks.metrics import Metrics
from allennlp_clip.callbacks.rate_control import RateControl
from allennlp_clip.callbacks.step_logger import StepLogger
from allennlp_clip.callbacks.unscale_order import UnscaleOrder
from allennlp_clip.gradients.losses import BatchLosses
from allennlp_clip.gradients.optim import amp
from allennlp_clip.gradients.optim.optimizers import Optimizers
from allennlp_clip.gradients.optim.parameters import Model
from allennlp_clip.gradients.ranks.peers import Ranks
from allennlp_clip.gradients.ranks.stages import StageDirectory
from allennlp_clip.gradients.setup import ModelSetup
from allennlp_clip.gradients.step import PreparedParameters, StepGradients
from allennlp_clip.gradients.tensors.compat import outside_compile
from allennlp_clip.patching import Patches
from allennlp_clip.registry import ConfigurationError
from allennlp_clip.results import ClipResult, StepRecord
from allennlp_clip.rules.base import GradientClipper
from allennlp_clip.rules.config import blocks
from allennlp_clip.rules.running import refusals, resuming
from allennlp_clip.rules.running.skips import NonFiniteGradientError
from allennlp_clip.storage import schema
from allennlp_clip.storage.log.files import PathName
from allennlp_clip.storage.snapshots.averages import check_averages
from allennlp_clip.storage.snapshots.snapshot import Snapshot
from allennlp_clip.storage.snapshots.training_state import TrainingState

Block = Union[Dict[str, Any], str, GradientClipper]
Folder = Optional[PathName]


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
        self.module: Optional[torch.nn.Module] = None
        self.setup: Optional[ModelSetup] = None
        self.training: Optional[TrainingState] = None
        """The model, the optimizers and the scaler, between `start` and `finish`."""
        self.ranks = Ranks()
        self._stages = StageDirectory()
        self.logger = StepLogger(self, describe_batch)
        self.checks = Checks(self)
        self._metrics = Metrics()
        self._unscale_order = UnscaleOrder()
        self._batch_norm = BatchNormRepair(self)
        self._rate, self._guard = RateControl(self), Guard(self)
        self.callbacks = self._list_callbacks()
        self._initial_rule_state = self.clipper.state_dict()
        self._initial_states = copy.deepcopy(self._callback_states())
        self._losses = BatchLosses()
        self._open_step: Optional[StepRecord] = None
        self._is_running = False

    def _list_callbacks(self) -> Dict[str, Callback]:
        """Lists the block's callbacks in their order, by the names that they are saved under."""
        settings = self.clipper.run_settings
        callbacks: Dict[str, Callback] = {
            "log": self.logger,
            "metrics": self._metrics,
            "unscale_order": self._unscale_order,
            "checks": self.checks,
            "nan_tracer": NanTracer(self),
            "batch_norm": self._batch_norm,
            "rate": self._rate,
        }
        if settings.log_activations_every is not None:
            callbacks["layers"] = LayerStatistics(self, settings.log_activations_every)
        if settings.max_attention_logit is not None:
            callbacks["qk_clip"] = QkClip(self, settings.max_attention_logit)
        callbacks["guard"] = self._guard
        for callback in settings.callbacks:
            name = f"callbacks.{blocks.block_of(callback)['type']}"
            while name in callbacks:  # The block lists one type twice.
                name += "+"
            callbacks[name] = callback
        return callbacks

    @classmethod
    def without_callbacks(cls, block: Block) -> "Pipeline":
        """Returns a pipeline that only clips, as a search for the learning rate needs."""
        pipeline = cls(block)
        pipeline.callbacks = {}
        return pipeline

    def __getstate__(self) -> Dict[str, Any]:
        """Returns the state for a copy, which has the history and is tied to no model."""
        self._rate.state_dict()  # That reads the rate from the optimizer, which is left behind.
        untied = dict.fromkeys(["module", "setup", "training", "callbacks", "_open_step"])
        return {**vars(self), **untied, "ranks": Ranks(), "_is_running": False}

    def __setstate__(self, state: Dict[str, Any]) -> None:
        vars(self).update(state)
        self.callbacks = self._list_callbacks()

    # One whole step

    def run_until_optimizer(self, record: StepRecord, clip: Callable[[], ClipResult]) -> None:
        """Runs the first half of a step. The optimizer's own step and `after_step` follow."""
        self._is_running = True
        for callback in self.callbacks.values():
            callback.before_clipping(record)
        failure = self._clip_into(record, clip)
        for callback in self.callbacks.values():
            callback.before_optimizer_step(record)
        self._open_step = record
        if failure is not None:
            self._end_step()
            raise failure

    @outside_compile
    def after_step(self) -> Optional[ClipResult]:
        """
        Ends the step, taken or skipped, and returns its result. A second call does nothing.
        Here the run may be rolled back, or stopped with `DivergenceError`.
        """
        record, self._open_step = self._open_step, None
        if record is None:
            return None
        try:
            for callback in self.callbacks.values():
                callback.after_optimizer_step(record)
        finally:
            self._open_step = record
            self._end_step()
        if record.step == 1 and self.clipper.run_settings.callbacks:
            self.state_dict()  # A state that cannot be saved must not come to light hours later.
        return record.result

    def _end_step(self) -> None:
        """Logs the open step, if there is one, as far as it is known."""
        record, self._open_step = self._open_step, None
        if record is not None:
            self.last_result = record.result
            for callback in self.callbacks.values():
                callback.on_step_end(record)

    # The hooks that an adapter calls, in their order

    def start(
        self,
        model: Model,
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
        self._stop(None)
        self.log_dir = self.log_dir if log_dir is None else Path(log_dir)
        setup = self.bind(model, optimizer, process_group)
        self.module = model if isinstance(model, torch.nn.Module) else module
        self.training = TrainingState(self.module, setup.optimizers, scaler, engine, averages)
        self._losses = BatchLosses()
        self._is_running = True
        self._start_callbacks(list(self.callbacks.values()))

    def resume(self, state: Optional[Dict[str, Any]], steps: Optional[int] = None) -> None:
        """
        Goes on from a checkpoint. `state` is our `state_dict()` in it, from any block, or `None`
        if it has none. `steps` is the framework's own count, where 0 means a new run.
        """
        saved = schema.run_without_state(steps) if state is None else schema.read_run(state)
        self._end_step()
        is_in_use, new_rules = self.clipper.runner.is_in_use, []
        if state is None:
            resuming.resume_without_state(self.clipper, self._initial_rule_state, steps)
        else:
            new_rules = resuming.resume(self.clipper, state["clipper"], saved.block, steps)
        self.clipper.runner.is_in_use, self.logger.rules_without_history = is_in_use, new_rules
        states = {**copy.deepcopy(self._initial_states), **saved.callbacks}
        for name, callback in self.callbacks.items():
            if name in states:
                callback.load_state_dict(states[name])

    def observe(self, loss: Any = None, batch: Any = None, metric: Any = None) -> None:
        """
        Takes a batch, or its unscaled loss as it is backpropagated. The losses are added up.
        `metric` is the value that `divergence_metric` names, whenever there is a new one.
        """
        if metric is not None:
            self._guard.judged.note_metric(metric)
        if loss is not None:
            self._losses.add(loss)
            self.logger.batches.loss_count += 1
            self.checks.note_loss()
        if batch is not None:
            self.logger.batches.add(batch, with_text=self.clipper.run_settings.log_examples)

    @outside_compile
    def before_step(
        self,
        model: Model,
        optimizer: Any,
        scaler: Any = None,
        *,
        loss: Any = None,
        loss_scale: float = 1.0,
        process_group: Any = None,
        log: Optional[Dict[str, Any]] = None,
    ) -> ClipResult:
        """
        Clips the gradients. The optimizer's step and `after_step` must follow. `log` has more keys
        for the step log.
        """
        if self._open_step is not None:  # The caller never said that the last step had ended.
            self.after_step()
        setup = self.bind(model, optimizer, process_group)
        if not self._is_started_with(setup.optimizers):
            self.start(model, optimizer, scaler, process_group=process_group)
            setup = self.bind(model, optimizer, process_group)
        record = self._new_record(setup, scaler, loss_scale, log)
        record.is_measured = True
        clip = partial(self._call_clipper, record, setup, optimizer, scaler, loss, loss_scale)
        self.run_until_optimizer(record, clip)
        return record.result

    def finish(self, error: Optional[BaseException] = None, summary: Optional[dict] = None) -> None:
        """Tells `clip-report` that the run is over, and why, and lets go of the optimizer."""
        self._end_step()
        self.logger.close(error, summary)
        self._stop(error)
        self._stages = StageDirectory()  # It would keep their process group alive.

    def close(self, error: Optional[BaseException] = None, summary: Optional[dict] = None) -> None:
        """Calls `finish`, and leaves the framework as it was before the adapter."""
        self.finish(error, summary)
        self.patches.remove()

    # At any time between steps

    def state_dict(self) -> Dict[str, Any]:
        """Returns the state of the clipper and of every callback, for a checkpoint."""
        self._end_step()
        run = schema.RunState(repr(self.clipper), self._callback_states())
        return schema.write_run(run, self.clipper.state_dict())

    def snapshot(self) -> Snapshot:
        """Copies the weights, the buffers and the state of optimizer, scaler and rules."""
        return Snapshot([self.require_training()], [self.clipper])

    def restore(self, snapshot: Snapshot) -> None:
        """Puts a snapshot back in place. The rates, the count of steps and the log go on."""
        snapshot.restore()

    def take_metrics(self) -> Dict[str, float]:
        """Returns the metrics of the steps since the last call, for a framework's loggers."""
        return self._metrics.take()

    def observe_figures(self, figures: Mapping[str, Any], are_all: bool = False) -> None:
        """Takes a framework's metrics by name. `are_all` says that it has no others to give."""
        self._guard.judged.note_metrics_by_name(figures, are_all)

    def note_checkpoint(
        self, path: PathName, keep_a_copy: Optional[Callable[[], None]] = None
    ) -> None:
        """
        Notes a checkpoint that the framework is about to write, so that the last good one can be
        spared.

        If the good one is at `path`, it is about to be overwritten. Then `keep_a_copy` is called,
        and may copy it and tell `good_checkpoints.note_copy`.
        """
        self._guard.note_checkpoint(path, keep_a_copy)

    @property
    def name_prefix(self) -> str:
        """What the names in `module` begin with in the whole model. Only `Stages` can add one."""
        return "" if self.setup is None else self.setup.name_prefix

    @property
    def good_checkpoints(self) -> GoodCheckpoints:
        """Says which checkpoint of `note_checkpoint` must not be removed or overwritten yet."""
        return self._guard.checkpoints

    @contextmanager
    def closing_on_error(self) -> Iterator[None]:
        """Writes down any error for `clip-report`. The caller may catch it, and train on."""
        try:
            yield
        except BaseException as error:
            self._end_step()
            self.logger.close(error, None)
            raise

    def require_training(self) -> TrainingState:
        """Returns `training`, or raises if the pipeline has not been started."""
        if self.training is None:
            raise RuntimeError("This needs a run. Call the pipeline's start() first.")
        return self.training

    def bind(self, model: Model, optimizer: Any, process_group: Any = None) -> ModelSetup:
        """Checks the block against a module or its named parameters, whenever they change."""
        setup = self.setup
        if setup is None or not setup.fits(model, optimizer, process_group):
            with self._stages.sharing_refusals(process_group):
                setup = ModelSetup(model, optimizer, process_group)
        setup.meet_other_stages(self._stages)
        if setup is not self.setup or setup.ranks is not self.ranks:
            self.clipper.runner.prepare(setup.layout)
            refusals.check_peers(self.clipper, setup)
            self.setup, self.ranks = setup, setup.ranks
        return setup

    def replace_clipper(self, clipper: GradientClipper) -> None:
        """Lets another block take over from the next step. The log and the guard go on."""
        if clipper is self.clipper:
            return
        self.clipper, self.setup = clipper, None
        guard_state = self._guard.state_dict()
        old = list(self.callbacks.values())
        self._guard = Guard(self)
        self.callbacks = self._list_callbacks()
        for callback in old:
            if callback not in self.callbacks.values():
                callback.on_finish(None)
        if self.training is not None:
            self._start_callbacks([new for new in self.callbacks.values() if new not in old])
        self._guard.load_state_dict(guard_state)

    def join_run(self, steps: int) -> None:
        """Calls `resume(None, steps)`, unless the pipeline has a count of its own."""
        if steps and not self.clipper.completed_steps:
            self.resume(None, steps)

    # For a loop that does not say when a step has ended

    @outside_compile
    def clip(
        self,
        model: Model,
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
        refusals.refuse_rate_keys(self.clipper, "Pipeline.clip")
        if self.training is None and isinstance(model, torch.nn.Module):
            self.module = model
        record = self._new_record(setup, scaler, loss_scale, log)
        clip = partial(self._call_clipper, record, setup, optimizer, scaler, loss, loss_scale)
        self.run_until_optimizer(record, clip)
        self.after_step()
        refusals.refuse_lowered_rate(record.result, "Pipeline.clip")
        return record.result

    def load_state_dict(self, state_dict: Dict[str, Any]) -> None:
        """Resumes from the result of `state_dict()`."""
        self.resume(state_dict or {})

    def mend_after_skip(self, model: torch.nn.Module) -> None:
        """Repairs batch-norm statistics. A pipeline that was given the module does so itself."""
        self._batch_norm.repair(model, self.clipper.completed_steps)

    # Helpers

    def _is_started_with(self, optimizers: Optimizers) -> bool:
        """Returns whether `start` got these optimizers. A wrapper counts as the one inside it."""
        if self.training is None:
            return False
        started = self.training.optimizers
        return started is optimizers or started.innermost == optimizers.innermost

    def _new_record(
        self, setup: ModelSetup, scaler: Any, loss_scale: float, log: Optional[Dict[str, Any]]
    ) -> StepRecord:
        rates = setup.optimizers.rates()
        return StepRecord(
            step=self.clipper.completed_steps + 1,
            learning_rate=rates.highest,
            is_scaled=amp.is_enabled(scaler) or loss_scale != 1,
            is_main_process=self.ranks.is_first,
            log=dict(log or {}),
            rates=rates,
        )

    def _call_clipper(
        self,
        record: StepRecord,
        setup: ModelSetup,
        optimizer: Any,
        scaler: Any,
        loss: Any,
        loss_scale: float,
    ) -> ClipResult:
        """Goes through the clipper's `__call__`, which a subclass may have extended."""
        observed = self._losses
        self._losses = BatchLosses()
        loss = observed if loss is None else loss
        parameters = PreparedParameters(StepGradients(setup, scaler, loss, loss_scale, record))
        result = self.clipper(
            parameters,
            optimizer,
            scaler,
            loss=loss,
            loss_scale=loss_scale,
            process_group=setup.process_group,
        )
        if setup.is_joining:
            refusals.refuse_history_under_join(self.clipper)
        return result

    def _clip_into(
        self, record: StepRecord, clip: Callable[[], ClipResult]
    ) -> Optional[NonFiniteGradientError]:
        """Fills in the step's result. Returns any error that must end the run once it is logged."""
        failure = None
        try:
            record.result = clip()
        except NonFiniteGradientError as error:
            if error.result is None:
                raise
            record.result, failure = error.result, error
        record.nonfinite_in_a_row = self.clipper.runner.skips.nonfinite_in_a_row
        self.last_result = record.result
        return failure

    def _callback_states(self) -> Dict[str, Any]:
        return {name: callback.state_dict() for name, callback in self.callbacks.items()}

    def _start_callbacks(self, callbacks: List[Callback]) -> None:
        try:
            for callback in callbacks:
                callback.on_start(self)
        except ConfigurationError as error:
            self._stop(error)  # So that another block can be attached.
            raise

    def _stop(self, error: Optional[BaseException]) -> None:
        """Takes everything of ours off the model and the optimizer, and forgets them."""
        self._end_step()
        if self._is_running:
            self._is_running = False
            for callback in self.callbacks.values():
                callback.on_finish(error)
        self.module = None
        self.setup = None
        self.training = None
        self.ranks = Ranks(is_first=self.ranks.is_first)
