"""Gradient clipping for the Hugging Face `Trainer`."""

import copy
import logging
import os
import shutil
from pathlib import Path
from typing import Any, Callable, Dict, List, Optional

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from allennlp_clip.callbacks.batches import Describe
from allennlp_clip.frameworks import deepspeed, token_text
from allennlp_clip.frameworks.shared import (
    STATE_KEY,
    check_own_clipping,
    claim,
    refuse,
    require_hooks,
    state_as_text,
    state_from_text,
)
from allennlp_clip.gradients.optim.rates import RateSetting
from allennlp_clip.gradients.optim.skipping import refuse_if_attached
from allennlp_clip.gradients.ranks.sharding import Replicas, is_distributed
from allennlp_clip.patching import Patches, do_nothing, patched
from allennlp_clip.pipeline import Block, Folder, Pipeline
from allennlp_clip.registry import ConfigurationError
from allennlp_clip.rules.running.ownership import clipper_for_new_run
from allennlp_clip.storage.log import examples
from allennlp_clip.storage.log.files import RELEASED_EXAMPLES_NAME

logger = logging.getLogger(__name__)

_NAME = "Hugging Face"


def attach(
    block: Block,
    trainer: Any,
    log_dir: Folder = None,
    *,
    describe_batch: Optional[Describe] = None,
    averages: Any = None,
) -> Pipeline:
    """
    Makes a `Trainer` clip as the block says, and save our state in its checkpoints.

    Call it before `trainer.train()`. The step log goes to `output_dir` by default.
    """
    pipeline = Pipeline(
        clipper_for_new_run(block),
        log_dir,
        describe_batch or (lambda batch: _decode(trainer, batch)),
    )
    pipeline.framework = "huggingface"
    hooks = "_save_checkpoint", "_get_output_dir", "training_step", "accelerator"
    require_hooks("transformers", trainer, *hooks, "_load_optimizer_and_scheduler")
    require_hooks("transformers", TrainerCallback(), "on_pre_optimizer_step")
    _check_supported(trainer)
    if not pipeline.clipper.only_watches():
        _check_own_limits(trainer)
    if trainer.optimizer is not None and not trainer.is_deepspeed_enabled:
        refuse_if_attached(trainer.optimizer)
    claim(trainer, pipeline.patches)
    callback = _Clipping(pipeline, trainer, averages)
    trainer.add_callback(callback)
    callback.patch_trainer()
    return pipeline


