"""However AllenNLP is started, a block is never silently ignored."""

import json
import os
import shutil
import subprocess
import sys
import zipfile

import pytest

from tests.support import runs
from tests.support.runs import ROOT, allennlp_process, column, config
from tests.support.tensors import NORM

OFF = {"ALLENNLP_CLIP_AUTOLOAD": "0"}


def python(*arguments, cwd, **environment):
    command = [sys.executable, *map(str, arguments)]
    env = {**os.environ, **environment}
    return subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)


@pytest.mark.parametrize("way", ["hook", "flag", "file"])
def test_each_way_to_load_the_plugin(tmp_path, way):
    flags = ["--include-package", "allennlp_clip"] if way == "flag" else []
    if way == "file":
        (tmp_path / ".allennlp_plugins").write_text("allennlp_clip\n")
    arguments = ["train", runs.write(tmp_path / "run", config(NORM)), "-s", "run", *flags]
    done = allennlp_process(*arguments, cwd=tmp_path, **({} if way == "hook" else OFF))
    assert done.stdout.count("Gradient clipper: norm(max_norm=1.0") == 1
    assert len(column(tmp_path / "run", "step")) == 20


def test_workers_load_it_from_any_folder(tmp_path):
    made = runs.write(tmp_path / "run", runs.on_two_ranks(config(NORM)))
    allennlp_process("train", made, "-s", "run", cwd=tmp_path)
    assert "Gradient clipper" in (tmp_path / "run" / "out_worker1.log").read_text()


def test_a_script_that_never_loads_plugins_still_clips(tmp_path):
    script = "from allennlp.commands.train import *; train_model_from_file('run.json', 'run')"
    runs.write(tmp_path / "run", config(NORM))
    done = python("-c", script, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert len(column(tmp_path / "run", "step")) == 20


def test_the_named_trainer_fails_loudly_without_the_plugin(tmp_path):
    made = runs.write(tmp_path / "run", config(NORM, type="clipping_gradient_descent"))
    done = allennlp_process("train", made, "-s", "run", cwd=tmp_path, check=False, **OFF)
    assert done.returncode != 0 and "clipping_gradient_descent not in" in done.stdout + done.stderr


def test_the_archive_predicts_without_the_plugin(tmp_path):
    run = runs.train(tmp_path / "run", config(NORM, type="clipping_gradient_descent"))
    script = (
        "import sys, json; from allennlp.models.archival import load_archive;"
        "from allennlp.data import Token; archive = load_archive('run/model.tar.gz');"
        "instance = archive.dataset_reader.text_to_instance([Token('the'), Token('river')]);"
        "archive.dataset_reader.apply_token_indexers(instance);"
        "tags = archive.model.forward_on_instance(instance)['tags'];"
        "print(json.dumps([tags, 'allennlp_clip' in sys.modules]))"
    )
    done = python("-c", script, cwd=run.parent, **OFF)
    assert json.loads(done.stdout) == [["DET", "NOUN"], False], done.stderr


def test_the_hook_imports_nothing_else(tmp_path):
    script = "import sys, os; a = set(sys.modules); import _allennlp_clip_hook as h; h.install();"
    done = python("-S", "-c", script + "print(*set(sys.modules) - a)", cwd=ROOT)
    assert done.stdout.split() == ["_allennlp_clip_hook"]


def test_a_built_wheel_has_the_hook_and_every_module(tmp_path):
    source = tmp_path / "source"
    shutil.copytree(
        ROOT,
        source,
        symlinks=True,
        ignore=shutil.ignore_patterns(".*", "build", "runs", "*.egg-info"),
    )
    done = python("-m", "pip", "wheel", "--no-deps", "-w", tmp_path, source, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    names = set(zipfile.ZipFile(next(tmp_path.glob("*.whl"))).namelist())
    modules = {path.relative_to(ROOT).as_posix() for path in ROOT.glob("allennlp_clip/**/*.py")}
    extras = {"allennlp_clip.pth", "_allennlp_clip_hook.py", "allennlp_clip/py.typed"}
    assert {name for name in names if ".dist-info/" not in name} == modules | extras
