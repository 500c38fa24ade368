import argparse
import logging
import platform
import sys
from pathlib import Path

import torch

from allennlp_clip.registry import HAS_ALLENNLP
from benchmarks import (
    adapters,
    calls,
    cluster,
    commands,
    extremes,
    inside,
    resources,
    small_step,
    watching,
)

PARTS = [
    "calls",
    "resources",
    "extremes",
    "commands",
    "whole_run",
    "adapters",
    "watching",
    "small_step",
    "cluster",
    "inside",
]

if __name__ == "__main__":
    parser = argparse.ArgumentParser("benchmarks")
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)}; by default, all")
    parser.add_argument("--data", type=Path, help="a folder of CoNLL-U files, for whole_run")
    parser.add_argument("--device", default="cpu", help="for calls")
    args = parser.parse_args()
    logging.disable(logging.WARNING)  # The made-up gradients would set off the warnings.
    if not set(args.parts) <= set(PARTS):
        parser.error(f"the parts are {', '.join(PARTS)}")
    runners = {
        "calls": lambda: calls.main(args.device),
        "resources": resources.main,
        "extremes": extremes.main,
        "commands": commands.main,
        "whole_run": lambda: print("\nThe whole run needs AllenNLP."),
        "adapters": adapters.main,
        "watching": watching.main,
        "small_step": small_step.main,
        "cluster": cluster.main,
        "inside": inside.main,
    }
    if HAS_ALLENNLP:
        from benchmarks import whole_run
        from study import corpus

        runners["whole_run"] = lambda: whole_run.main(args.data)
        try:
            if args.data is not None:  # Fails now, and not after the other benchmarks.
                corpus.load(args.data)
        except corpus.CorpusError as error:
            sys.exit(str(error))
    where = (
        f"{torch.get_num_threads()} CPU threads"
        if args.device == "cpu"
        else torch.cuda.get_device_name()
    )
    print(f"Python {platform.python_version()}, torch {torch.__version__}, {where}")
    for part in args.parts or PARTS:
        runners[part]()
