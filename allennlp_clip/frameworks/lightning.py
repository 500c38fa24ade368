"""Gradient clipping as a callback of Lightning's `Trainer`."""

import copy
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any, Callable, Dict, List, Optional, Union

from allennlp_clip.frameworks.shared import refuse, refuse_own_clipping
from allennlp_clip.gradients.optim import amp
from allennlp_clip.gradients.optim.optimizers import owned
from allennlp_clip.gradients.optim.skipping import install_gate
from allennlp_clip.gradients.ranks.sharding import Replicas
from allennlp_clip.patching import Patch
from allennlp_clip.pipeline import Pipeline
from allennlp_clip.rule_api.base import GradientClipper


def _installed() -> List[Any]:
    """Lightning comes under two names, and a `Trainer` takes only callbacks of its own."""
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
_REFUSED = {
    "DeepSpeedStrategy": "it keeps the gradients elsewhere. Use frameworks.deepspeed on its engine",
    "XLAStrategy": "the gradients are not yet averaged at its hook",
    "DeepSpeedPrecision": "it keeps the gradients elsewhere",
}


class GradientClipping(*_CALLBACKS):  # type: ignore[misc]
    """
    Clips before each optimizer step, with a clipper of its own for each optimizer.

    Args:
        block: A config block, such as `{"type": "auto"}`, or a clipper.
        log_dir: Where the step log goes. By default, the trainer's `log_dir`.
        describe_batch: Turns a batch into one string for each example, after a spike.
    """

    def __init__(
        self,
        block: Union[Dict[str, Any], GradientClipper],
        log_dir: Optional[Union[str, Path]] = None,
        describe_batch: Optional[Callable] = None,
    ) -> None:
        self.clipper = GradientClipper.from_config(block)
        self.pipelines: List[Pipeline] = []
        """One for each optimizer, once training has started."""
        self._unused = copy.deepcopy(self.clipper)
        self._log_dir, self._describe_batch = log_dir, describe_batch
        self._saved: List[Dict[str, Any]] = []
        self._batch: Any = None
        self._batches: List[Any] = []
        self._losses: List[Any] = []
        self._are_spent = self._batch_has_loss = False

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage != "fit":
            return
        if trainer.gradient_clip_val:
            by_value = trainer.gradient_clip_algorithm == "value"
            refuse_own_clipping(
                "gradient_clip_val", trainer.gradient_clip_val, "value" if by_value else "norm"
            )
        stock = [package.LightningModule.configure_gradient_clipping for package in _PACKAGES]
        if type(pl_module).configure_gradient_clipping not in stock:
            refuse("Lightning", "configure_gradient_clipping()", "it would clip again. Remove it")
        kinds = [
            kind.__name__
            for part in (trainer.strategy, trainer.precision_plugin)
            for kind in type(part).__mro__
        ]
        for kind in filter(_REFUSED.get, kinds):
            refuse("Lightning", kind, _REFUSED[kind])
        if _STRATEGIES.isdisjoint(kinds):
            refuse("Lightning", kinds[0], "it is not known how it spreads the gradients")

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        folder = trainer.log_dir if self._log_dir is None else self._log_dir
        Patch(trainer.precision_plugin, "clip_gradients", _refusing_a_limit)
        self._are_spent = True
        if self.pipelines and not trainer.global_step:  # The callback has served an earlier run.
            self.clipper.load_state_dict(self._unused.state_dict())
            self.pipelines = []
        for i, optimizer in enumerate(trainer.optimizers):
            if i == len(self.pipelines):
                clipper = copy.deepcopy(self._unused) if i else self.clipper
                self.pipelines.append(Pipeline(clipper, None, self._describe_batch))
            pipeline = self.pipelines[i]
            pipeline.log_dir = Path(folder, f"optimizer_{i}" if i else "") if folder else None
            if i < len(self._saved):
                pipeline.load_state_dict(self._saved[i])
            pipeline.join_run(trainer.global_step // len(trainer.optimizers))
            pipeline.bind(pl_module, optimizer, _processes(trainer))
            install_gate(optimizer)
        self._saved = []

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, *_: Any) -> None:
        self._batch, self._batch_has_loss = batch, False

    def on_before_backward(self, trainer: Any, pl_module: Any, loss: Any) -> None:
        if self._are_spent:
            self._losses, self._batches, self._are_spent = [], [], False
        scaler, loss = _scaler(trainer), loss.detach().float().sum()
        # The loss arrives scaled, and already divided among the accumulated batches.
        self._losses.append(loss if scaler is None else loss / scaler.scale(loss.new_ones(())))
        if not (self._batches and self._batches[-1] is self._batch):
            self._batches.append(self._batch)
        self._batch_has_loss = True

    def on_before_optimizer_step(self, trainer: Any, pl_module: Any, optimizer: Any) -> None:
        scaler, were_spent, self._are_spent = _scaler(trainer), self._are_spent, True
        returned_none = pl_module.automatic_optimization and not self._batch_has_loss
        # Lightning then steps only without a scaler, on what earlier batches have accumulated.
        if returned_none and (scaler or all(p.grad is None for p in owned([optimizer]))):
            return
        if were_spent and not self._batch_has_loss:
            self._losses, self._batches = [], []
        index = [id(each) for each in trainer.optimizers].index(id(optimizer))
        pipeline = self.pipelines[index]
        for batch in self._batches:
            pipeline.observe(batch=batch)
        pipeline.clip(
            pl_module,
            optimizer,
            scaler,
            loss=sum(self._losses) if self._losses else None,
            process_group=_processes(trainer),
            log={"epoch": trainer.current_epoch},
        )
        if pipeline.clipper.completed_steps % max(1, trainer.log_every_n_steps) == 0:
            self._log(trainer, index)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        scores = {k: v for k, v in trainer.callback_metrics.items() if k.startswith("val")}
        metric = getattr(trainer.checkpoint_callback, "monitor", None) or next(iter(scores), None)
        score = trainer.callback_metrics.get(metric)
        summary = {
            "settings": dict(pl_module.hparams),
            "metric": metric,
            "score": score and float(score),
        }
        for index, pipeline in enumerate(self.pipelines):
            self._log(trainer, index)
            pipeline.close(summary=summary)

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        for pipeline in self.pipelines:
            pipeline.close(exception)

    def state_dict(self) -> Dict[str, Any]:
        return {"pipelines": self._saved or [each.state_dict() for each in self.pipelines]}

    def load_state_dict(self, state_dict: Dict[str, Any]) -> None:
        self._saved = state_dict["pipelines"]

    def _log(self, trainer: Any, index: int) -> None:
        prefix = f"optimizer_{index}/" if index else ""
        metrics = {
            prefix + key: value for key, value in self.pipelines[index].take_metrics().items()
        }
        for logger in trainer.loggers if metrics and trainer.log_every_n_steps else ():
            logger.log_metrics(metrics, step=trainer.global_step)


def _scaler(trainer: Any) -> Any:
    scaler = getattr(trainer.precision_plugin, "scaler", None)
    return scaler if amp.is_enabled(scaler) else None


def _processes(trainer: Any) -> Optional[Replicas]:
    return Replicas() if trainer.world_size > 1 else None


def _refusing_a_limit(
    clip: Callable, optimizer: Any, clip_val: float = 0.0, *args: Any, **kwargs: Any
) -> None:
    if clip_val > 0:
        by_value = "value" in (*args, *kwargs.values())
        refuse_own_clipping(
            "The limit in self.clip_gradients()", clip_val, "value" if by_value else "norm"
        )
