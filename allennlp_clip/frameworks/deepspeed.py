"""Gradient clipping for a DeepSpeed engine, on each rank's own fragments of the gradients."""

from contextlib import ExitStack
from pathlib import Path
from typing import Any, Callable, Dict, Optional

from allennlp_clip.callbacks.batches import Describe
from allennlp_clip.frameworks.shared import (
    STATE_KEY,
    check_own_clipping,
    claim,
    refuse,
    require_hooks,
)
from allennlp_clip.frameworks.zero import optimizer_for
from allennlp_clip.gradients.optim.rates import RateSetting
from allennlp_clip.patching import Patches, do_nothing, patched
from allennlp_clip.pipeline import Block, Folder, Pipeline
from allennlp_clip.results import NONFINITE_GRADIENT, ClipResult
from allennlp_clip.rules.running.ownership import clipper_for_new_run


def attach(
    block: Block,
    engine: Any,
    log_dir: Folder = None,
    *,
    describe_batch: Optional[Describe] = None,
    averages: Any = None,
) -> Pipeline:
    """
    Makes a DeepSpeed engine clip as the block says, and save our state in its checkpoints.

    Call it after `deepspeed.initialize`, and before `engine.load_checkpoint`. The step log goes
    by default to the output folder of the engine's monitor, if it has one.
    """
    pipeline = Pipeline(
        clipper_for_new_run(block),
        _monitor_folder(engine) if log_dir is None else log_dir,
        describe_batch,
    )
    pipeline.framework = "deepspeed"
    connect(pipeline, engine, pipeline.patches, averages=averages)
    pipeline.resume(None, engine.global_steps)

    def save(
        stock: Callable,
        save_dir: Any,
        tag: Any = None,
        client_state: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        pipeline.note_checkpoint(Path(save_dir, str(tag or f"global_step{engine.global_steps}")))
        return stock(
            save_dir,
            tag,
            {**(client_state or {}), STATE_KEY: pipeline.state_dict()},
            *args,
            **kwargs,
        )

    def load(stock: Callable, *args: Any, **kwargs: Any) -> Any:
        given = RateSetting.of(engine.basic_optimizer)
        path, client_state = stock(*args, **kwargs)
        saved = (client_state or {}).pop(STATE_KEY, None)
        if path is not None and engine.global_steps:  # It stays 0 if only weights were loaded.
            pipeline.resume(saved, engine.global_steps)
            pipeline.checks.note_load(given, RateSetting.of(engine.basic_optimizer))
        return path, client_state

    def step(stock: Callable, *args: Any, **kwargs: Any) -> None:
        stock(*args, **kwargs)
        if engine.monitor.enabled and engine.global_rank == 0:
            metrics = pipeline.take_metrics()
            engine.monitor.write_events([(k, v, engine.global_samples) for k, v in metrics.items()])

    pipeline.patches.add(engine, "save_checkpoint", save)
    pipeline.patches.add(engine, "load_checkpoint", load)
    pipeline.patches.add(engine, "_take_model_step", step)
    return pipeline


def connect(
    pipeline: Pipeline,
    engine: Any,
    patches: Patches,
    log_dir: Folder = None,
    line_in_log: Callable[[], Dict[str, Any]] = dict,
    averages: Any = None,
) -> None:
    """Clips on each of the engine's steps. The caller sees to checkpoints and loggers."""
    require_hooks("DeepSpeed", engine, "_take_model_step", "_config", "basic_optimizer")
    _check_supported(engine)
    optimizer = optimizer_for(engine)
    pipeline.bind(optimizer.parameters, optimizer, optimizer.processes)
    keeps_own_limit = pipeline.clipper.only_watches()
    if not keeps_own_limit:
        check_own_clipping("DeepSpeed's gradient_clipping", engine.gradient_clipping())
    action, scaler = pipeline.clipper.run_settings.on_divergence, optimizer.loss_scaler
    if action == "rollback" and not optimizer.can_be_restored:
        refuse("DeepSpeed", "partial offload", "a roll-back would miss its backup_optimizer")
    if pipeline.clipper.run_settings.max_attention_logit is not None:
        refuse("DeepSpeed", "max_attention_logit", "it steps flat copies of the weights")
    claim(engine, patches)
    if getattr(scaler, "raise_error_at_min_scale", False):  # The block's own limit takes over.
        scaler.raise_error_at_min_scale = False
        patches.on_removal(lambda: setattr(scaler, "raise_error_at_min_scale", True))
    pipeline.start(
        optimizer.parameters,
        optimizer,
        optimizer.scaler,
        process_group=optimizer.processes,
        log_dir=log_dir,
        module=engine.module,
        engine=optimizer,
        averages=averages,
    )
    if not keeps_own_limit:
        engine._config.gradient_clipping = 0.0

    def backward(
        stock: Callable, loss: Any, retain_graph: bool = False, scale_wrt_gas: bool = True
    ) -> Any:
        batches = engine.gradient_accumulation_steps() if scale_wrt_gas else 1
        pipeline.observe(loss if batches == 1 else loss.detach().float() / batches)
        return stock(loss, retain_graph, scale_wrt_gas)

    def step(stock: Callable, *args: Any, **kwargs: Any) -> None:
        if hasattr(engine.optimizer, "clip_grad"):  # Each checkpoint brings its own back.
            engine.optimizer.clip_grad = engine.gradient_clipping()
        with pipeline.closing_on_error(), ExitStack() as during_step:
            optimizer.fetch_gradients()
            result = pipeline.before_step(
                optimizer.parameters,
                optimizer,
                optimizer.scaler,
                loss_scale=optimizer.loss_scale(),
                process_group=optimizer.processes,
                log=line_in_log(),
            )
            optimizer.release_gradients()
            if result.skipped:
                optimizer.skip(during_step, is_overflow=result.reason == NONFINITE_GRADIENT)
                during_step.enter_context(patched(engine, "clip_fp32_gradients", do_nothing))
            if keeps_own_limit and optimizer.scaler is not None:  # We have unscaled them.
                during_step.enter_context(patched(optimizer.scaler, "unscale_", do_nothing))
            stock(*args, **kwargs)
            _show_lowered_rate(engine, pipeline.after_step())
        engine._global_grad_norm = result.norm

    patches.add(engine, "backward", backward)
    patches.add(engine, "_take_model_step", step)


def _show_lowered_rate(engine: Any, result: Optional[ClipResult]) -> None:
    """Prints the rate in force after each of the engine's own lines on its rate."""
    every = engine.steps_per_print()
    step = engine.global_steps
    if every and step % every == 0 and result is not None and result.lowered_rate is not None:
        from deepspeed.utils import log_dist

        log_dist(f"step={step}, lr_in_force={result.lowered_rate:.3g}", ranks=[0])


def _check_supported(engine: Any) -> None:
    """Refuses the features under which we could not clip rightly."""
    features = {
        "pipeline parallelism": getattr(engine, "pipeline_parallelism", False),
        "tensor and sequence parallelism": engine.mpu is not None or engine.mp_world_size > 1,
        "mixture of experts": getattr(engine, "has_moe_layers", False),
        "1-bit optimizers": not engine.enable_backward_allreduce,
        "NVMe offload": getattr(engine.optimizer, "swap_optimizer", False),
        "ZenFlow": getattr(engine, "zenflow", False),
        "Muon": "muon" in type(engine.basic_optimizer).__name__.lower(),
    }
    for feature, is_on in features.items():
        if is_on:
            refuse("DeepSpeed", feature, "its gradients are not all in place when the engine steps")
    if getattr(engine.optimizer, "torch_autocast_gradscaler", None) is not None:
        refuse(
            "DeepSpeed",
            "torch_autocast in float16 under ZeRO",
            "it unscales each group alone. Use bfloat16",
        )


def _monitor_folder(engine: Any) -> Optional[str]:
    monitors = (getattr(engine.monitor, name, None) for name in ("tb_monitor", "csv_monitor"))
    return next((monitor.output_path or "." for monitor in monitors if monitor is not None), None)
