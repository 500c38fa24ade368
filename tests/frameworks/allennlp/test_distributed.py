"""`allennlp train` on two real gloo processes."""

import json
import math

import pytest
import torch
from allennlp.common.checks import ConfigurationError
from allennlp.nn.parallel import DdpWrappedModel
from pytest import approx

from tests.support import runs
from tests.support.processes import on_ranks
from tests.support.runs import column, config, on_two_ranks, snapshot, train, train_process
from tests.support.tensors import NORM, history, real_scaler
from tests.support.trainers import total, trainer

BLOCK = {"type": "autoclip", "percentile": 50}
SGD = {"type": "sgd", "lr": 0.5}


def assert_ranks_agree(run):
    first, second = snapshot(run, 0), snapshot(run, 1)
    runs.assert_same_weights(first["weights"], second["weights"])
    histories = [history(s["clipper"]) for s in (first, second)]
    assert histories[0] == histories[1] == [norm for norm in column(run, "norm") if norm]
    assert first["scale"] == second["scale"]
    assert (first["writes_log"], second["writes_log"]) == (True, False)


def in_one_process(tmp_path):
    """Two ranks take alternate sentences, so one batch of 16 is their two batches of 8."""
    made = config(BLOCK, optimizer=SGD)
    made["data_loader"]["batch_size"] = 16
    return train(tmp_path / "single", made)


def test_ddp_skips_together_and_recovers(tmp_path):
    def made(kill_at):
        poison = {"type": "poison", "steps": [7], "rank": 1}
        callbacks = [{"type": "kill", "step": kill_at}, poison, "snapshot"]
        return config(BLOCK, optimizer=SGD, callbacks=callbacks)

    whole, resumed, killed = tmp_path / "whole", tmp_path / "resumed", on_two_ranks(made(8))
    train_process(whole, on_two_ranks(made(0)))
    assert_ranks_agree(whole)
    assert column(whole, "skipped") == [step == 7 for step in range(1, 11)]
    assert column(whole, "norm")[:6] == approx(
        column(in_one_process(tmp_path), "norm")[:6], rel=1e-4
    )
    assert not any(name.startswith("module.") for name in column(whole, "largest"))

    assert train_process(resumed, killed, check=False).returncode != 0
    train_process(resumed, killed, "--recover")
    assert_ranks_agree(resumed)
    runs.assert_same_weights(snapshot(resumed)["weights"], snapshot(whole)["weights"])
    assert column(resumed, "threshold") == column(whole, "threshold")


def test_uneven_ranks_with_accumulation_do_not_hang(tmp_path):
    amp = runs.TORCH >= (2, 3)
    made = config(BLOCK, num_gradient_accumulation_steps=2, use_amp=amp, callbacks=["snapshot"])
    made["dataset_reader"]["max_instances"] = 49  # Four batches on rank 0, and three on rank 1.
    train_process(tmp_path / "run", on_two_ranks(made))
    assert_ranks_agree(tmp_path / "run")
    assert column(tmp_path / "run", "step") == [1, 2, 3, 4]


@runs.needs_torch_2
@pytest.mark.parametrize("accelerator", ["cpu_fsdp1", "cpu_fsdp2"])
def test_a_sharded_accelerator_matches_one_process(tmp_path, accelerator):
    made = config(BLOCK, optimizer=SGD)
    train_process(tmp_path / "run", on_two_ranks(made, ddp_accelerator={"type": accelerator}))
    single = in_one_process(tmp_path)
    for key in ("norm", "threshold"):
        assert column(tmp_path / "run", key) == approx(column(single, key), rel=1e-3)


class HandSharded(DdpWrappedModel):
    is_sharded = True

    @staticmethod
    def consolidate_sharded_state(sharded_state_files):
        return torch.load(sharded_state_files[0])

    def clip_grad_norm_(self, max_norm):
        raise AssertionError("The trainer must not need the engine's own clipping.")


def sharded_wrapper(rank):
    def made(block, **more):
        return trainer(
            [[3 + rank, 0], [math.inf if rank else 1, 0]],
            block,
            scaler=real_scaler(),
            wrap=lambda model: HandSharded(model, rank, 2),
            distributed=True,
            local_rank=rank,
            world_size=2,
            **more,
        )

    for built, limit in [(made(NORM), 1), (made(NORM, grad_norm=0.5), 0.5)]:
        assert total(built) == approx([limit * [0.6, 0.8][rank], 0])
        assert built._scaler.get_scale() == 32768
    with pytest.raises(ConfigurationError, match="flattened shards of HandSharded"):
        made({**NORM, "scope": "layer"})


def test_a_wrapper_whose_shards_do_not_describe_themselves(tmp_path):
    on_ranks(sharded_wrapper, tmp_path)


def test_a_nan_loss_on_one_rank_is_skipped_on_both(tmp_path):
    made = config(BLOCK, optimizer=SGD, callbacks=["snapshot"], num_epochs=1)
    made["model"].update(type="spiky_tagger", batch=3, factor="nan", rank=1)
    run = tmp_path / "run"
    train_process(run, on_two_ranks(made))
    assert_ranks_agree(run)
    assert column(run, "skipped") == [False, False, True, False, False]
    assert runs.metrics(run)["training_loss"] == approx(sum(filter(None, column(run, "loss"))) / 4)
    kept = map(json.loads, (run / "_gradient_clipping_examples.jsonl").read_text().splitlines())
    assert [(each["batch"], each["rank"]) for each in kept] == [(2, 0), (2, 1)]
