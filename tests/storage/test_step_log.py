import gzip
import json
import math
import pickle
import random
import resource
import signal
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from pytest import approx

import allennlp_clip
from allennlp_clip import Pipeline
from allennlp_clip.reporting.suspects import ranked
from allennlp_clip.storage.log import examples, step_log
from allennlp_clip.storage.log.files import EXAMPLES_NAME, LOG_NAME
from allennlp_clip.storage.log.step_log import StepLog
from tests.support.logs import column, steps
from tests.support.loops import train
from tests.support.processes import SERVER
from tests.support.tensors import NORM

WITH_TEXT = {**NORM, "log_examples": True}


def test_what_a_line_holds(tmp_path):
    train([[3, 4], [math.nan, 0]], NORM, tmp_path)
    first, second = steps(tmp_path)
    common = {"epoch": 0, "largest": "weight", "format_version": 2, "loss": 1, "learning_rate": 1}
    assert first.pop("clipper") == {**NORM, "norm_type": 2, "scope": "global"}
    assert first == dict(
        common, step=1, norm=5, threshold=1, clipped=True, skipped=False, norm_after=1
    )
    assert second == dict(
        common,
        step=2,
        norm=None,
        threshold=None,
        clipped=False,
        skipped=True,
        norm_after=None,
        reason="nonfinite_gradient",
    )


def test_scopes_and_groups_get_their_own_figures(tmp_path):
    inner = {**NORM, "scope": "parameter", "norm_type": "inf"}
    train([[3, 4]], {"type": "groups", "groups": [[["w"], inner]]}, tmp_path)
    assert steps(tmp_path)[0]["parts"] == {
        "groups[0]": {"norm": 4, "threshold": None, "clipped": True},
        "groups[0]/weight": {"norm": 4, "threshold": 1, "clipped": True},
    }


@pytest.mark.parametrize("tail", [b"", b"\n", b'\n{"ste', b'\n{"step":3}\n{"step":4}\n{"s'])
def test_resuming_leaves_each_step_once(tmp_path, tail):
    (tmp_path / LOG_NAME).write_bytes(b'{"step":1}\n{"step":2}' + tail)
    log = StepLog(tmp_path / LOG_NAME, 2)
    log.write({"step": 3})
    assert column(tmp_path, "step") == [1, 2, 3]


@pytest.mark.parametrize("fault", ["a folder in the way", "a full disk"])
def test_an_unwritable_log_warns_and_training_goes_on(tmp_path, caplog, fault):
    if fault == "a folder in the way":
        (tmp_path / LOG_NAME).mkdir()
    elif Path("/dev/full").exists():
        (tmp_path / LOG_NAME).symlink_to("/dev/full")
    else:
        pytest.skip("needs /dev/full")
    assert train([[3, 4]] * 250, NORM, tmp_path).clipper.completed_steps == 250
    assert caplog.text.count("Cannot write") == 1


def test_a_disk_that_fills_mid_line_and_is_then_freed_loses_nothing(tmp_path):
    log = StepLog(tmp_path / LOG_NAME, 0)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (500, limits[1]))
    try:
        for step in range(1, 20):
            log.write({"step": step, "padding": "x" * 50})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert 0 < len([json.loads(x) for x in (tmp_path / LOG_NAME).read_text().splitlines()]) < 19
    log.flush()
    assert column(tmp_path, "step") == list(range(1, 20))


@pytest.mark.parametrize("failures", [1, 999])
def test_failed_writes_and_a_kill_lose_no_step_before_the_checkpoint(tmp_path, failures):
    first = train([[1, 0]] * 10, NORM, tmp_path, closes=False)
    stock = step_log._append_whole
    errors = [OSError()] * failures

    def append(*arguments):
        if errors:
            raise errors.pop()
        stock(*arguments)

    with mock.patch.object(step_log, "_append_whole", append):
        saved = train([[1, 0]] * 40, NORM, tmp_path, closes=False, pipeline=first).state_dict()
    second = Pipeline(NORM, tmp_path)
    second.load_state_dict(saved)
    train([[1, 0]] * 10, NORM, tmp_path, pipeline=second)
    assert column(tmp_path, "step") == list(range(1, 61))


