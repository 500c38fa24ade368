"""Real engines on two CPU ranks."""

from importlib.util import find_spec
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from pytest import approx

from allennlp_clip import ConfigurationError, attach
from allennlp_clip.frameworks import deepspeed as adapter
from allennlp_clip.frameworks import zero
from tests.support import oracle
from tests.support.engines import start_deepspeed, zero_config
from tests.support.logs import column, steps
from tests.support.oracle import BLOCKS, LR, Net
from tests.support.processes import assert_same_on_all_ranks, on_ranks
from tests.support.tensors import NORM, build

pytestmark = pytest.mark.skipif(not find_spec("deepspeed"), reason="needs DeepSpeed")

DATA = oracle.rows(nan=2)
BF16 = {"bf16": {"enabled": True}}
CONFIGS = {
    **{f"ZeRO {stage}": zero_config(stage) for stage in range(4)},
    **{f"ZeRO {stage}, offload": zero_config(stage, True) for stage in (1, 2, 3)},
    **{f"ZeRO {stage}, bf16": zero_config(stage, **BF16) for stage in range(4)},
    "ZeRO 1, bf16, fp32 sums": zero_config(1, **BF16, data_types={"grad_accum_dtype": "fp32"}),
    "ZeRO 3, bf16, offload": zero_config(3, True, **BF16),
}


def new_engine(config, net=None, **settings):
    net = net or Net()
    groups = [{"params": list(part.parameters())} for part in (net.first, net.second)]
    optimizer = torch.optim.SGD(groups, LR, **settings)
    return start_deepspeed().initialize(model=net, optimizer=optimizer, config=config)[0]


def run(engine, data):
    for x, weight in zip(*data):
        for row in (dist.get_rank(), 2 + dist.get_rank()):
            engine.backward(engine(x[row : row + 1], weight[row : row + 1]))
            engine.step()


def weights_of(engine):
    with start_deepspeed().zero.GatheredParameters(list(engine.module.parameters())):
        return [p.detach().clone() for p in engine.module.parameters()]


def every_rule(rank, tmp_path, names):
    for name in names:
        for rule in BLOCKS:
            folder, engine = tmp_path / name / rule, new_engine(CONFIGS[name])
            adapter.attach(BLOCKS[rule], engine, folder)
            run(engine, [each[:3] for each in DATA])
            engine.save_checkpoint(folder)
            run(engine, [each[3:4] for each in DATA])  # Lost to a crash.

            engine = new_engine(CONFIGS[name])
            clipping = adapter.attach(BLOCKS[rule], engine, folder)
            engine.load_checkpoint(folder)
            run(engine, [each[3:] for each in DATA])
            assert_same_on_all_ranks(clipping.last_result)
            assert engine.get_global_grad_norm() == clipping.last_result.norm
            tolerance = 0.02 if "bf16" in name else 2e-5
            try:
                oracle.assert_matches(rule, DATA, weights_of(engine), steps(folder), tolerance)
            except AssertionError as error:
                raise AssertionError(f"{name}, {rule}") from error


@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
def test_matches_float64_across_a_resume(tmp_path, dtype):
    names = [name for name in CONFIGS if ("bf16" in name) == (dtype == "bf16")]
    on_ranks(every_rule, tmp_path, 2, tmp_path, names)


