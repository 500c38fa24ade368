"""Every engine, on real ranks, trains as one process does in float64."""

import pytest
import torch
from torch.multiprocessing import ProcessExitedException

from tests.conformance.engines import in_torch
from tests.conformance.engines.cases import Case
from tests.conformance.engines.catalogue import ENGINES
from tests.conformance.plan import our_warnings
from tests.support import oracle
from tests.support.logs import steps
from tests.support.processes import SERVER, on_ranks
from tests.support.tensors import close

pytestmark = pytest.mark.slow

ADAM = {"optimizer": "Adam", "rate": 0.01}
CASES = {
    "a spike and a NaN": Case(oracle.AUTOCLIP, spike_at=4, nan_loss_at=2),
    "a lowered rate": Case({"type": "auto", "max_learning_rate": 0.02}, 3),
    "a ruinous rate": Case("auto", 17, 3.0, "Adam", compared_from=12),
    "a roll-back": Case({**oracle.AUTOCLIP, "on_divergence": "rollback"}, nan_weights_at=2, **ADAM),
    "a resume": Case(oracle.AUTOCLIP, spike_at=5, save_at=3, **ADAM),
}
COMPARED = "step", "norm", "norm_after", "loss", "skipped", "threshold", "learning_rate_in_force"


def steps_lost(line):
    return line.get("rollback", {}).get("steps_lost")


def train_the_reference(engine, folder):
    torch.set_num_threads(1)
    for name, case in CASES.items():
        weights = engine.reference(case._replace(save_at=None), folder / "reference" / name)
        torch.save(weights, folder / "reference" / name / "weights.pt")


def train_and_compare(engine, name, case, folder):
    with our_warnings() as warnings:
        weights = engine.train(case, folder / name)
    assert not [text for text in warnings if "ignore_checks" in text or "cannot tell" in text]
    expected = torch.load(folder / "reference" / name / "weights.pt")
    logs = steps(folder / name), steps(folder / "reference" / name)
    assert len(logs[0]) == len(logs[1]) == case.steps
    for got, want in zip(*logs):
        values = [{key: line.get(key) for key in COMPARED} for line in (got, want)]
        if want["step"] >= case.compared_from:
            assert values[0] == close(values[1], 1e-3), (name, values)
            assert got.get("rollback") == want.get("rollback"), name
        assert steps_lost(got) == steps_lost(want), name
    assert weights
    for key, values in weights.items():
        torch.testing.assert_close(values, expected[key], atol=1e-4, rtol=0)


def train_until_killed(rank, engine, folder):
    *whole, (name, killed) = CASES.items()
    for other, case in whole:
        if engine.can_be_ruined or other != "a ruinous rate":
            train_and_compare(engine, other, case, folder)
    if engine.can_resume:
        engine.train(killed._replace(kill_at=killed.save_at + 2), folder / name)


def resume(rank, engine, folder):
    train_and_compare(engine, "a resume", CASES["a resume"]._replace(resume=True), folder)


@pytest.mark.parametrize("engine", ENGINES, ids=lambda engine: engine.name)
def test_an_engine_trains_as_one_process_does(tmp_path, engine):
    if not engine.is_installed:
        pytest.skip(f"needs {engine.module}")
    reference = SERVER.Process(target=train_the_reference, args=(engine, tmp_path))
    reference.start()
    reference.join()
    assert reference.exitcode == 0
    lines = {name: steps(tmp_path / "reference" / name) for name in CASES}
    assert [line["step"] for line in lines["a spike and a NaN"] if line["skipped"]] == [2]
    assert {line["learning_rate_in_force"] for line in lines["a lowered rate"]} == {0.02}
    assert any("rollback" in line for line in lines["a roll-back"])
    assert any(map(steps_lost, lines["a ruinous rate"])) == engine.can_be_ruined

    if not engine.can_resume:
        on_ranks(train_until_killed, tmp_path, engine.ranks, engine, tmp_path)
        return
    (tmp_path / "second").mkdir()
    with pytest.raises(ProcessExitedException, match="SIGKILL"):
        on_ranks(train_until_killed, tmp_path, engine.ranks, engine, tmp_path)
    on_ranks(resume, tmp_path / "second", engine.ranks, engine, tmp_path)


def test_the_reference_matches_numpy(tmp_path):
    pytest.importorskip("torch.distributed.checkpoint.state_dict")
    case = CASES["a spike and a NaN"]
    weights = in_torch.one_process(case, tmp_path)
    oracle.assert_matches("autoclip", case.data, weights.values(), steps(tmp_path))