class _Clipping(TrainerCallback):
    """Calls the pipeline from the trainer's hooks, and from wrappers where it has none."""

    def __init__(self, pipeline: Pipeline, trainer: Any, averages: Any) -> None:
        self._pipeline = pipeline
        self._trainer = trainer
        self._averages = averages
        self._log_dir = pipeline.log_dir
        self._during_training = Patches()
        self._batch: Any = None
        # Another trainer may share the arguments, and have no block.
        self._given = trainer.args
        self._as_given = dict(vars(trainer.args))
        trainer.args = copy.copy(trainer.args)
        self._only_watches = pipeline.clipper.only_watches()
        self._step_has_begun = False
        if not self._only_watches:
            trainer.args.max_grad_norm = 0.0

    def patch_trainer(self) -> None:
        """Wraps the trainer's methods for which a `TrainerCallback` has no hook."""
        trainer, patches = self._trainer, self._pipeline.patches
        patches.add(trainer, "train", self.around_train)
        patches.add(trainer, "training_step", self.around_batch)
        patches.add(trainer, "compute_loss", self.around_batch)
        patches.add(trainer, "log", self.around_log)
        patches.add(trainer, "_save_checkpoint", self.around_saving)
        patches.add(trainer, "push_to_hub", self.around_pushing)
        patches.add(trainer, "_load_optimizer_and_scheduler", self.around_loading)
        if hasattr(trainer, "_get_grad_norm"):  # It multiplies by inf / inf on an overflow.
            patches.add(trainer, "_get_grad_norm", do_nothing)
        patches.on_removal(self._during_training.remove)
        patches.on_removal(lambda: trainer.pop_callback(self))
        limit = self._given.max_grad_norm
        patches.on_removal(lambda: setattr(trainer.args, "max_grad_norm", limit))

    def around_train(self, train: Callable, *args: Any, **kwargs: Any) -> Any:
        """Takes in any arguments that were changed after `attach`, and writes down any error."""
        if self not in self._trainer.callback_handler.callbacks:
            self._trainer.add_callback(self)
        earlier = self._as_given
        self._as_given = dict(vars(self._given))
        for key, value in self._as_given.items():
            if value is not earlier.get(key):  # The user has changed it in the original.
                setattr(self._trainer.args, key, value)
        try:
            return train(*args, **kwargs)
        except BaseException as error:
            self._pipeline.finish(error)
            raise
        finally:
            self._during_training.remove()

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        """Starts the pipeline, and resumes it if the trainer has loaded a checkpoint."""
        trainer, pipeline = self._trainer, self._pipeline
        if not self._only_watches:
            check_own_clipping("max_grad_norm", args.max_grad_norm)
            args.max_grad_norm = 0.0
        if not pipeline.patches:  # They come off a copy of the trainer.
            self.patch_trainer()
        self._during_training.remove()
        # Each trial of a hyperparameter search has a folder and an accelerator of its own.
        folder = self._log_dir or trainer._get_output_dir(getattr(trainer, "_trial", None))
        if args.push_to_hub and Path(args.output_dir).resolve() in Path(folder).resolve().parents:
            _keep_no_examples(pipeline, folder)
        if trainer.is_deepspeed_enabled:  # Its step comes before our usual hook.
            engine = trainer.model_wrapped
            deepspeed.connect(
                pipeline, engine, self._during_training, folder, self._line_in_log, self._averages
            )
        else:
            pipeline.start(
                trainer.model,
                trainer.optimizer,
                trainer.accelerator.scaler,
                process_group=_processes(),
                log_dir=folder,
                averages=self._averages,
            )
            self._step_has_begun = False
            if self._only_watches and hasattr(trainer, "_clip_grad_norm"):
                self._during_training.add(trainer, "_clip_grad_norm", self.around_own_limit)
            elif self._only_watches:  # Before transformers 5.
                accelerator = trainer.accelerator
                self._during_training.add(accelerator, "clip_grad_norm_", self.around_own_limit)
        self._during_training.add(trainer.accelerator, "backward", self.around_backward)
        self._during_training.add(
            trainer.callback_handler, "on_optimizer_step", self.around_step_hooks
        )
        pipeline.resume(state_from_text(state.stateful_callbacks.get(STATE_KEY)), state.global_step)

    def around_loading(self, load: Callable, checkpoint: Any, *args: Any, **kwargs: Any) -> None:
        """Notes the rate that the arguments gave, and the one that a checkpoint has."""
        optimizer = self._trainer.optimizer
        if checkpoint is None or not hasattr(optimizer, "param_groups"):
            return load(checkpoint, *args, **kwargs)
        given = RateSetting.of(optimizer)
        load(checkpoint, *args, **kwargs)
        self._pipeline.checks.note_load(given, RateSetting.of(optimizer))

    def around_batch(
        self, stock: Callable, model: Any, inputs: Any, *args: Any, **kwargs: Any
    ) -> Any:
        """Keeps the batch. The last call wins, since a subclass may turn it into another."""
        self._batch = copy.copy(inputs)  # Computing the loss takes the labels out.
        return stock(model, inputs, *args, **kwargs)

    def around_backward(self, backward: Callable, loss: Any, **kwargs: Any) -> Any:
        """Shows the pipeline the batch and its unscaled loss."""
        batch, self._batch = self._batch, None
        if self._trainer.is_deepspeed_enabled:
            self._pipeline.observe(batch=batch)
        else:
            batches = self._trainer.accelerator.gradient_accumulation_steps
            self._pipeline.observe(loss if batches == 1 else loss.detach() / batches, batch)
        return backward(loss, **kwargs)

    def around_own_limit(self, clip: Callable, *args: Any, **kwargs: Any) -> Any:
        """
        Runs a block that only watches before the trainer's limit, so that it sees the true norm.
        """
        self._begin_step()
        result = self._pipeline.last_result
        if result is not None and result.skipped:
            return result.norm
        with patched(self._trainer.accelerator, "unscale_gradients", do_nothing):  # We have.
            return clip(*args, **kwargs)

    def on_pre_optimizer_step(self, *_: Any, **__: Any) -> None:
        """Clips, unless DeepSpeed's engine has."""
        if not self._trainer.is_deepspeed_enabled:
            self._begin_step()

    def _begin_step(self) -> None:
        trainer = self._trainer
        if not self._step_has_begun:
            self._step_has_begun = True
            self._pipeline.before_step(
                trainer.model,
                trainer.optimizer,
                trainer.accelerator.scaler,
                process_group=_processes(),
                log=self._line_in_log(),
            )

    def around_step_hooks(self, hooks: Callable, *args: Any, **kwargs: Any) -> Any:
        """Ends the step before any callback sees the weights, such as one that averages them."""
        self._step_has_begun = False
        self._pipeline.after_step()
        return hooks(*args, **kwargs)

    def around_log(self, log: Callable, logs: Dict[str, float], *args: Any, **kwargs: Any) -> None:
        """Adds our metrics and the true `grad_norm` to the trainer's logs."""
        if "loss" in logs and self._pipeline.last_result is not None:
            metrics = self._pipeline.take_metrics()
            in_force = metrics.get("gradient_clipping/learning_rate_in_force")
            if in_force is not None:  # Straight after the trainer's own `learning_rate`.
                logs["learning_rate_in_force"] = in_force
            logs.update(metrics, grad_norm=self._pipeline.last_result.norm)
        log(logs, *args, **kwargs)

    def on_log(
        self,
        args: TrainingArguments,
        state: TrainerState,
        control: TrainerControl,
        logs: Any = None,
        **_: Any,
    ) -> None:
        """Shows the guard the logs, to which a subclass may have added a reward."""
        self._pipeline.observe_figures(logs or {}, are_all="eval_runtime" in (logs or {}))

    def around_saving(self, save: Callable, *args: Any, **kwargs: Any) -> Any:
        """Puts our state in the checkpoint, and spares the last good one from rotation."""
        trainer, pipeline = self._trainer, self._pipeline
        folder = trainer._get_output_dir(getattr(trainer, "_trial", None))
        pipeline.note_checkpoint(Path(folder, f"checkpoint-{trainer.state.global_step}"))
        # The trainer's own way to save a callback refuses tensors, and loses them on resume.
        trainer.state.stateful_callbacks[STATE_KEY] = state_as_text(pipeline)
        # The trainer's rotation has no hook, and differs between versions, but ends in this call.
        with patched(shutil, "rmtree", self._remove_unless_spared):
            return save(*args, **kwargs)

    def _remove_unless_spared(self, remove: Callable, path: Any, *args: Any, **kwargs: Any) -> None:
        if self._pipeline.good_checkpoints.step_of(os.fsdecode(path)) is None:
            remove(path, *args, **kwargs)

    def around_pushing(self, push: Callable, *args: Any, **kwargs: Any) -> Any:
        """
        Refuses to upload the text of training examples.

        The trainer leaves out a name that starts with `_` only at the top of its folder.
        """
        top = Path(self._trainer.args.output_dir)
        for path in top.rglob(f"*{Path(RELEASED_EXAMPLES_NAME).stem}*"):
            is_uploaded = not path.relative_to(top).parts[0].startswith(("_", "checkpoint-"))
            if is_uploaded and any(record["examples"] for record in examples.read(path)):
                raise ConfigurationError(
                    f"{path} holds the text of training examples, and push_to_hub() would upload "
                    "it. Move it out of output_dir, and push again."
                )
        return push(*args, **kwargs)

    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        """Writes the run's settings and its last score for the report."""
        metric = (args.metric_for_best_model or "loss").replace("eval_", "", 1)
        scores = [
            entry[f"eval_{metric}"] for entry in state.log_history if f"eval_{metric}" in entry
        ]
        ignored = ("output_dir", "logging_dir", "run_name")
        settings = {
            k: v for k, v in args.to_dict().items() if k not in ignored and "token" not in k
        }
        summary = {
            "settings": settings,
            "metric": metric,
            "higher_is_better": args.greater_is_better if args.metric_for_best_model else None,
            "score": scores[-1] if scores else None,
        }
        self._pipeline.finish(summary=summary)

    def _line_in_log(self) -> Dict[str, Any]:
        return {"epoch": int(self._trainer.state.epoch or 0)}


