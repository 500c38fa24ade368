"""`--force` and `--recover` never lose a run, wherever a real process is killed."""

import os
import signal
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
from allennlp.common.checks import ConfigurationError

from allennlp_clip.frameworks.allennlp import run_folder
from tests.frameworks.allennlp.test_guards import UNMATCHED, existing_run
from tests.frameworks.allennlp.test_resume import interrupt, resumable
from tests.support import runs
from tests.support.runs import column, config, train, train_process
from tests.support.tensors import NORM

STAGES = """
import os, runpy, signal, sys
protection = runpy.run_path(sys.argv[1])
folder, calls_left = sys.argv[2], int(sys.argv[3])

def kill_before_a_change(event, arguments):
    global calls_left
    if event in ("os.rename", "os.remove", "os.rmdir", "os.mkdir", "test.stage"):
        calls_left -= 1
        if not calls_left:
            os.kill(os.getpid(), signal.SIGKILL)

sys.addaudithook(kill_before_a_change)
with protection["protected"](folder, True):
    os.mkdir(folder)
    open(f"{folder}/config.json", "w").close()
    sys.audit("test.stage")
    if sys.argv[4] == "fails":
        raise SystemExit(1)
    protection["discard_replaced"](folder)
    open(f"{folder}/new.th", "w").close()
    sys.audit("test.stage")
"""


def precious(tmp_path):
    return [p for p in tmp_path.rglob("best.th") if p.read_bytes() == b"precious"]


def killed_while_reading(block, run, *flags, made=None):
    made = made or config(block)
    with mock.patch.dict(os.environ, KILL_WHILE_READING="1"):
        assert train_process(run, made, *flags, check=False).returncode == -signal.SIGKILL


@pytest.mark.parametrize("ending", ["fails", "trains"])
def test_a_kill_before_each_change_on_disk(tmp_path, ending):
    for stage in range(1, 30):
        place = tmp_path / str(stage)
        place.mkdir()
        run = existing_run(place)
        (run / "other.th").write_text("precious")
        done = subprocess.run(
            [sys.executable, "-S", "-c", STAGES, run_folder.__file__, run, str(stage), ending]
        )
        has_trained = (run / "new.th").exists()
        was_given_up = not precious(place) or any(place.glob(".run.deleted*"))
        with pytest.raises(KeyError), run_folder.protected(run, True):
            raise KeyError  # A second --force, whose trainer cannot be built.
        if has_trained:
            assert (run / "new.th").exists()
        elif ending == "fails" or not was_given_up:
            assert sorted(os.listdir(run)) == ["best.th", "other.th"]
        else:
            assert not (run / "best.th").exists() and not (run / "other.th").exists()
        if done.returncode != -signal.SIGKILL:
            break
    assert 5 < stage < 29


def test_force_killed_while_reading_and_then_forced_with_a_bad_regex(tmp_path, caplog):
    run = existing_run(tmp_path)
    killed_while_reading(NORM, run, "--force")
    with pytest.raises(ConfigurationError, match="matches no parameter"):
        train(run, config(UNMATCHED), "--force")
    assert precious(tmp_path) == [run / "best.th"]


def test_any_other_command_names_the_hidden_copy_and_leaves_it(tmp_path, caplog):
    existing_run(tmp_path).rename(tmp_path / ".run.replaced")
    train(tmp_path / "run", config(NORM))
    (kept,) = precious(tmp_path)
    assert str(kept.parent) in caplog.text


def test_an_old_file_that_cannot_be_deleted_does_not_cost_the_new_run(tmp_path, monkeypatch):
    def unlink(path, *args, stock=os.unlink, **kwargs):
        if Path(path).name == "stuck":
            raise PermissionError
        stock(path, *args, **kwargs)

    run = existing_run(tmp_path)
    (run / "stuck").touch()
    monkeypatch.setattr(os, "unlink", unlink)
    interrupt(run, resumable(NORM, 25, None), monkeypatch, "--force")
    assert (run / "model_state_e2_b0.th").exists() and not precious(tmp_path)


def test_a_folder_with_training_in_it_stays_even_if_no_trainer_said_so(tmp_path):
    """As on a node whose trainer is built in a process that cannot reach the hidden copy."""
    run = existing_run(tmp_path)
    with pytest.raises(KeyError), run_folder.protected(run, True):
        run.mkdir()
        (run / "model_state_e2_b0_w1.th").touch()
        raise KeyError
    assert os.listdir(run) == ["model_state_e2_b0_w1.th"] and precious(tmp_path)


def test_a_script_that_has_not_imported_the_package_keeps_the_old_run(tmp_path):
    run = existing_run(tmp_path)
    runs.write(run, config({"type": "autoclipp"}))
    script = "from allennlp.commands.train import *;"
    script += "train_model_from_file('run.json', 'run', force=True)"
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True
    )
    assert "Did you mean 'autoclip'" in done.stderr and precious(tmp_path) == [run / "best.th"]


def test_a_block_added_on_recover_and_killed_while_reading(tmp_path, monkeypatch):
    run = tmp_path / "run"
    interrupt(run, resumable(None, 17, None), monkeypatch)
    killed_while_reading(NORM, run, "--recover", made=resumable(NORM, 17, None))
    with pytest.raises(ConfigurationError, match="does not match"):
        train(run, {**resumable(NORM, 17, None), "random_seed": 1}, "--recover")
    train(run, resumable(None, 17, None), "--recover")
    assert runs.metrics(run)["epoch"] == 2


@pytest.mark.parametrize("path", [".", "link/../run", "link"])
def test_odd_paths_are_forced_as_without_a_block(tmp_path, monkeypatch, caplog, path):
    outcomes = []
    for block in (None, NORM):
        place = tmp_path / str(len(outcomes))
        (place / "far" / "inner").mkdir(parents=True)
        (place / "here" / "run").mkdir(parents=True)  # Where AllenNLP's log handler takes it to be.
        existing_run(place / "far")
        (place / "here" / "link").symlink_to(place / "far" / "inner")
        monkeypatch.chdir(place / "here")
        try:
            runs.allennlp(
                "train", runs.write(place / "config", config(block)), "-s", path, "--force"
            )
            error = None
        except OSError as failure:
            error = type(failure)
        names = {
            str(p.relative_to(place)) for p in place.rglob("*") if "gradient_clipping" not in p.name
        }
        outcomes.append((error, names, len(precious(place))))
    assert outcomes[0] == outcomes[1] and "kept" not in caplog.text
    assert path != "link/../run" or len(column(place / "far" / "run", "step")) == 20
