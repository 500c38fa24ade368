"""Whole `allennlp train` commands: `auto` against the stock trainer with `grad_norm`."""

import compileall
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any, Dict, Optional

from allennlp.common import Params

import allennlp_clip
from benchmarks.timing import header, race, row
from study import corpus

TAGGER = Path(__file__).resolve().parents[1] / "training_config" / "tagger.libsonnet"


def tagger(data: Optional[Path], folder: Path) -> Dict[str, Any]:
    """The study's tagger on a treebank, or else the example tagger on its generated data."""
    config = Params.from_file(TAGGER).as_dict(quiet=True)
    if data is None:
        return config
    treebank = corpus.load(data)
    for key, sentences in [("train", treebank.train), ("validation", treebank.dev)]:
        lines = ["\t".join(f"{word}###{tag}" for word, tag in words) + "\n" for words in sentences]
        (folder / key).write_text("".join(lines), encoding="utf-8")
        config[f"{key}_data_path"] = str(folder / key)
    config["dataset_reader"] = {
        "type": "sequence_tagging",
        "token_delimiter": "\t",
        "token_indexers": {"tokens": {"type": "single_id", "lowercase_tokens": True}},
    }
    config.update(datasets_for_vocab_creation=["train"], vocabulary={"min_count": {"tokens": 2}})
    for key, size in [("data_loader", 16), ("validation_data_loader", 256)]:
        sampler = {"type": "bucket", "batch_size": size, "sorting_keys": ["tokens"]}
        config[key] = {"batch_sampler": sampler}
    config["trainer"]["num_epochs"] = 4
    return config


def main(data: Optional[Path]) -> None:
    compileall.compile_dir(Path(allennlp_clip.__file__).parent, quiet=1)  # As pip's install does.
    with tempfile.TemporaryDirectory() as folder:
        config = Path(folder, "config.json")
        config.write_text(json.dumps(tagger(data, Path(folder))))

        def train(overrides: Dict[str, Any], autoload: str) -> None:
            arguments = ["train", str(config), "-s", f"{folder}/run", "-f"]
            subprocess.run(
                [sys.executable, "-m", "allennlp", *arguments, "-o", json.dumps(overrides)],
                env={**os.environ, "ALLENNLP_CLIP_AUTOLOAD": autoload},
                capture_output=True,
                check=True,
            )

        runners = {
            "stock": lambda: train({"trainer.grad_norm": 0.25}, "0"),
            "ours": lambda: train({"trainer.gradient_clipper": {"type": "auto"}}, "1"),
        }
        header("A whole run, in ms", "Data", "Stock `grad_norm: 0.25`", "`auto`", "Ratio")
        times = race(runners, rounds=7, warmup=1)
    ratio = f"{times.ratio('ours', 'stock'):.2f}"
    row(data.name if data else "generated", times.ms("stock"), times.ms("ours"), ratio)
