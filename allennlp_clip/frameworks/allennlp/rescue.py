"""Continues a failed run in a new folder, from its newest checkpoint before the trouble."""

import argparse
import json
import os
import re
import shlex
import shutil
import tempfile
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, Dict, Iterable, Optional

import torch

from allennlp.commands import train
from allennlp.common import Params
from allennlp.common.checks import ConfigurationError
from allennlp.common.params import parse_overrides, with_overrides
from allennlp_clip.diagnosis.observations import Diagnosis
from allennlp_clip.frameworks.allennlp.config import after_grad_clipping
from allennlp_clip.frameworks.allennlp.patches import compatibility, guards
from allennlp_clip.reporting import advice
from allennlp_clip.reporting.examination import diagnose_run
from allennlp_clip.reporting.readers.allennlp import Position, epochs_in, positions
from allennlp_clip.reporting.report import report
from allennlp_clip.reporting.run import Run, flattened
from allennlp_clip.reporting.sources import Source
from allennlp_clip.rules.config.blocks import as_settings
from allennlp_clip.storage.log import examples, files
from allennlp_clip.storage.log.decoding import ReportError, read_text
from allennlp_clip.storage.log.step_log import keep_until


def run(args: argparse.Namespace) -> None:
    """Copies a failed run up to its last healthy checkpoint, and trains on from there."""
    source, target = args.run, args.serialization_dir
    try:
        _check_folders(source, target)
        given = None if args.block is None else _parse_block(args.block)
        failed = Source(str(source)).read()[-1]
        diagnosis = diagnose_run(failed)
        config = _new_config(source, given or advice.block_for(failed, diagnosis), args.overrides)
        checkpoint = _choose(failed, diagnosis)
        changes = _changes(files.read_json(source / "config.json"), config)
        _check_changes(changes if checkpoint else {})
    except (ReportError, ConfigurationError) as problem:
        raise SystemExit(f"clip-rescue: {problem}") from None

    block = json.dumps(config["trainer"]["gradient_clipper"])
    origin = "its start, since it never trained well"
    origin = origin if checkpoint is None else f"its checkpoint {checkpoint}"
    print(f"Continuing {source} in {target}, from {origin}, with {block}.")
    print(*(f"  {key}: {change}" for key, change in changes.items()), sep="\n", flush=True)
    if checkpoint is not None:
        # Whole or not at all, so that the command can be run again after a kill.
        draft = target.resolve().with_name(f".{target.resolve().name}.copying")
        shutil.rmtree(draft, ignore_errors=True)
        block_settings = as_settings(config["trainer"]["gradient_clipper"])
        _copy_run(failed, draft, target, checkpoint, block_settings)
        (draft / "config.json").write_text(json.dumps(config, indent=4), encoding="utf-8")
        with suppress(FileNotFoundError):
            target.resolve().rmdir()
        draft.rename(target.resolve())
    try:
        train.train_model(
            Params(config),
            str(target),
            recover=checkpoint is not None,
            include_package=args.include_package,
            file_friendly_logging=args.file_friendly_logging,
        )
    finally:
        with suppress(ReportError):
            print(_health(target), flush=True)


def _changes(old: Dict[str, Any], new: Dict[str, Any]) -> Dict[str, str]:
    both = flattened(old), flattened(new)
    changed = (key for key in {**both[0], **both[1]} if both[0].get(key) != both[1].get(key))
    return {
        key: " -> ".join(
            json.dumps(settings[key]) if key in settings else "unset" for settings in both
        )
        for key in changed
    }


def _check_changes(changes: Iterable[str]) -> None:
    for key in changes:
        if re.match(r"trainer\.(optimizer|(learning_rate|momentum)_scheduler)\b", key):
            raise ReportError(
                f"--overrides changes {key}, but the checkpoint would set that again. To lower the "
                "rate, put max_learning_rate in --block. For any other change, train anew."
            )


def _health(folder: Path) -> str:
    found = report(folder)
    score = found.validation and found.validation["value"]
    result = f" Validation {found.validation['metric']} is {score:.3g}." if score else ""
    if found.verdict["word"] in ("healthy", "overfitting"):
        return f"The rescued run is healthy.{result}"
    command = shlex.join(["allennlp", "clip-report", str(folder)])
    return f"The rescued run does not look healthy.{result} To see why, run: {command}"


def _check_folders(source: Path, target: Path) -> None:
    """Refuses a source that is no run, and a target that is inside it or not empty."""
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
    """Parses `--block`: Jsonnet, a file of it, a bare type, or the line that the report prints."""
    text = read_text(Path(given)) if os.path.isfile(given) else given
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


