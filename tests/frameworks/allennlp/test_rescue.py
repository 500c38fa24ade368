"""From a run that blew up to a trained model."""

import contextlib
import json
import logging
import shlex
from pathlib import Path
from unittest import mock

import pytest
import torch
from allennlp.common import Params
from allennlp.data import Batch, Instance, Token, Vocabulary
from allennlp.data.fields import TextField
from allennlp.data.token_indexers import SingleIdTokenIndexer, TokenCharactersIndexer
from pytest import approx

from allennlp_clip import DivergenceError, NonFiniteGradientError
from allennlp_clip.frameworks.allennlp.batch_text import describe
from tests.support import runs
from tests.support.runs import CONFIGS, allennlp, column, config, metrics, train

AUTO, MONITOR = {"type": "auto"}, {"type": "monitor"}


def blows_up(block=MONITOR, **trainer):
    made = Params.from_file(CONFIGS / "blows_up.jsonnet").as_dict(quiet=True)
    made["trainer"].update(gradient_clipper=block, **trainer)
    if block is None:
        del made["trainer"]["gradient_clipper"]
    return made


def failed(folder, made):
    with pytest.raises((NonFiniteGradientError, ValueError), match=r"nan loss|in a row"):
        train(folder, made)
    logging.getLogger().handlers.clear()  # As the end of its process would.
    return folder


def report(capsys, *folders):
    capsys.readouterr()
    allennlp("clip-report", *folders, "--json")
    out = capsys.readouterr().out  # Training has left its log handlers on standard output.
    return json.loads(out[out.index("{") :])["runs"]


def contents(folder):
    return {
        path: (path.read_bytes(), path.stat().st_nlink)
        for path in folder.rglob("*")
        if path.is_file()
    }


def test_the_reports_command_rescues_a_run_and_leaves_it_untouched(tmp_path, capsys):
    run = failed(tmp_path / "my run", blows_up())
    (found,) = report(capsys, run)
    assert found["outcome"] == "diverged" and 61 <= found["trouble_step"] < 80
    before, new = contents(run), tmp_path / "my run-rescued"
    allennlp(*shlex.split(found["recommendation"]["command"])[1:])
    assert contents(run) == before
    assert metrics(new)["validation_accuracy"] > 0.9 and metrics(new)["epoch"] == 4
    assert (
        column(new, "step") == list(range(1, 151))
        and column(new, "norm")[:60] == column(run, "norm")[:60]
    )
    assert column(new, "learning_rate")[59:61] == [0.5, 32]
    old, rescued = report(capsys, run, new)
    assert old["settings"] == {"trainer.gradient_clipper.type": "monitor"}
    assert rescued["outcome"] == "finished"
    assert "learning_rate_too_high" in [finding["code"] for finding in rescued["findings"]]


def test_a_run_that_had_no_block_is_rescued_with_a_given_one(tmp_path):
    run = failed(tmp_path / "run", blows_up(None))
    allennlp(
        "clip-rescue", run, "-s", tmp_path / "new", "--block", "{type: 'norm', max_norm: 0.01 * 2}"
    )
    assert column(tmp_path / "new", "step")[0] == 61 and set(
        column(tmp_path / "new", "threshold")
    ) == {0.02}
    assert metrics(tmp_path / "new")["validation_accuracy"] > 0.9


def test_a_runs_grad_clipping_becomes_a_link_ahead_of_the_block(tmp_path):
    run = failed(tmp_path / "run", blows_up(None, grad_clipping=1e30))
    block = "{type: 'auto', log_examples: true}"
    allennlp("clip-rescue", run, "-s", tmp_path / "new", "--block", block)
    links = [{"type": "value", "clip_value": 1e30}, AUTO]
    expected = {"type": "chain", "clippers": links, "log_examples": True}
    assert runs.steps(tmp_path / "new")[0]["clipper"] == expected
    assert metrics(tmp_path / "new")["validation_accuracy"] > 0.9


def test_the_last_healthy_checkpoint_outlives_later_ones(tmp_path):
    checkpointer = {"save_every_num_batches": 5, "keep_most_recent_by_count": 2}
    run = failed(tmp_path / "run", blows_up(checkpointer=checkpointer))
    assert len(list(run.glob("model_state*"))) == 3
    allennlp("clip-rescue", run, "-s", tmp_path / "new")
    assert metrics(tmp_path / "new")["validation_accuracy"] > 0.9


def test_under_ignore_no_checkpoint_is_spared_or_said_to_be(tmp_path):
    checkpointer = {"save_every_num_batches": 5, "keep_most_recent_by_count": 2}
    block = {"type": "monitor", "on_divergence": "ignore"}
    run = failed(tmp_path / "run", blows_up(block, checkpointer=checkpointer))
    assert len(list(run.glob("model_state*"))) == 2
    assert "checkpoint is kept" not in (run / "out.log").read_text()