def _keep_no_examples(pipeline: Pipeline, folder: Any) -> None:
    if pipeline.clipper.run_settings.log_examples:
        pipeline.clipper.run_settings.log_examples = False
        logger.warning(
            "push_to_hub would upload the text of examples in %s, so none is kept. To keep it, "
            "use a log_dir outside output_dir, or output_dir itself.",
            folder,
        )


def _processes() -> Optional[Replicas]:
    return Replicas() if is_distributed() else None


def _check_supported(trainer: Any) -> None:
    optimizer = getattr(trainer.args.optim, "value", trainer.args.optim)
    if "lomo" in optimizer or "layerwise" in optimizer:
        refuse(_NAME, f"optim='{optimizer}'", "it steps during the backward pass")
    engine = trainer.accelerator.distributed_type.name
    if engine in ("MEGATRON_LM", "XLA"):
        refuse(_NAME, f"distributed type {engine}", "the gradients are not final at its hook")


def _check_own_limits(trainer: Any) -> None:
    check_own_clipping("max_grad_norm", trainer.args.max_grad_norm)
    plugin = getattr(trainer.accelerator.state, "deepspeed_plugin", None)
    limit = plugin.deepspeed_config.get("gradient_clipping") if plugin is not None else None
    if limit not in ("auto", 1):
        check_own_clipping("DeepSpeed's gradient_clipping", limit)


def _decode(trainer: Any, batch: Any) -> List[str]:
    holders = trainer.data_collator, trainer.model
    tokenizer = trainer.processing_class or next(
        filter(None, (getattr(holder, "tokenizer", None) for holder in holders)), None
    )
    return token_text.decode(getattr(tokenizer, "tokenizer", tokenizer), batch)  # A processor's.
