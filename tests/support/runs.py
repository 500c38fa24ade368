"""Runs the `allennlp` command, in this process or in a real one, and reads what it wrote."""

import json
import sys
from pathlib import Path
from unittest import mock

import torch
from allennlp.commands import main
from allennlp.common import Params

from allennlp_clip.gradients.tensors.compat import TORCH  # noqa: F401
from tests.support.logs import ROOT, column, steps  # noqa: F401
from tests.support.processes import free_port, run_module
from tests.support.tensors import needs_torch_2  # noqa: F401

CONFIGS = ROOT / "training_config"
STEPS = 10  # In each epoch of `config()`.


def config(block=None, **trainer):
    """A stable, unshuffled run, for which AllenNLP's own recovery is exact."""
    made = Params.from_file(CONFIGS / "tagger.libsonnet").as_dict(quiet=True)
    made["dataset_reader"]["max_instances"] = 8 * STEPS
    made["data_loader"] = {"batch_size": 8}
    del made["validation_data_path"]
    made["trainer"] = {
        "num_epochs": 2,
        "cuda_device": -1,
        "optimizer": {"type": "adam", "lr": 0.01},
        "run_confidence_checks": False,
        **({"gradient_clipper": block} if block is not None else {}),
        **trainer,
    }
    return made


def on_two_ranks(made, **distributed):
    made["distributed"] = {"cuda_devices": [-1, -1], **distributed}
    made["distributed"]["primary_port"] = free_port()
    del made["trainer"]["cuda_device"]
    return made


def allennlp(*arguments):
    with mock.patch.object(sys, "argv", ["allennlp", *map(str, arguments)]):
        main()


def allennlp_process(*arguments, cwd=None, check=True, **environment):
    done = run_module("allennlp", arguments, cwd, **environment)
    assert not check or done.returncode == 0, (done.stdout + done.stderr)[-5000:]
    return done


def write(folder, made):
    path = Path(f"{folder}.json")
    path.write_text(json.dumps(made))
    return path


def train(folder, made, *flags):
    allennlp("train", write(folder, made), "-s", folder, *flags)
    return folder


def train_process(folder, made, *flags, **options):
    plugins = ["--include-package", "tests.support.plugins"]
    arguments = ["train", write(folder, made), "-s", folder, *plugins, *flags]
    return allennlp_process(*arguments, cwd=ROOT, **options)


def metrics(folder, name="metrics.json"):
    return json.loads((folder / name).read_text())


def snapshot(folder, rank=0):
    return torch.load(f"{folder}.rank{rank}")


def assert_same_weights(first, second):
    assert first.keys() == second.keys()
    for name in first:
        assert torch.equal(first[name], second[name]), name
