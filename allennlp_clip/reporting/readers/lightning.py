"""Finds Lightning's checkpoints, and where each stands among the steps of a log."""

import re
from functools import lru_cache
from pathlib import Path
from typing import List, Optional, Tuple

import torch

from allennlp_clip.storage.log.outcome import Checkpoint

NAME = "metrics.csv"


def checkpoints(folder: Path, is_by_our_steps: bool) -> List[Checkpoint]:
    """
    Returns the checkpoints, each with its step in the log.

    Lightning has several counts of steps, which differ under manual optimization. A checkpoint's
    name has one, its loggers use another, and our own log counts those of one optimizer.
    """
    found = []
    for path in (*folder.glob("*.ckpt"), *folder.glob("checkpoints/*.ckpt")):
        logged, ours = _counts(path, path.stat().st_mtime)
        named = re.search(r"step[=_-]?(\d+)", path.name)
        step = (ours if is_by_our_steps else logged) or (named and int(named[1]))
        found += [Checkpoint(step, path)] if step else []
    return sorted(found)


@lru_cache(maxsize=1024)
def _counts(path: Path, written: float) -> Tuple[Optional[int], Optional[int]]:
    """Reads a checkpoint's counts of steps, without reading its weights or running its code."""
    try:
        saved = torch.load(path, map_location="meta", weights_only=True, mmap=True)
        loop = saved["loops"]["fit_loop"]
        batches = loop["epoch_loop.batch_progress"]["total"]
        # One that is saved at the end of a batch comes before that batch has been counted.
        is_behind = batches["ready"] > batches["completed"]
        logged = loop["epoch_loop.state_dict"]["_batches_that_stepped"] + is_behind
        own = saved["callbacks"].get("GradientClipping", {}).get("pipelines")
        return logged, own[0]["clipper"]["steps"] if own else None
    except Exception:  # Each stage of unpickling has errors of its own. The name must do.
        return None, None
