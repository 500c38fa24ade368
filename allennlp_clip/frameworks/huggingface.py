"""Gradient clipping for the Hugging Face `Trainer`."""

import copy
from pathlib import Path
from typing import Any, Callable, Dict, List, Optional

from transformers import TrainerCallback

from allennlp_clip.frameworks import deepspeed
from allennlp_clip.frameworks.shared import check_own_clipping, claim, refuse, require_hooks
from allennlp_clip.gradients.ranks.sharding import Replicas, is_distributed
from allennlp_clip.patching import Patch
from allennlp_clip.pipeline import Block, Describe, Folder, Pipeline
from allennlp_clip.rule_api import state as states

_KEY = "gradient_clipping"
_NAME = "Hugging Face"


def attach(
    block: Block, trainer: Any, log_dir: Folder = None, *, describe_batch: Optional[Describe] = None
) -> Pipeline:
    """Call it before `trainer.train()`. The step log goes to `output_dir` by default."""
    pipeline = Pipeline(block, log_dir, describe_batch or (lambda batch: _decode(trainer, batch)))
    hooks = "_save_checkpoint", "_get_output_dir", "training_step", "accelerator"
    require_hooks("transformers", trainer, *hooks)
    require_hooks("transformers", TrainerCallback(), "on_pre_optimizer_step")
    _check_supported(trainer)
    check_own_clipping("max_grad_norm", trainer.args.max_grad_norm)
    claim(trainer)
    trainer.args = copy.copy(trainer.args)  # Another trainer may share them, and have no block.
    trainer.args.max_grad_norm = 0.0

    callback = _Clipping(pipeline, trainer)
    trainer.add_callback(callback)
    Patch(trainer, "train", callback.around_train)
    Patch(trainer, "training_step", callback.around_training_step)
    Patch(trainer, "log", callback.around_log)
    Patch(trainer, "_save_checkpoint", callback.around_saving)
    if hasattr(trainer, "_get_grad_norm"):  # It multiplies by inf / inf on an overflow.
        Patch(trainer, "_get_grad_norm", lambda *_, **__: None)
    return pipeline


class _Clipping(TrainerCallback):
    def __init__(self, pipeline: Pipeline, trainer: Any) -> None:
        self._pipeline, self._trainer = pipeline, trainer
        self._unused = states.dumps(pipeline.state_dict(), "The gradient clipper's state")
        self._log_dir = pipeline.log_dir
        self._accelerator: Any = None
        self._engine: Any = None

    def around_train(self, train: Callable, *args: Any, **kwargs: Any) -> Any:
        if self not in self._trainer.callback_handler.callbacks:
            self._trainer.add_callback(self)
        with self._pipeline.closing_on_error():
            return train(*args, **kwargs)

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        trainer = self._trainer
        check_own_clipping("max_grad_norm", args.max_grad_norm)
        args.max_grad_norm = 0.0
        # Each trial of a hyperparameter search has a folder and an accelerator of its own.
        folder = trainer._get_output_dir(getattr(trainer, "_trial", None))
        self._pipeline.log_dir = self._log_dir or Path(folder)
        if self._accelerator is not trainer.accelerator:
            self._accelerator = trainer.accelerator
            Patch(self._accelerator, "backward", self.around_backward)
        self._pipeline.forget_observed()
        self._pipeline.load_state_dict(
            states.loads(state.stateful_callbacks.get(_KEY, self._unused))
        )
        self._pipeline.join_run(state.global_step)
        if not trainer.is_deepspeed_enabled:
            self._pipeline.bind(trainer.model, trainer.optimizer, _processes())
        elif self._engine is not trainer.model_wrapped:  # Its step comes before our usual hook.
            self._engine = trainer.model_wrapped
            deepspeed.connect(self._pipeline, self._engine, self._line_in_log)

    def around_training_step(
        self, step: Callable, model: Any, inputs: Any, *args: Any, **kwargs: Any
    ) -> Any:
        self._pipeline.observe(batch=copy.copy(inputs))  # Computing the loss takes the labels out.
        return step(model, inputs, *args, **kwargs)

    def around_backward(self, backward: Callable, loss: Any, **kwargs: Any) -> Any:
        if self._engine is None:
            self._pipeline.observe(
                loss.detach() / self._trainer.accelerator.gradient_accumulation_steps
            )
        return backward(loss, **kwargs)

    def on_pre_optimizer_step(self, *_: Any, **__: Any) -> None:
        trainer = self._trainer
        if self._engine is None:
            where: Any = {"process_group": _processes(), "log": self._line_in_log()}
            self._pipeline.clip(
                trainer.model, trainer.optimizer, trainer.accelerator.scaler, **where
            )

    def around_log(self, log: Callable, logs: Dict[str, float], *args: Any, **kwargs: Any) -> None:
        if "loss" in logs and self._pipeline.last_result is not None:
            logs.update(self._pipeline.take_metrics(), grad_norm=self._pipeline.last_result.norm)
        log(logs, *args, **kwargs)

    def around_saving(self, save: Callable, *args: Any, **kwargs: Any) -> Any:
        """The trainer's own way to save a callback refuses tensors, and loses them on resume."""
        saved = states.dumps(self._pipeline.state_dict(), "The gradient clipper's state")
        self._trainer.state.stateful_callbacks[_KEY] = saved
        return save(*args, **kwargs)

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        metric = (args.metric_for_best_model or "loss").replace("eval_", "", 1)
        scores = [each[f"eval_{metric}"] for each in state.log_history if f"eval_{metric}" in each]
        ignored = ("output_dir", "logging_dir", "run_name")
        settings = {
            k: v for k, v in args.to_dict().items() if k not in ignored and "token" not in k
        }
        summary = {"settings": settings, "metric": metric, "score": scores[-1] if scores else None}
        self._pipeline.close(summary=summary)

    def _line_in_log(self) -> Dict[str, Any]:
        return {"epoch": int(self._trainer.state.epoch or 0)}


def _processes() -> Optional[Replicas]:
    return Replicas() if is_distributed() else None


def _check_supported(trainer: Any) -> None:
    optimizer = getattr(trainer.args.optim, "value", trainer.args.optim)
    if "lomo" in optimizer or "layerwise" in optimizer:
        refuse(_NAME, f"optim='{optimizer}'", "it steps during the backward pass")
    engine = trainer.accelerator.distributed_type.name
    if engine in ("MEGATRON_LM", "XLA"):
        refuse(_NAME, f"distributed type {engine}", "the gradients are not final at its hook")
    plugin = getattr(trainer.accelerator.state, "deepspeed_plugin", None)
    limit = plugin.deepspeed_config.get("gradient_clipping") if plugin is not None else None
    if limit not in ("auto", 1):
        check_own_clipping("DeepSpeed's gradient_clipping", limit)


def _decode(trainer: Any, batch: Any) -> List[str]:
    tokenizer: Any = trainer.processing_class or getattr(trainer.data_collator, "tokenizer", None)
    tokenizer = getattr(tokenizer, "tokenizer", tokenizer)  # A processor holds one.
    if not hasattr(tokenizer, "decode") or "input_ids" not in batch:
        return []
    ids, mask = batch["input_ids"], batch.get("attention_mask")
    has_mask = mask is not None and mask.shape == ids.shape
    rows = (row[mask[i].bool()] if has_mask else row.flatten() for i, row in enumerate(ids))
    return [tokenizer.decode(row.tolist(), skip_special_tokens=True) for row in rows]