@pytest.mark.parametrize(
    "name, change",
    [
        (LOG_NAME, lambda text: text.encode("utf-16")),
        (LOG_NAME, lambda text: text.replace("\n", "\r\n").encode("utf-8-sig")),
        (f"{LOG_NAME}.gz", lambda text: gzip.compress(text.encode())),
    ],
)
def test_a_log_that_was_saved_again_is_whole_after_a_resume(tmp_path, name, change):
    train([[1, 0]] * 40, NORM, tmp_path)
    text = (tmp_path / LOG_NAME).read_text()
    (tmp_path / LOG_NAME).unlink()
    (tmp_path / name).write_bytes(change(text))
    train([[1, 0]] * 30, NORM, tmp_path, after=30)
    assert column(tmp_path, "step") == list(range(1, 61))


def many_parts(count, sizes):
    names = [f"bert.encoder.layer.{i}.attention.self.query.weight" for i in range(count)]
    return [{name: [size * (1 + i / 777)] for i, name in enumerate(names)} for size in sizes]


def test_many_parts_are_listed_at_intervals_and_on_spikes(tmp_path):
    block = {"type": "autoclip", "scope": "parameter"}
    train(many_parts(400, [50 if step == 77 else 1 for step in range(1, 251)]), block, tmp_path)
    assert [line["step"] for line in steps(tmp_path) if len(line.get("parts", ())) == 400] == [
        1,
        77,
        201,
    ]
    assert steps(tmp_path)[76]["parts_clipped"] == 400
    assert (tmp_path / LOG_NAME).stat().st_size < 250 * 2000

    for count, more in [(40, {}), (400, {"log_parts_every": 1})]:
        train(many_parts(count, [1] * 3), {**block, **more}, tmp_path)
        assert [len(parts) for parts in column(tmp_path, "parts")] == [count] * 3


def test_the_log_stays_small_even_if_a_third_of_the_steps_spike(tmp_path):
    train(many_parts(400, [1, 1, 50] * 400), {**NORM, "scope": "parameter"}, tmp_path)
    assert (tmp_path / LOG_NAME).stat().st_size < 1200 * 2000
    assert all("parts" in line or "largest_parts" in line for line in steps(tmp_path)[2::3])


def test_describing_a_batch_is_rare_keeps_the_random_state_and_cannot_stop_a_run(tmp_path, caplog):
    def describe(batch):
        calls.append((random.random(), np.random.rand(), torch.rand(1)))
        return [batch["text"]]

    def states():
        return (
            random.getstate(),
            np.random.get_state()[1].tolist(),
            np.random.get_state()[2],
            torch.get_rng_state().tolist(),
        )

    calls, pipeline, before = [], Pipeline(WITH_TEXT, tmp_path, describe), states()
    for size, batch in [(1, {}), (1, {}), (9, {"text": "x" * 9999}), (1, {}), (9, {})]:
        pipeline.observe(batch=batch)
        train([[size, 0]], NORM, tmp_path, closes=False, pipeline=pipeline)
    assert len(calls) == 2 and states() == before and "Cannot turn a batch" in caplog.text
    record, without_text = examples.read(tmp_path / EXAMPLES_NAME)
    assert (without_text["step"], without_text["examples"]) == (5, [])
    assert (record["step"], record["ratio"], len(record["examples"][0])) == (3, approx(9), 400)


def test_the_examples_file_is_bounded_and_keeps_the_worst(tmp_path):
    log = examples.ExampleLog(tmp_path / EXAMPLES_NAME, 0)
    for step in range(1, 200):
        log.add({"step": step, "ratio": 1000.0 if step == 2 else 4.0}, ["x" * 400] * 200)
        assert log.path.stat().st_size <= 4_000_000
    assert 2 in [record["step"] for record in examples.read(log.path)]


def test_a_culprit_comes_before_a_batch_mate_that_is_in_more_spikes_than_the_next_culprit():
    batches = [["a", "mate"]] * 3 + [["a", "x"], ["b", "y"], ["b", "z"]]
    records = [{"step": i, "ratio": 9, "examples": each} for i, each in enumerate(batches, 1)]
    found = ranked(records)
    assert [(each["text"], each["steps"]) for each in found[:3]] == [
        ("a", [1, 2, 3, 4]),
        ("b", [5, 6]),
        ("mate", [1, 2, 3]),
    ]


@pytest.mark.slow
def test_a_second_process_leaves_a_live_log_whole(tmp_path):
    first = train([[3, 4]] * 3, NORM, tmp_path, closes=False)
    second = SERVER.Process(target=train, args=([[1, 0]], "monitor", tmp_path))
    second.start()
    second.join()
    assert not (tmp_path / "gradient_clipping_summary.json").exists()
    train([[3, 4]], NORM, tmp_path, pipeline=first)
    assert column(tmp_path, "norm") == [5] * 4 and column(tmp_path / "process_1", "norm") == [1]


