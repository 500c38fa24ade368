"""Continues a failed run in a new folder, from its newest checkpoint before the trouble."""

import argparse
import json
import os
import shlex
import shutil
import tempfile
from pathlib import Path
from typing import Any, Dict, Optional

import torch
from allennlp.commands import train
from allennlp.common import Params
from allennlp.common.checks import ConfigurationError

from allennlp_clip.health import verdict
from allennlp_clip.health.checkpoints import Checkpoint, find_checkpoints, healthy_checkpoints
from allennlp_clip.runlog import files
from allennlp_clip.runlog.files import ReportError
from allennlp_clip.runlog.outcome import Outcome, read_outcome
from allennlp_clip.runlog.run import NoStepsError, Run, read_run
from allennlp_clip.runlog.step_log import keep_until
from allennlp_clip.training.config import after_grad_clipping
from allennlp_clip.training.patches import compatibility, guards


def run(args: argparse.Namespace) -> None:
    source, target = args.run, args.serialization_dir
    try:
        _check_folders(source, target)
        config = _new_config(source, _parse_block(args.block))
        log, outcome = _read_log(source), read_outcome(source)
        checkpoint = _choose(source, log, outcome)
    except (ReportError, ConfigurationError) as problem:
        raise SystemExit(f"clip-rescue: {problem}") from None

    block = json.dumps(config["trainer"]["gradient_clipper"])
    print(
        f"Continuing {source} in {target}, from its checkpoint {checkpoint}, with {block}.",
        flush=True,
    )
    _copy_run(source, target, checkpoint, log, outcome)
    (target / "config.json").write_text(json.dumps(config, indent=4), encoding="utf-8")
    train.train_model(
        Params(config),
        str(target),
        recover=True,
        include_package=args.include_package,
        file_friendly_logging=args.file_friendly_logging,
    )


def _check_folders(source: Path, target: Path) -> None:
    if not (source / "config.json").is_file():
        raise ReportError(f"{source} has no config.json. Give the folder that followed `train -s`.")
    if source.resolve() in (target.resolve(), *target.resolve().parents):
        raise ReportError(f"-s is {target}, but must be outside {source}, which is left untouched.")
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise ReportError(
            f"-s is {target}, which is not an empty folder. Name a new one. To go on with an "
            "earlier rescue, run: "
            + shlex.join(
                ["allennlp", "train", f"{target}/config.json", "-s", str(target), "--recover"]
            )
        )


def _parse_block(given: str) -> Any:
    """Also takes a bare type, or the whole line that the report prints."""
    text = Path(given).read_text("utf-8-sig") if os.path.isfile(given) else given
    text = text.strip().rstrip(",")
    if text.isidentifier():
        return {"type": text}
    is_line = text.startswith("gradient_clipper")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "block.jsonnet")
        path.write_text(f"{{ {'' if is_line else 'gradient_clipper:'} {text}\n}}", "utf-8")
        try:
            block = Params.from_file(path).as_dict(quiet=True).get("gradient_clipper")
        except (RuntimeError, ValueError):
            block = None
    if block is None:
        raise ReportError(
            f"--block is {given!r}, but must be Jsonnet such as \"{{type: 'auto'}}\"."
        )
    return block


def _new_config(source: Path, block: Any) -> Dict[str, Any]:
    config = files.read_json(source / "config.json")
    if not isinstance(config, dict) or not isinstance(config.get("trainer"), dict):
        raise ReportError(f"{source / 'config.json'} is not the config of an AllenNLP run.")
    trainer = config["trainer"]
    earlier = trainer.get("gradient_clipper")
    if isinstance(earlier, dict) and isinstance(block, dict) and "log_examples" in earlier:
        block = {"log_examples": earlier["log_examples"], **block}
    if trainer.get("grad_clipping") is not None:  # It may not stand beside a block.
        block = after_grad_clipping(trainer.pop("grad_clipping"), block)
    trainer["gradient_clipper"] = block
    guards.check_config(config)
    return config


def _read_log(source: Path) -> Optional[Run]:
    try:
        return read_run(str(source))
    except NoStepsError:
        return None


def _choose(source: Path, log: Optional[Run], outcome: Outcome) -> Checkpoint:
    trouble, bad_epoch = log and verdict.find_trouble(log), verdict.first_bad_epoch(outcome)
    healthy = healthy_checkpoints(source, log, outcome)
    if outcome.finished and not trouble and not bad_epoch and healthy:
        raise ReportError(
            f"{source} finished with no sign of trouble, so there is nothing to rescue."
        )
    if trouble:
        print(f"The trouble began at step {trouble.step}. {trouble.evidence}")
    elif bad_epoch:
        print(verdict.describe(bad_epoch, outcome))
    for checkpoint in healthy:
        if _is_sound(source, checkpoint):
            return checkpoint
    count = len(find_checkpoints(source))
    cause = (
        f"all {count} that it has are damaged or from after the trouble began"
        if count
        else "it has none"
    )
    raise ReportError(
        f"No healthy checkpoint is left in {source}: {cause}. Start again with "
        "gradient_clipper: { type: 'auto' }. To keep more checkpoints, set the checkpointer's "
        "save_every_num_batches or keep_most_recent_by_count."
    )


def _load(path: Path) -> Dict[str, Any]:
    compatibility.allow_numpy_scalars()
    return torch.load(path, map_location="cpu")


def _is_sound(source: Path, checkpoint: Checkpoint) -> bool:
    """Whether it was written whole, and no weight is NaN. A mask may well hold infinities."""
    try:
        for path in checkpoint.paths(source, "training"):
            _load(path)
        states = map(_load, checkpoint.paths(source, "model"))
        weights = (value for state in states for value in state.values())
        return not any(isinstance(each, torch.Tensor) and each.isnan().any() for each in weights)
    except Exception as error:  # Each stage of unpickling has errors of its own.
        print(f"Passing over the checkpoint {checkpoint}, which cannot be read: {error!r:.200}")
        return False


def _copy_run(
    source: Path, target: Path, checkpoint: Checkpoint, log: Optional[Run], outcome: Outcome
) -> None:
    """Leaves in `target` the run as it was at the checkpoint. Links would tie it to `source`."""
    target.mkdir(parents=True, exist_ok=True)
    if (source / "vocabulary").is_dir():
        shutil.copytree(source / "vocabulary", target / "vocabulary", copy_function=shutil.copyfile)
        (target / "vocabulary").chmod(target.stat().st_mode)
    for epoch in outcome.epochs:
        if epoch.number < checkpoint.epochs:
            name = f"metrics_epoch_{epoch.number}.json"
            shutil.copyfile(source / name, target / name)
    if log is not None:
        keep_until(checkpoint.steps(log), target / files.LOG_NAME, source / files.LOG_NAME)
        keep_until(checkpoint.steps(log), target / files.EXAMPLES_NAME, files.find_examples(source))

    last = (
        files.read_json(source / f"metrics_epoch_{outcome.epochs[-1].number}.json")
        if outcome.epochs
        else {}
    )
    best_is_earlier = (last.get("best_epoch") or 0) < checkpoint.epochs
    for weights, path in zip(*(checkpoint.paths(source, kind) for kind in ("model", "training"))):
        shutil.copyfile(weights, target / weights.name)
        state = _load(path)
        if state.get("best_model_filename") is not None or checkpoint.epochs:
            best = Path(state.get("best_model_filename") or "best.th").name
            is_kept = best_is_earlier and (source / best).is_file()
            shutil.copyfile(source / best if is_kept else weights, target / best)
            state["best_model_filename"] = str(target / best)
        torch.save(state, target / path.name)
