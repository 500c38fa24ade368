import json
import sys
from pathlib import Path
from unittest import mock

import torch.distributed as dist

from allennlp_clip.reporting.command import main

ROOT = Path(__file__).resolve().parents[2]
FORMAT_1 = ROOT / "tests" / "fixtures" / "format_1"


def clip_report(*arguments):
    with mock.patch.object(sys, "argv", ["clip-report", *map(str, arguments)]):
        main()


def write_log(
    folder, norms, thresholds=None, rule="norm", error=None, name="layer.weight", losses=None
):
    """A run's folder, as training would leave it. A norm of None is a skipped step."""
    folder.mkdir(exist_ok=True)
    if not isinstance(thresholds, list):
        thresholds = [thresholds] * len(norms)
    lines, block = [], rule if isinstance(rule, dict) else {"type": rule}
    for step, (norm, threshold) in enumerate(zip(norms, thresholds), 1):
        record = {"step": step, "epoch": 0, "norm": norm, "threshold": threshold, "largest": name}
        record.update(clipped=bool(norm and threshold and norm > threshold), skipped=norm is None)
        if losses is not None:
            record["loss"] = losses[step - 1]
        lines.append(json.dumps({**record, "clipper": block} if step == 1 else record))
    (folder / "gradient_clipping.jsonl").write_text("\n".join(lines) + "\n")
    (folder / ("gradient_clipping_error.txt" if error else "metrics.json")).write_text(
        error or "{}"
    )
    return folder


def steps(folder):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    wait = dist.barrier if dist.is_initialized() else lambda: None  # The first rank writes it.
    wait()
    lines = (folder / "gradient_clipping.jsonl").read_text().splitlines()
    wait()
    return [json.loads(line, parse_constant=refuse) for line in lines]


def column(folder, key):
    return [step[key] for step in steps(folder)]