def test_what_cannot_be_rescued_is_said_plainly(tmp_path):
    run, healthy = failed(tmp_path / "run", blows_up()), train(tmp_path / "healthy", config(AUTO))
    for arguments, message in [
        ([run, "-s", healthy], "not an empty folder"),
        ([run, "-s", run / "inner"], "outside"),
        ([tmp_path, "-s", tmp_path.parent / "new"], r"no config\.json"),
        ([run, "-s", tmp_path / "new", "--block", "{type: 'autoclipp'}"], "Did you mean"),
        ([run, "-s", tmp_path / "new", "--block", "{type"], "must be Jsonnet"),
        ([healthy, "-s", tmp_path / "new"], "nothing to rescue"),
    ]:
        with pytest.raises(SystemExit, match=message):
            allennlp("clip-rescue", *arguments)
    for path in run.glob("*_state_e[12]_b0.th"):
        path.unlink()
    with pytest.raises(SystemExit, match="No healthy checkpoint is left"):
        allennlp("clip-rescue", run, "-s", tmp_path / "new")
    assert not (tmp_path / "new").exists()


def test_recover_takes_another_block_and_starts_it_from_the_log(tmp_path):
    run = failed(tmp_path / "run", blows_up())
    for path in run.glob("*_state_e[3-9]_b0.th"):
        path.unlink()
    train(run, blows_up(AUTO), "--recover")
    assert "'auto' starts from the" in (run / "out.log").read_text()
    assert metrics(run)["validation_accuracy"] > 0.9


