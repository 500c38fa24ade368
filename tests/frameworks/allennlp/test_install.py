"""However AllenNLP is started, a block is never silently ignored."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import venv

import pytest

from tests.support import runs
from tests.support.runs import ROOT, column, config
from tests.support.tensors import NORM

OFF = {"ALLENNLP_CLIP_AUTOLOAD": "0"}


def python(*arguments, cwd, **environment):
    command = [sys.executable, *map(str, arguments)]
    env = {**os.environ, **environment}
    return subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)


def allennlp_process(*arguments, cwd, check=True, **environment):
    """In a new interpreter, since these tests are about what it loads."""
    done = python("-m", "allennlp", *arguments, cwd=cwd, **environment)
    assert not check or done.returncode == 0, (done.stdout + done.stderr)[-5000:]
    return done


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


def test_with_the_hook_off_a_block_is_refused(tmp_path):
    made = runs.write(tmp_path / "run", config(NORM))
    done = allennlp_process("train", made, "-s", "run", cwd=tmp_path, check=False, **OFF)
    assert done.returncode != 0 and "--include-package allennlp_clip" in done.stdout + done.stderr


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


@pytest.mark.parametrize("way", ["wheel", "git", "core"])
def test_an_install_outside_the_checkout_clips(tmp_path, way):
    def run(*command, cwd=tmp_path):
        done = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr[-4000:]

    source, ignored = tmp_path / "source", (".*", "build", "runs", "*.egg-info", "__pycache__")
    shutil.copytree(ROOT, source, symlinks=True, ignore=shutil.ignore_patterns(*ignored))
    if way == "git":
        identity = ["-c", "user.name=test", "-c", "user.email=test@localhost"]
        for command in (["init", "-q"], ["add", "."], [*identity, "commit", "-qm", "All"]):
            run("git", *command, cwd=source)
        target = f"git+file://{source}"
    elif way == "core":
        target = source / "core"
    else:
        run(sys.executable, "-m", "pip", "wheel", "--no-deps", source)
        (target,) = tmp_path.glob("*.whl")

    # It borrows the dependencies. Their .pth files do not run, so the checkout is out of its sight.
    venv.create(tmp_path / "venv")
    own, (packages,) = tmp_path / "venv/bin/python", tmp_path.glob("venv/lib/*/site-packages")
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    run(own, "-m", "pip", "install", "--no-deps", "--ignore-installed", target)
    shutil.rmtree(source)

    for path in [*ROOT.glob("allennlp_clip/**/*.py"), ROOT / "allennlp_clip" / "py.typed"]:
        assert (packages / path.relative_to(ROOT)).is_file()
    run(own, "-m", "allennlp", "train", runs.write(tmp_path / "run", config("auto")), "-s", "run")
    assert any(column(tmp_path / "run", "clipped"))