def other_cases(rank, tmp_path):
    # 'auto' reads the weights and the optimizer as it would in one process.
    net, data = Net(), oracle.rows()
    optimizer = torch.optim.SGD(net.parameters(), LR * 30, momentum=0.5)
    alone = attach("auto", net, optimizer, log_dir=tmp_path / "alone")
    for x, weight in zip(*data):
        optimizer.zero_grad()
        alone.observe(loss := net(x, weight))
        loss.backward()
        optimizer.step()
    for stage in range(4):
        monitor = {"enabled": True, "output_path": str(tmp_path / str(stage))}
        engine = new_engine(zero_config(stage, csv_monitor=monitor), momentum=0.5)
        for group in engine.basic_optimizer.param_groups:
            group["lr"] *= 30
        adapter.attach("auto", engine)
        run(engine, data)
        assert all(
            torch.allclose(a, b, atol=1e-4) for a, b in zip(weights_of(engine), net.parameters())
        )
        assert column(tmp_path / str(stage), "threshold") == approx(
            column(tmp_path / "alone", "threshold"), rel=1e-3
        )
        assert list((tmp_path / str(stage)).rglob("*clip_rate*.csv"))

    # A loss scale stays in the fragments, and an overflow in one rank's own skips on both.
    for stage in (2, 3):
        engine = new_engine(zero_config(stage))
        engine.optimizer.loss_scaler.cur_scale = 1024.0
        adapter.attach(BLOCKS["value"], engine, tmp_path / "scaled")
        run(engine, DATA)
        oracle.assert_matches("value", DATA, weights_of(engine), steps(tmp_path / "scaled"))

    engine = new_engine(zero_config(2))
    with pytest.raises(ConfigurationError, match=r"ZeRO.*frameworks\.deepspeed\.attach"):
        build(NORM)(engine.module.named_parameters())
    with pytest.raises(ConfigurationError, match=r"'agc'.*ZeRO 2"):
        adapter.attach("agc", engine)
    with pytest.raises(ConfigurationError, match=r'"max_norm": 0\.3'):
        adapter.attach(NORM, new_engine(zero_config(2, gradient_clipping=0.3)))
    with mock.patch.object(engine, "has_moe_layers", True), pytest.raises(
        ConfigurationError, match="experts"
    ):
        adapter.attach(NORM, engine)
    del engine.optimizer.check_grad_overflow
    with pytest.raises(ConfigurationError, match=r"relies on.*check_grad_overflow"):
        adapter.attach(NORM, engine)

    engine = new_engine(zero_config(3))  # On CUDA, DeepSpeed waits for a stream to give a piece.
    pieces = zero.optimizer_for(engine)
    engine.backward(engine(DATA[0][0], DATA[1][0]))
    accelerator = start_deepspeed().get_accelerator()
    with mock.patch.object(accelerator, "resolves_data_dependency", lambda: False):
        engine.optimizer.reduce_and_partition_stream = stream = mock.Mock()
        pieces.fetch_gradients()
    assert stream.synchronize.call_count == 1

    autocast = {"torch_autocast": {"enabled": True, "dtype": "float16"}}
    with pytest.raises(ConfigurationError, match="torch_autocast"):
        adapter.attach(NORM, new_engine(zero_config(2, **autocast)))
    engine = new_engine(zero_config(0, **autocast))
    engine.torch_autocast_z0_gradscaler._init_scale = 4.0
    adapter.attach(BLOCKS["norm"], engine, tmp_path / "autocast")
    run(engine, DATA)
    oracle.assert_matches("norm", DATA, weights_of(engine), steps(tmp_path / "autocast"), 0.005)


def test_auto_monitors_scales_and_refusals(tmp_path):
    on_ranks(other_cases, tmp_path, 2, tmp_path)


def overflows_in_fp16(rank, stage):
    deepspeed = start_deepspeed()
    from allennlp_clip.frameworks.deepspeed import attach

    model = torch.nn.Linear(4, 1)
    config = zero_config(stage, gradient_clipping=0, gradient_accumulation_steps=1)
    config["fp16"] = {"enabled": True, "initial_scale_power": 3, "hysteresis": 1}
    accelerator = deepspeed.accelerator.get_accelerator()
    with mock.patch.object(accelerator, "is_fp16_supported", lambda: True):
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        engine = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]
    clipping, results = attach({"type": "monitor", "on_divergence": "rollback"}, engine), []
    for step in range(45):
        size = 1e6 if 30 <= step < 40 else 1
        engine.backward(size * engine(torch.ones(1, 4).half()).float().sum())
        engine.step()
        results.append(clipping.last_result)
    assert [step for step, each in enumerate(results, 1) if each.rollback] == [40]
    assert not results[-1].skipped and engine.optimizer.loss_scale == 8


def test_in_fp16_a_roll_back_comes_before_the_scaler_gives_up(tmp_path):
    on_ranks(overflows_in_fp16, tmp_path, 1, 2)