def _new_config(source: Path, block: Any, overrides: str) -> Dict[str, Any]:
    """Returns the failed run's config with the new block and the overrides, checked."""
    config = files.read_json(source / "config.json")
    if not isinstance(config, dict) or not isinstance(config.get("trainer"), dict):
        raise ReportError(f"{source / 'config.json'} is not the config of an AllenNLP run.")
    if block is None:
        raise ReportError(
            f"{source} failed under the block that would be advised. Look for the cause in its "
            "data or its loss, or give a block of your own with --block."
        )
    trainer = config["trainer"]
    earlier = trainer.get("gradient_clipper")
    if isinstance(earlier, dict) and isinstance(block, dict):
        kept = {key: earlier[key] for key in ("log_examples", "callbacks") if key in earlier}
        block = {**kept, **block}
    if trainer.get("grad_clipping") is not None:  # It may not stand beside a block.
        block = after_grad_clipping(trainer.pop("grad_clipping"), block)
    trainer["gradient_clipper"] = block
    try:
        config = with_overrides(config, parse_overrides(overrides))
    except (RuntimeError, ValueError) as error:
        raise ReportError(f"--overrides cannot be applied: {error}") from None
    guards.check_config(config)
    return config


def _choose(run: Run, diagnosis: Diagnosis) -> Optional[Position]:
    """Returns the checkpoint to go on from, or `None` for the start of the run."""
    source = run.folder
    if run.finished and not diagnosis.has_failed and diagnosis.code != "setback":
        raise ReportError(
            f"{source} finished with no sign of a failure, so there is nothing to rescue."
        )
    if diagnosis.has_failed:
        print(f"The trouble began at {run.when(diagnosis.since)}. {diagnosis.explanation}")
        if run.is_at_the_start(diagnosis.since):
            return None
    healthy = list(map(Position.of, advice.healthy_checkpoints(run, diagnosis)))
    if run.log is None:  # Only whole epochs have metrics to vouch for them.
        healthy.sort(key=lambda position: position.batches > 0)
    for checkpoint in healthy:
        if _is_usable(source, checkpoint):
            return checkpoint
    count = len(positions(source))
    cause = (
        f"all {count} that it has are damaged or from after the trouble began"
        if count
        else "it has none"
    )
    raise ReportError(
        f"No healthy checkpoint is left in {source}: {cause}. Start again with "
        f"gradient_clipper: {json.dumps(advice.block_for(run, diagnosis))}. To keep more "
        "checkpoints, set the checkpointer's save_every_num_batches or keep_most_recent_by_count."
    )


def _load(path: Path) -> Dict[str, Any]:
    compatibility.allow_numpy_scalars()
    return torch.load(path, map_location="cpu")


def _is_usable(source: Path, checkpoint: Position) -> bool:
    """
    Returns whether it was written whole, and no weight is NaN. A mask may well hold infinities.
    """
    try:
        for path in checkpoint.paths(source, "training"):
            _load(path)
        states = map(_load, checkpoint.paths(source, "model"))
        weights = (value for state in states for value in state.values())
        return not any(
            isinstance(weight, torch.Tensor) and weight.isnan().any() for weight in weights
        )
    except Exception as error:  # Each stage of unpickling has errors of its own.
        print(f"Passing over the checkpoint {checkpoint}, which cannot be read: {error!r:.200}")
        return False


def _copy_run(run: Run, draft: Path, target: Path, checkpoint: Position, block: Any) -> None:
    """Leaves in `draft` the run as it was at the checkpoint. Links would tie it to its source."""
    source = run.folder
    draft.mkdir(parents=True)
    if (source / "vocabulary").is_dir():
        shutil.copytree(source / "vocabulary", draft / "vocabulary", copy_function=shutil.copyfile)
        (draft / "vocabulary").chmod(draft.stat().st_mode)
    epochs = epochs_in(source)
    for name in (f"metrics_epoch_{number}.json" for number in epochs if number < checkpoint.epochs):
        shutil.copyfile(source / name, draft / name)
    log = files.find(source / files.LOG_NAME)
    spikes = files.find_examples(source)
    if run.log is not None and log is not None:
        keep_until(checkpoint.steps(run.log), draft / files.LOG_NAME, partial(files.records, log))
    if run.log is not None and spikes is not None:
        kept = partial(examples.copied, spikes, block)
        keep_until(checkpoint.steps(run.log), draft / files.EXAMPLES_NAME, kept)

    last_best = epochs[max(epochs)].get("best_epoch") if epochs else None
    for weights, path in zip(*(checkpoint.paths(source, kind) for kind in ("model", "training"))):
        shutil.copyfile(weights, draft / weights.name)
        state = _load(path)
        tracker = state["metric_tracker"]
        best = Path(state.get("best_model_filename") or "best.th").name
        if tracker["best_epoch"] is not None:
            place = f"_e{tracker['best_epoch'] + 1}_b0"
            own = source / re.sub(r"_e\d+_b\d+", place, weights.name)
            found = source / best if tracker["best_epoch"] == last_best else own
            shutil.copyfile(found if found.is_file() else weights, draft / best)
            state["best_model_filename"] = str(target / best)
            if not found.is_file():  # That epoch's weights are gone, so the next is the best.
                tracker.update(best_so_far=None, best_epoch=None, best_epoch_metrics={})
        torch.save(state, draft / path.name)
