"""The second distribution: the same package, without AllenNLP."""

import json
import os
import shutil
import subprocess
import sys
import zipfile
from importlib.util import find_spec
from pathlib import Path

import pytest

import allennlp_clip
from allennlp_clip.registry import HAS_ALLENNLP
from tests.support.logs import ROOT, column, write_log
from tests.support.processes import free_port

pytestmark = pytest.mark.slow

core_only = pytest.mark.skipif(HAS_ALLENNLP, reason="needs an install without AllenNLP")


def python(*arguments, cwd=None):
    done = subprocess.run(
        [sys.executable, *map(str, arguments)], cwd=cwd, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-4000:]
    return done.stdout


@core_only
@pytest.mark.parametrize("way", ["checkout", "no links", "git"])
def test_a_wheel_has_every_module_and_the_hook_and_no_caps(tmp_path, way):
    source, ignored = tmp_path / "source", ("build", "*.egg-info", "__pycache__")
    for name in ("allennlp_clip", "core"):
        shutil.copytree(
            ROOT / name, source / name, symlinks=True, ignore=shutil.ignore_patterns(*ignored)
        )
    hook = ["allennlp_clip.pth", "_allennlp_clip_hook.py", "_allennlp_clip_report.py"]
    for name in ("LICENSE", *hook):
        shutil.copy(ROOT / name, source)
    target = source / "core"
    if way == "no links":
        for name in ("allennlp_clip", *hook):
            (target / name).unlink()
            (target / name).write_text(f"../{name}")
    if way == "git":
        identity = ["-c", "user.name=test", "-c", "user.email=test@localhost"]
        for command in (["init", "-q"], ["add", "."], [*identity, "commit", "-qm", "All"]):
            subprocess.run(["git", *command], cwd=source, check=True)
        target = f"git+file://{source}#subdirectory=core"
    python("-m", "pip", "wheel", "--no-deps", "-w", tmp_path, target)
    wheel = zipfile.ZipFile(next(tmp_path.glob("*.whl")))
    modules = {path.relative_to(ROOT).as_posix() for path in ROOT.glob("allennlp_clip/**/*.py")}
    assert {n for n in wheel.namelist() if ".dist-info/" not in n} == {
        *modules,
        *hook,
        "allennlp_clip/py.typed",
    }
    assert all(wheel.read(name) == (ROOT / name).read_bytes() for name in hook)
    metadata = wheel.read(
        f"allennlp_clip_core-{allennlp_clip.__version__}.dist-info/METADATA"
    ).decode()
    required = [line for line in metadata.splitlines() if line.startswith("Requires-Dist")]
    assert required and not any("<" in line or "allennlp" in line for line in required)


@core_only
def test_importing_loads_no_framework_and_the_trainer_names_its_fix():
    loaded = python("-c", "import allennlp_clip, sys; print(*sys.modules)").split()
    assert not {"lightning", "transformers", "deepspeed", "matplotlib", "torch._dynamo"} & set(
        loaded
    )
    with pytest.raises(ImportError, match=r"pip install --no-deps allennlp==2\.10\.1"):
        from allennlp_clip import ClippingGradientDescentTrainer  # noqa: F401


def test_the_report_is_a_command_of_its_own(tmp_path):
    command = [
        Path(sys.executable).with_name("clip-report"),
        write_log(tmp_path / "run", [1.0]),
        "--json",
    ]
    assert json.loads(subprocess.check_output(command))["runs"][0]["steps"] == 1


@pytest.mark.parametrize("absent", [[], ["absent"]])
def test_a_reader_that_leaves_early_gets_no_traceback_and_the_figure(tmp_path, absent):
    run, figure = write_log(tmp_path / "run", [1.0, 2.0]), tmp_path / "run.png"
    reader, writer = os.pipe()
    os.close(reader)
    command = [Path(sys.executable).with_name("clip-report"), run, *absent, "--plot", figure]
    done = subprocess.run(command, cwd=tmp_path, stdout=writer, stderr=subprocess.PIPE, text=True)
    os.close(writer)
    assert done.returncode == len(absent) and "BrokenPipe" not in done.stderr
    assert ("absent does not exist" in done.stderr) == bool(absent)
    assert figure.read_bytes().startswith(b"\x89PNG")


@pytest.mark.skipif(not find_spec("pytorch_lightning"), reason="needs Lightning")
def test_lightning_under_its_older_name(tmp_path):
    script = (ROOT / "examples" / "lightning_trainer.py").read_text()
    older = script.replace("import lightning\n", "import pytorch_lightning as lightning\n")
    assert older != script
    shutil.copy(ROOT / "examples" / "toy.py", tmp_path)
    python("-c", f"import allennlp_clip.frameworks.lightning\n{older}", cwd=tmp_path)
    (log,) = tmp_path.rglob("gradient_clipping.jsonl")
    assert any(column(log.parent, "clipped"))


@core_only
@pytest.mark.parametrize(
    "name, library",
    [
        ("plain_torch", "torch"),
        ("fused_back_pass", "torch"),
        ("lightning_trainer", "lightning"),
        ("fabric_loop", "lightning"),
        ("huggingface_trainer", "accelerate"),
        ("huggingface_accelerate", "accelerate"),
        ("deepspeed_engine", "deepspeed"),
    ],
)
def test_each_example_learns_and_leaves_a_log(tmp_path, monkeypatch, name, library):
    if not find_spec(library):
        pytest.skip(f"needs {library}")
    monkeypatch.setitem(os.environ, "MASTER_PORT", str(free_port()))
    python(ROOT / "examples" / f"{name}.py", cwd=tmp_path)
    (log,) = tmp_path.rglob("gradient_clipping.jsonl")
    lines = list(map(json.loads, log.read_text().splitlines()))
    assert any(line["clipped"] for line in lines) and lines[-1]["loss"] < lines[0]["loss"] / 3


@core_only
def test_the_llama_in_stages_learns_and_leaves_one_log(tmp_path):
    pytest.importorskip("transformers", "5")
    where = "--master-addr", "127.0.0.1", "--master-port", str(free_port())
    script = ROOT / "examples" / "llama_stages.py"
    python("-m", "torch.distributed.run", *where, "--nproc-per-node", "4", script, cwd=tmp_path)
    (log,) = tmp_path.rglob("gradient_clipping.jsonl")
    losses = column(log.parent, "loss")
    assert len(losses) == 40 and losses[-1] < losses[0] / 3
