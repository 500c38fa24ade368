import json
import math
import resource
import signal
from pathlib import Path

import pytest
from pytest import approx

from allennlp_clip import ClipResult
from allennlp_clip.reporting.step_log import LOG_NAME, StepLog
from tests.support.runs import column, steps
from tests.support.tensors import NORM
from tests.support.trainers import total, trainer

RESULT = ClipResult(1.0, None, False, False)


def test_what_a_line_holds(tmp_path):
    trainer([[3, 4], [math.nan, 0]], NORM, tmp_path).train()
    first, second = steps(tmp_path)
    common = {"epoch": 0, "largest": "weight", "format_version": 1}
    assert first.pop("clipper") == {**NORM, "norm_type": 2, "scope": "global"}
    assert first == dict(common, step=1, norm=5, threshold=1, clipped=True, skipped=False)
    assert second == dict(common, step=2, norm=None, threshold=None, clipped=False, skipped=True)


def test_scopes_and_groups_get_their_own_figures(tmp_path):
    inner = {**NORM, "scope": "parameter", "norm_type": "inf"}
    trainer([[3, 4]], {"type": "groups", "groups": [[["w"], inner]]}, tmp_path).train()
    assert steps(tmp_path)[0]["parts"] == {
        "groups[0]": {"norm": 4, "threshold": None, "clipped": True},
        "groups[0]/weight": {"norm": 4, "threshold": 1, "clipped": True},
    }


@pytest.mark.parametrize("tail", [b"", b"\n", b'\n{"ste', b'\n{"step":3}\n{"step":4}\n{"s'])
def test_resuming_leaves_each_step_once(tmp_path, tail):
    (tmp_path / LOG_NAME).write_bytes(b'{"step":1}\n{"step":2}' + tail)
    log = StepLog(tmp_path, {})
    log.write(3, 0, RESULT, None)
    log.close(None)
    assert column(tmp_path, "step") == [1, 2, 3]


@pytest.mark.parametrize("fault", ["a folder in the way", "a full disk"])
def test_an_unwritable_log_warns_and_training_goes_on(tmp_path, caplog, fault):
    if fault == "a folder in the way":
        (tmp_path / LOG_NAME).mkdir()
    elif Path("/dev/full").exists():
        (tmp_path / LOG_NAME).symlink_to("/dev/full")
    else:
        pytest.skip("needs /dev/full")
    assert total(trainer([[3, 4]] * 250, NORM, tmp_path)) == approx([150, 200], rel=1e-4)
    assert caplog.text.count("Cannot write") == 1


def test_a_disk_that_fills_mid_line_and_is_then_freed_loses_nothing(tmp_path):
    log = StepLog(tmp_path, {})
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (500, limits[1]))
    try:
        for step in range(1, 20):
            log.write(step, 0, RESULT, None)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert 0 < len([json.loads(x) for x in (tmp_path / LOG_NAME).read_text().splitlines()]) < 19
    log.close(None)
    assert column(tmp_path, "step") == list(range(1, 20))
