"""Gradient clipping as a callback of Lightning's `Trainer`."""

from collections import deque
from contextlib import suppress
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any, Callable, Deque, Dict, List, Optional, Union

from allennlp_clip.callbacks.batches import only_ids
from allennlp_clip.frameworks import deepspeed
from allennlp_clip.frameworks.lightning_checkpoints import SparedCheckpoints
from allennlp_clip.frameworks.shared import refuse, refuse_own_clipping, require_hooks
from allennlp_clip.gradients.losses import MAX_BATCHES
from allennlp_clip.gradients.optim import amp
from allennlp_clip.gradients.optim.optimizers import owned
from allennlp_clip.gradients.optim.rates import RateSetting
from allennlp_clip.gradients.ranks.sharding import Replicas
from allennlp_clip.patching import Patches
from allennlp_clip.pipeline import Pipeline
from allennlp_clip.results import ClipResult
from allennlp_clip.rules.base import GradientClipper
from allennlp_clip.rules.running.ownership import clipper_for_new_run, unused_copy

if TYPE_CHECKING:
    from lightning.pytorch import LightningModule, Trainer


def _installed() -> List[Any]:
    """
    Returns Lightning's packages that are installed.

    Lightning comes under two names, and a `Trainer` takes only callbacks of its own.
    """
    found = []
    for name in ("lightning.pytorch", "pytorch_lightning"):
        with suppress(ImportError):
            found.append(import_module(name))
    if not found:
        raise ImportError("GradientClipping needs Lightning. Run: pip install lightning")
    return found


_PACKAGES = _installed()
_CALLBACKS = [package.Callback for package in _PACKAGES]

_STRATEGIES = {"SingleDeviceStrategy", "DDPStrategy", "ModelParallelStrategy", "FSDPStrategy"}