@pytest.mark.parametrize("factor", ["nan", "inf"])
@pytest.mark.parametrize("group", [1, 2])
def test_a_non_finite_loss_is_skipped_and_stays_out_of_the_epochs_loss(tmp_path, group, factor):
    made = config(AUTO, num_epochs=1, num_gradient_accumulation_steps=group)
    made["model"].update(type="spiky_tagger", batch=4, factor=factor)
    run = train(tmp_path / "run", made)
    losses = column(run, "loss")
    assert [i for i, loss in enumerate(losses, 1) if loss is None] == [4 // group]
    assert metrics(run)["training_loss"] == approx(sum(filter(None, losses)) / (len(losses) - 1))
    assert metrics(run)["training_skipped_steps"] == 1


@pytest.mark.parametrize("log_examples", [True, False])
def test_poisoned_sentences_come_first(tmp_path, capsys, log_examples):
    made = Params.from_file(CONFIGS / "tagger.libsonnet").as_dict(quiet=True)
    poisoned = [f"POISON number{i} \x1b[31m" for i in range(5)]
    lines = [" ".join(f"{word}/NOUN" for word in text.split()) + "\n" for text in poisoned]
    (tmp_path / "train.txt").write_text(
        (CONFIGS / "data" / "train.txt").read_text() + "".join(lines)
    )
    made["train_data_path"], made["model"]["type"] = str(tmp_path / "train.txt"), "poisoned_tagger"
    block = {**AUTO, "log_examples": log_examples}
    made["trainer"].update(num_epochs=4, gradient_clipper=block, optimizer={"type": "adam"})
    run = train(tmp_path / "run", made)
    (found,) = report(capsys, run)
    assert sorted(each["text"] for each in found["suspects"][:5]) == (
        poisoned if log_examples else []
    )
    assert (
        any("POISON" in path.read_text() for path in run.glob("*gradient_clipping*"))
        == log_examples
    )
    allennlp("clip-report", run)
    assert "\x1b" not in capsys.readouterr().out


@pytest.mark.parametrize(
    "indexer", [SingleIdTokenIndexer("words"), TokenCharactersIndexer(min_padding_length=1)]
)
def test_without_metadata_the_vocabulary_gives_the_text(indexer):
    class Reader:
        def __init__(self):
            self.indexers = {"mine": indexer}

    texts, reader = ["a longer sentence", "short"], Reader()
    batch = Batch(
        [Instance({"f": TextField(list(map(Token, t.split())), reader.indexers)}) for t in texts]
    )
    vocab = Vocabulary.from_instances(batch)
    batch.index_instances(vocab)
    assert describe(batch.as_tensor_dict(), vocab, reader) == texts


def test_a_rule_sees_the_rate_that_its_step_is_taken_at(tmp_path):
    scheduler = {"type": "linear_with_warmup", "warmup_steps": 4}
    settings = {"learning_rate_scheduler": scheduler, "callbacks": ["snapshot"]}
    run, stock = (
        train(tmp_path / str(block), config(block, **settings)) for block in ("monitor", None)
    )
    assert column(run, "learning_rate")[:4] == approx([0.0025, 0.005, 0.0075, 0.01])
    runs.assert_same_weights(runs.snapshot(run)["weights"], runs.snapshot(stock)["weights"])


def example(name, **trainer):
    made = Params.from_file(CONFIGS / f"{name}.jsonnet").as_dict(quiet=True)
    made["trainer"].update(trainer)
    return made


def test_a_run_that_was_dead_from_the_start_is_started_again_with_overrides(tmp_path, capsys):
    made = example("adam_too_high", gradient_clipper={"type": "norm", "max_norm": 1}, num_epochs=3)
    with contextlib.suppress(NonFiniteGradientError):
        train(tmp_path / "run", made)
    logging.getLogger().handlers.clear()
    capsys.readouterr()
    more = "{'trainer.num_epochs': 4}"
    allennlp("clip-rescue", tmp_path / "run", "-s", tmp_path / "new", "--overrides", more)
    said = capsys.readouterr().out
    assert "from its start" in said and "trainer.num_epochs: 3 -> 4" in said
    assert "The rescued run is healthy." in said
    assert metrics(tmp_path / "new")["validation_accuracy"] > 0.9


def test_a_roll_back_saves_the_run_and_its_moving_average(tmp_path):
    block = {"type": "monitor", "on_divergence": "rollback"}
    made = example("rising_rate", gradient_clipper=block, moving_average={"type": "exponential"})
    run = train(tmp_path / "run", made)
    assert metrics(run)["validation_accuracy"] > 0.9
    assert (
        sum(metrics(run, path.name).get("training_rollbacks", 0) for path in run.glob("metrics_e*"))
        > 0
    )


def test_a_stop_by_the_validation_metric_names_a_checkpoint_that_is_kept(tmp_path):
    block = {
        "type": "norm",
        "max_norm": 1,
        "on_divergence": "stop",
        "divergence_metric": "+accuracy",
    }
    made = example(
        "rising_rate", gradient_clipper=block, checkpointer={"keep_most_recent_by_count": 1}
    )
    made["trainer"]["gradient_clipper"]["max_consecutive_skips"] = 200
    made["data_loader"]["batch_size"], made["trainer"]["num_epochs"] = 8, 9
    with pytest.raises(DivergenceError) as stopped:
        train(tmp_path / "run", made)
    assert Path(stopped.value.checkpoint).is_file()
    assert column(tmp_path / "run", "step")[-1] > stopped.value.step - 2


def test_a_run_with_no_block_that_dies_in_its_first_epoch(tmp_path, capsys):
    made = config(None)
    made["model"].update(type="spiky_tagger", batch=3, factor="nan")
    assert runs.train_process(tmp_path / "run", made, check=False).returncode
    (found,) = report(capsys, tmp_path / "run")
    assert found["outcome"] == "dead" and "nan loss" in found["findings"][0]["text"]
    allennlp("clip-rescue", tmp_path / "run", "-s", tmp_path / "new")
    assert metrics(tmp_path / "new")["epoch"] == made["trainer"]["num_epochs"] - 1


def test_best_th_has_the_weights_of_the_best_epoch(tmp_path):
    made = blows_up(checkpointer={"keep_most_recent_by_count": 9})
    run, new = failed(tmp_path / "run", made), tmp_path / "new"
    for path in run.glob("*_state_e[2-9]_b0.th"):
        path.unlink()
    for path in run.glob("training_state_e1_b0.th"):  # So that no later epoch can do better.
        state = torch.load(path)
        state["metric_tracker"]["best_so_far"] = 2
        torch.save(state, path)
    allennlp("clip-rescue", run, "-s", new)
    assert metrics(new)["best_epoch"] == 0
    runs.assert_same_weights(torch.load(new / "best.th"), torch.load(run / "model_state_e1_b0.th"))


def test_a_kill_while_it_copies_costs_nothing_and_a_futile_override_is_refused(tmp_path):
    run, new = failed(tmp_path / "run", blows_up()), tmp_path / "new"
    with mock.patch("torch.save", side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        allennlp("clip-rescue", run, "-s", new)
    more = "{'trainer.learning_rate_scheduler': {type: 'exponential', gamma: 0.5}}"
    with pytest.raises(SystemExit, match="the checkpoint would set that again"):
        allennlp("clip-rescue", run, "-s", new, "--overrides", more)
    allennlp("clip-rescue", run, "-s", new)
    assert metrics(new)["validation_accuracy"] > 0.9 and not list(tmp_path.glob(".*"))


def test_the_console_gets_the_verdict_of_its_folder(tmp_path, capsys):
    for name, rate in [("dead", 0.5), ("well", 0.01)]:
        made = example(
            "adam_too_high", num_epochs=4, optimizer={"type": "adam", "lr": rate}, grad_norm=5
        )
        made["trainer"].pop("gradient_clipper", None)
        runs.train_process(tmp_path / name, made, check=False)
        folder, console = report(capsys, tmp_path / name, tmp_path / name / "out.log")
        assert console["verdict"]["word"] == folder["verdict"]["word"]
        assert console["read"]["points"] == folder["read"]["points"]
    assert console["read"]["points"] == 4
    assert console["validation"]["value"] == approx(folder["validation"]["value"], abs=1e-3)