def test_as_many_examples_of_a_huge_spike_as_fit_are_kept(tmp_path):
    log = examples.ExampleLog(tmp_path / EXAMPLES_NAME, 0)
    for step in (1, 2, 3):
        log.add({"step": step, "ratio": 10.0 / step}, ["語" * 390] * 1024)
    assert 800 < len(examples.read(log.path)[0]["examples"]) < 1024


def test_spikes_in_a_folder_that_cannot_be_written_cost_two_warnings(tmp_path, caplog):
    (tmp_path / "file").touch()
    pipeline = Pipeline(WITH_TEXT, tmp_path / "file" / "run")
    for step in range(900):
        pipeline.observe(batch=["x" * 400] * 50)
        train([[1 if step % 3 < 2 else 50, 0]], NORM, None, closes=False, pipeline=pipeline)
    assert len(caplog.messages) == 2 and len(pickle.dumps(pipeline)) < 1_000_000


@pytest.mark.parametrize("ending", ["", "\n"])
def test_a_torn_line_in_the_examples_costs_only_itself(tmp_path, ending):
    path = tmp_path / EXAMPLES_NAME
    path.write_text('{"step":1,"ratio":5,"examples":["a"]}\n{"step":2,"ra' + ending)
    assert [record["step"] for record in examples.read(path)] == [1]


def resumed(state, folder):
    pipeline = Pipeline(NORM, folder)
    pipeline.load_state_dict(state)
    return pipeline


def test_a_run_gets_back_the_steps_that_another_resume_abandoned(tmp_path):
    pipeline = train([[1, 0], [2, 0]], NORM, tmp_path, closes=False)
    early = pipeline.state_dict()
    late = train([[3, 0], [4, 0]], NORM, tmp_path, pipeline=pipeline).state_dict()
    train([[7, 0]] * 3, NORM, tmp_path, pipeline=resumed(early, tmp_path))
    train([[5, 0]], NORM, tmp_path, pipeline=resumed(late, tmp_path))
    assert column(tmp_path, "norm") == [1, 2, 3, 4, 5]


@pytest.mark.slow
def test_a_resume_on_a_full_disk_abandons_its_steps_in_one_file(tmp_path):
    resource = pytest.importorskip("resource")
    pipeline = train([[1, 0]], NORM, tmp_path, closes=False)
    state = pipeline.state_dict()
    train([[2, 0]] * 3, NORM, tmp_path, pipeline=pipeline)
    pipeline, limits = resumed(state, tmp_path), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, limits[1]))
    try:
        train([[3, 0]] * 5, NORM, tmp_path, closes=False, pipeline=pipeline)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    train([[4, 0]], NORM, tmp_path, pipeline=pipeline)
    (abandoned,) = tmp_path.glob("*abandoned*")
    assert len(abandoned.read_text().splitlines()) == 3
    assert column(tmp_path, "norm") == [1, 3, 3, 3, 3, 3, 4]


def spike_with_a_secret(pipeline):
    for size in (1, 1, 1, 90):
        for batch in ("a", "b"):
            pipeline.observe(batch={"id": [f"{batch}{size}"], "text": ["a secret"]})
        train([[size, 0]], NORM, None, closes=False, pipeline=pipeline)
    pipeline.close()
    return pipeline


def has_a_secret(folder):
    return any("secret" in path.read_text() for path in folder.iterdir())


def test_by_default_a_spike_has_its_place_and_its_ids_and_no_text(tmp_path):
    spike_with_a_secret(Pipeline(NORM, tmp_path, lambda batch: batch["text"]))
    place = {"step": 4, "epoch": 0, "batch": 6, "batches": 2, "rank": 0, "ids": ["a90", "b90"]}
    found = allennlp_clip.report(tmp_path)
    assert found.batches == [place] and not has_a_secret(tmp_path)
    assert "6 to 7" in repr(found) and {each["id"] for each in found.suspects} == {"a90", "b90"}


@pytest.mark.parametrize("block", [NORM, WITH_TEXT])
def test_a_resume_in_a_new_folder_copies_text_only_if_it_is_asked_for(tmp_path, block):
    first = spike_with_a_secret(Pipeline(WITH_TEXT, tmp_path / "old", lambda batch: batch["text"]))
    second = Pipeline(block, tmp_path / "new")
    second.load_state_dict(first.state_dict())
    spike_with_a_secret(second)
    assert has_a_secret(tmp_path / "old") and has_a_secret(tmp_path / "new") == (block is WITH_TEXT)
    assert [each["batch"] for each in examples.read(tmp_path / "new" / EXAMPLES_NAME)] == [6, 14]