class GradientClipping(*_CALLBACKS):  # type: ignore[misc]
    """
    Clips before each optimizer step, with a clipper of its own for each optimizer.

    Args:
        block: A config block, such as `{"type": "auto"}`, or a clipper.
        log_dir: Where the step log goes. By default, the run's own folder.
        describe_batch: Turns a batch into one string for each example, after a spike.
        averages: Averages of the weights that a roll-back takes back too, besides Lightning's own.
    """

    def __init__(
        self,
        block: Union[Dict[str, Any], GradientClipper],
        log_dir: Optional[Union[str, Path]] = None,
        describe_batch: Optional[Callable] = None,
        averages: Any = None,
    ) -> None:
        self.clipper = clipper_for_new_run(block)
        self.pipelines: List[Pipeline] = []
        """A pipeline for each optimizer, once training has started."""
        self._searches: Dict[int, Pipeline] = {}
        self._log_dir, self._describe_batch = log_dir, describe_batch
        self._averages = averages
        self._saved: List[Dict[str, Any]] = []
        self._batch: Any = None
        self._batches: Deque[Any] = deque(maxlen=MAX_BATCHES)
        self._losses: Deque[Any] = deque(maxlen=MAX_BATCHES)
        self._has_stepped = self._batch_has_loss = False
        self._last_metrics: Dict[str, Any] = {}
        self._due_to_log: Dict[int, int] = {}
        self._given_rates: List[RateSetting] = []
        self._patches = Patches()

    def setup(self, trainer: "Trainer", pl_module: "LightningModule", stage: str) -> None:
        """Refuses what cannot be clipped rightly, and hooks into the precision plugin."""
        if stage != "fit":
            return
        if not self.clipper.only_watches():
            _refuse_own_limits(trainer, pl_module)
        _check_strategy(trainer)
        self._patches.remove()
        plugin = trainer.precision_plugin
        require_hooks("Lightning", plugin, "pre_backward", "_clip_gradients", "optimizer_step")
        if not self.clipper.only_watches():
            self._patches.add(plugin, "clip_gradients", _refusing_a_limit)
        if _uses_deepspeed(trainer):
            self._patches.add(plugin, "pre_backward", self._before_deepspeeds_backward)
        else:
            self._patches.add(plugin, "pre_backward", self._before_backward)
            self._patches.add(plugin, "_clip_gradients", self._around_own_clipping)
        self._patches.add(plugin, "optimizer_step", partial(self._around_step, trainer))
        if self.clipper.run_settings.on_divergence != "ignore":
            SparedCheckpoints(self.pipelines).patch(trainer, self._patches)

    def teardown(self, trainer: "Trainer", pl_module: "LightningModule", stage: str) -> None:
        """Takes our hooks off the trainer."""
        self._patches.remove()
        self._searches = {}
        self._saved = []  # A checkpoint that was only tested is not the next fit's.

    def on_fit_start(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        """Notes each optimizer's rate, before any checkpoint puts its own in its place."""
        self._given_rates = list(map(RateSetting.of, trainer.optimizers))

    def on_train_start(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        """Starts a pipeline for each optimizer, and resumes it if there is a checkpoint."""
        folder = _folder_of_the_run(trainer) if self._log_dir is None else self._log_dir
        given = self._averages if isinstance(self._averages, (list, tuple)) else [self._averages]
        averages = [*given, *_averaging_callbacks(trainer)]
        trains_longer = self.pipelines and trainer.global_step and trainer.ckpt_path is None
        for i, optimizer in enumerate(trainer.optimizers):
            is_new = i == len(self.pipelines)
            if is_new:
                clipper = unused_copy(self.clipper) if i else self.clipper
                self.pipelines.append(Pipeline(clipper, None, self._describe_batch))
            pipeline = self.pipelines[i]
            pipeline.framework = "lightning"
            log_dir = Path(folder, f"optimizer_{i}" if i else "") if folder else None
            if _uses_deepspeed(trainer):  # Its engine takes the steps, and calls us from there.
                engine = trainer.strategy.model
                line = partial(_line_in_log, trainer)
                deepspeed.connect(pipeline, engine, pipeline.patches, log_dir, line, averages)
            else:
                pipeline.start(
                    pl_module,
                    optimizer,
                    _scaler(trainer),
                    process_group=_processes(trainer),
                    log_dir=log_dir,
                    averages=averages,
                )
            if i < len(self._saved):
                pipeline.resume(self._saved[i])
            elif is_new or not trains_longer:
                pipeline.resume(None, trainer.global_step // len(trainer.optimizers))
            if trainer.ckpt_path is not None and i < len(self._given_rates):
                pipeline.checks.note_load(self._given_rates[i], RateSetting.of(optimizer))
        del self.pipelines[len(trainer.optimizers) :]
        self._saved, self._has_stepped = [], True

    def on_train_batch_start(
        self, trainer: "Trainer", pl_module: "LightningModule", batch: Any, *_: Any
    ) -> None:
        """Keeps the batch, or only its ids, in case its step spikes."""
        self._batch = batch if self.clipper.run_settings.log_examples else only_ids(batch)
        self._batch_has_loss = False

    def _before_backward(self, stock: Callable, loss: Any, module: "LightningModule") -> Any:
        """Keeps the unscaled loss. A callback's own hook sees it only once it is scaled."""
        if self._has_stepped:
            self._forget_batches()
            self._has_stepped = False
        self._losses.append(loss.detach().float().sum())
        if not (self._batches and self._batches[-1] is self._batch):
            self._batches.append(self._batch)
        self._batch_has_loss = True
        return stock(loss, module)

    def _before_deepspeeds_backward(
        self, stock: Callable, loss: Any, module: "LightningModule"
    ) -> Any:
        """Shows the pipeline the batch. The engine itself shows it the loss, and takes the step."""
        if self not in module.trainer.callbacks:
            refuse("Lightning", "Tuner under DeepSpeed", "it sets this callback aside")
        for pipeline in self.pipelines:
            pipeline.observe(batch=self._batch)
        return stock(loss, module)

    def _around_own_clipping(
        self, stock: Callable, module: "LightningModule", optimizer: Any, *args: Any, **kwargs: Any
    ) -> None:
        """Clips after every `on_before_optimizer_step`, and before any limit of Lightning's."""
        result = self._begin_step(module, optimizer)
        if result is None or not result.skipped:
            stock(module, optimizer, *args, **kwargs)

    def _begin_step(self, module: "LightningModule", optimizer: Any) -> Optional[ClipResult]:
        """Clips the gradients. Returns `None` where Lightning will not take the step."""
        trainer = module.trainer
        scaler = _scaler(trainer)
        had_stepped, self._has_stepped = self._has_stepped, True
        returned_none = module.automatic_optimization and not self._batch_has_loss
        # Lightning then steps only without a scaler, on what earlier batches have accumulated.
        if returned_none and (scaler or all(p.grad is None for p in owned([optimizer]))):
            return None
        if had_stepped and not self._batch_has_loss:
            self._forget_batches()
        index = [id(other) for other in trainer.optimizers].index(id(optimizer))
        if self in trainer.callbacks:
            pipeline = self.pipelines[index]
            for batch in self._batches:
                pipeline.observe(batch=batch)
            for loss in self._losses:
                pipeline.observe(loss)
        else:  # The tuner has put every callback aside, to search for a rate.
            if index not in self._searches:
                self._searches[index] = Pipeline.without_callbacks(unused_copy(self.clipper))
            pipeline = self._searches[index]
        return pipeline.before_step(
            module, optimizer, scaler, process_group=_processes(trainer), log=_line_in_log(trainer)
        )

    def _around_step(self, trainer: "Trainer", stock: Callable, *args: Any, **kwargs: Any) -> Any:
        """Ends the step before any callback sees the weights, such as one that averages them."""
        steps_before = [pipeline.clipper.completed_steps for pipeline in self.pipelines]
        outcome = stock(*args, **kwargs)
        self._observe_metrics(trainer, are_all=False)
        for index, (pipeline, before) in enumerate(zip(self.pipelines, steps_before)):
            pipeline.after_step()
            every = max(1, trainer.log_every_n_steps)
            if pipeline.clipper.completed_steps // every > before // every:
                self._due_to_log[index] = trainer.global_step
        return outcome

    def _forget_batches(self) -> None:
        self._losses.clear()
        self._batches.clear()

    def on_train_batch_end(self, trainer: "Trainer", *_: Any) -> None:
        """Shows the guard any new metrics, and sends ours to the loggers when they are due."""
        self._observe_metrics(trainer, are_all=False)
        for index, pipeline in enumerate(self.pipelines):
            _show_lowered_rate(trainer, index, pipeline.last_result)
        for index in list(self._due_to_log):
            self._log(trainer, index, self._due_to_log.pop(index))

    def on_validation_end(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        """Shows the guard the validation metrics."""
        if trainer.state.fn == "fit" and not trainer.sanity_checking:
            self._observe_metrics(trainer, are_all=True)

    def _observe_metrics(self, trainer: "Trainer", are_all: bool) -> None:
        """Shows the guard only the new metrics, since Lightning keeps each until it is replaced."""
        if self.clipper.run_settings.divergence_metric != "-loss":
            shown = dict(trainer.callback_metrics)
            earlier = self._last_metrics
            new = {name: value for name, value in shown.items() if value is not earlier.get(name)}
            self._last_metrics = shown
            for pipeline in self.pipelines:
                pipeline.observe_figures(new, are_all)

    def on_train_end(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        """Writes the run's settings and its score for the report, and closes the pipelines."""
        scores = {k: v for k, v in trainer.callback_metrics.items() if k.startswith("val")}
        monitor = getattr(trainer.checkpoint_callback, "monitor", None)
        metric = monitor or next(iter(scores), None)
        score = trainer.callback_metrics.get(metric)
        summary = {
            "settings": _settings_to_log(pl_module),
            "metric": metric,
            "higher_is_better": trainer.checkpoint_callback.mode == "max" if monitor else None,
            "score": score and float(score),
        }
        for index, pipeline in enumerate(self.pipelines):
            self._log(trainer, index, trainer.global_step)
            pipeline.close(summary=summary)

    def on_exception(
        self, trainer: "Trainer", pl_module: "LightningModule", exception: BaseException
    ) -> None:
        """Writes the error for the report, and closes the pipelines."""
        for pipeline in self.pipelines:
            pipeline.close(exception)
        self.teardown(trainer, pl_module, "fit")

    def state_dict(self) -> Dict[str, Any]:
        return {"pipelines": self._saved or [pipeline.state_dict() for pipeline in self.pipelines]}

    def load_state_dict(self, state_dict: Dict[str, Any]) -> None:
        self._saved = state_dict["pipelines"]

    def _log(self, trainer: "Trainer", index: int, step: int) -> None:
        prefix = f"optimizer_{index}/" if index else ""
        metrics = {
            prefix + key: value for key, value in self.pipelines[index].take_metrics().items()
        }
        if metrics and trainer.log_every_n_steps:
            for logger in trainer.loggers:
                logger.log_metrics(metrics, step=step)


def _check_strategy(trainer: "Trainer") -> None:
    kinds = [kind.__name__ for kind in type(trainer.strategy).__mro__]
    if "XLAStrategy" in kinds:
        refuse("Lightning", "XLAStrategy", "the gradients are not yet averaged at its hook")
    if _STRATEGIES.isdisjoint(kinds):  # DeepSpeed's is a DDPStrategy.
        refuse("Lightning", kinds[0], "it is not known how it spreads the gradients")


def _uses_deepspeed(trainer: "Trainer") -> bool:
    return any(isinstance(trainer.strategy, pl.strategies.DeepSpeedStrategy) for pl in _PACKAGES)


def _line_in_log(trainer: "Trainer") -> Dict[str, Any]:
    return {"epoch": trainer.current_epoch}


def _folder_of_the_run(trainer: "Trainer") -> Any:
    """
    Returns the folder of this one run.

    Under a logger with no folder of its own, `log_dir` is the same for every run.
    """
    logger = trainer.logger
    if logger is None or logger.log_dir is not None:
        return trainer.log_dir
    version = logger.version if isinstance(logger.version, str) else f"version_{logger.version}"
    beside_checkpoints = Path(
        logger.save_dir or trainer.default_root_dir, str(logger.name), version
    )
    return trainer.strategy.broadcast(beside_checkpoints)


def _averaging_callbacks(trainer: "Trainer") -> List[Any]:
    """Returns Lightning's `WeightAveraging`, `StochasticWeightAveraging` and their subclasses."""
    return [callback for callback in trainer.callbacks if hasattr(callback, "_average_model")]


def _settings_to_log(module: "LightningModule") -> Dict[str, Any]:
    """Returns the hyperparameters, unless `save_hyperparameters(logger=False)` withholds them."""
    is_withheld = hasattr(module, "_hparams_initial") and not module._log_hyperparams
    return {} if is_withheld else dict(module.hparams)


def _show_lowered_rate(trainer: "Trainer", index: int, result: Optional[ClipResult]) -> None:
    """Puts an optimizer's rate in force in the progress bar, for as long as it is lowered."""
    name = f"lr_in_force_{index}" if index else "lr_in_force"
    if result is None or result.skipped:
        return
    shown = trainer._logger_connector._progress_bar_metrics  # The public one waits for the device.
    if result.lowered_rate is None:
        shown.pop(name, None)
    else:
        shown[name] = result.lowered_rate


def _scaler(trainer: "Trainer") -> Any:
    scaler = getattr(trainer.precision_plugin, "scaler", None)
    return scaler if amp.is_enabled(scaler) else None


def _processes(trainer: "Trainer") -> Optional[Replicas]:
    return Replicas() if trainer.world_size > 1 else None


def _refuse_own_limits(trainer: "Trainer", pl_module: "LightningModule") -> None:
    if trainer.gradient_clip_val:
        by_value = trainer.gradient_clip_algorithm == "value"
        refuse_own_clipping(
            "gradient_clip_val", trainer.gradient_clip_val, "value" if by_value else "norm"
        )
    stock = [package.LightningModule.configure_gradient_clipping for package in _PACKAGES]
    if type(pl_module).configure_gradient_clipping not in stock:
        refuse("Lightning", "configure_gradient_clipping()", "it would clip again. Remove it")


def _refusing_a_limit(
    clip: Callable, optimizer: Any, clip_val: float = 0.0, *args: Any, **kwargs: Any
) -> None:
    if clip_val > 0:
        by_value = "value" in (*args, *kwargs.values())
        refuse_own_clipping(
            "The limit in self.clip_gradients()", clip_val, "value" if by_value else "norm"
        )
