"""`attach` and `BackwardClipping` in loops of plain torch, Fabric and Accelerate."""

import copy
import io
import json
import math
import pickle

import pytest
import torch
from pytest import approx

from allennlp_clip import BackwardClipping, ConfigurationError, NonFiniteGradientError, attach
from tests.support import oracle
from tests.support.logs import column, steps
from tests.support.oracle import BLOCKS, LR, Net
from tests.support.processes import assert_same_on_all_ranks, on_ranks
from tests.support.tensors import NORM, WITH_TEXT, close, needs_torch_2, real_scaler

DATA = oracle.rows(nan=2)


def loop(model, optimizer, clipping, data, scaler=None):
    for x, weight in zip(*data):
        optimizer.zero_grad()
        for half in (slice(0, 2), slice(2, 4)):
            loss = model(x[half], weight[half]) / 2
            clipping.observe(loss, [f"{row[0]:.4f}" for row in x[half]])
            (scaler.scale(loss) if scaler else loss).backward()
        if scaler:
            scaler.step(optimizer)
            scaler.update()
        else:
            optimizer.step()


@pytest.mark.parametrize("rule", BLOCKS)
@pytest.mark.parametrize("way", ["plain", "scaler", pytest.param("fused", marks=needs_torch_2)])
def test_matches_float64_across_a_resume(tmp_path, rule, way):
    def start():
        model = Net()
        optimizer = torch.optim.SGD(
            model.parameters(), LR, **({"fused": True} if way == "fused" else {})
        )
        scaler = None if way == "plain" else real_scaler(init_scale=64.0)
        return (
            model,
            optimizer,
            attach({**BLOCKS[rule], **WITH_TEXT}, model, optimizer, scaler, tmp_path),
            scaler,
        )

    model, optimizer, clipping, scaler = start()
    loop(model, optimizer, clipping, [each[:3] for each in DATA], scaler)
    assert scaler is None or scaler.get_scale() == 64  # A NaN loss is no overflow.
    file = io.BytesIO()
    torch.save([model.state_dict(), optimizer.state_dict()], file)
    loop(model, optimizer, clipping, [each[3:5] for each in DATA], scaler)  # Lost to a crash.

    model, optimizer, clipping, scaler = start()
    for part, state in zip((model, optimizer), torch.load(io.BytesIO(file.getvalue()))):
        part.load_state_dict(state)
    loop(model, optimizer, clipping, [each[3:] for each in DATA], scaler)
    oracle.assert_matches(rule, DATA, model.parameters(), steps(tmp_path))
    assert scaler is None or scaler.get_scale() == 64  # A rule's skip is no overflow.
    kept = map(
        json.loads, (tmp_path / "_gradient_clipping_examples.jsonl").read_text().splitlines()
    )
    assert {each["step"]: len(each["examples"]) for each in kept} == {2: 4, 4: 4}


@needs_torch_2
def test_a_fused_optimizer_under_a_scaler_that_was_not_passed(tmp_path):
    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), LR, fused=True)
    clipping = attach(BLOCKS["value"], model, optimizer, log_dir=tmp_path)
    loop(model, optimizer, clipping, DATA, real_scaler())
    oracle.assert_matches("value", DATA, model.parameters(), steps(tmp_path))


def test_closures_and_a_subclass_that_calls_super(tmp_path):
    class Counting(torch.optim.SGD):
        def step(self, closure=None):
            loss = super().step(closure)
            self.param_groups[0]["count"] = self.param_groups[0].get("count", 0) + 1
            return loss

    model = Net()
    optimizer = Counting(model.parameters(), LR)
    attach(BLOCKS["skip"], model, optimizer, log_dir=tmp_path)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 100)
    for x, weight in zip(*DATA):

        def closure(x=x, weight=weight):
            optimizer.zero_grad()
            loss = model(x, weight)
            loss.backward()
            return loss

        assert isinstance(optimizer.step(closure), torch.Tensor)
        scheduler.step()
    oracle.assert_matches("skip", DATA, model.parameters(), steps(tmp_path))
    assert optimizer.param_groups[0]["count"] == 4


def test_lbfgs_sees_only_clipped_gradients():
    model, seen = Net(), []
    optimizer = torch.optim.LBFGS(model.parameters(), lr=0.01, max_iter=3)
    clipping = attach({**NORM, "max_norm": 0.01}, model, optimizer)

    def closure():
        seen.append(clipping.last_result)
        optimizer.zero_grad()
        loss = model(DATA[0][0], DATA[1][0])
        loss.backward()
        return loss

    optimizer.step(closure)
    assert len(seen) == clipping.clipper.completed_steps > 1
    assert optimizer.state_dict()["state"][0]["prev_flat_grad"].norm() == approx(0.01)


def test_optimizers_that_are_given_one_folder_keep_a_log_each(tmp_path, caplog):
    def train(model, data, order, saved=None):
        optimizers = [torch.optim.SGD(part.parameters(), LR) for part in model.children()]
        for i, optimizer in enumerate(optimizers):
            attach(BLOCKS["autoclip"], model, optimizer, log_dir=tmp_path)
            if saved:
                optimizer.load_state_dict(saved[i])
        for x, weight in zip(*data):
            model.zero_grad()
            model(x, weight).backward()
            for i in order:
                optimizers[i].step()
        return [optimizer.state_dict() for optimizer in optimizers]

    model = Net()
    saved = train(model, [each[:3] for each in DATA], [0, 1])
    train(model, [each[3:] for each in DATA], [1, 0], saved)
    oracle.assert_matches("layers", DATA, model.parameters(), None)
    for folder, part in [(tmp_path, "first"), (tmp_path / "optimizer_1", "second")]:
        assert column(folder, "step") == [1, 2, 3, 4, 5, 6]
        assert all(name.startswith(part) for name in column(folder, "largest"))
    assert "so this one logs to" in caplog.text


def test_a_url_as_the_folder_gets_a_warning_that_says_where_the_log_is(
    tmp_path, monkeypatch, caplog
):
    monkeypatch.chdir(tmp_path)
    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), LR)
    loop(model, optimizer, attach(NORM, model, optimizer, log_dir="memory://runs/a"), DATA)
    (log,) = tmp_path.rglob("gradient_clipping.jsonl")
    assert f"the local folder {log.parent}." in caplog.text


def test_a_pipeline_can_be_copied_in_the_middle_of_a_run(tmp_path):
    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), LR)
    clipping = attach(BLOCKS["autoclip"], model, optimizer, log_dir=tmp_path)
    loop(model, optimizer, clipping, [each[:3] for each in DATA])
    for copied in (copy.deepcopy(clipping), pickle.loads(pickle.dumps(clipping))):
        assert copied.state_dict() == clipping.state_dict()
    loop(model, optimizer, clipping, [each[3:] for each in DATA])
    oracle.assert_matches("autoclip", DATA, model.parameters(), steps(tmp_path))


def test_a_generator_of_parameters_outlasts_a_new_group():
    model = Net()
    optimizer = torch.optim.SGD(model.first.parameters(), LR)
    clipping = attach(BLOCKS["layers"], model.named_parameters(), optimizer)
    optimizer.add_param_group({"params": model.second.parameters()})
    loop(model, optimizer, clipping, DATA)
    oracle.assert_matches("layers", DATA, model.parameters(), None)


def test_arguments_in_the_wrong_place_are_named():
    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), LR)
    for arguments, message in [
        ((NORM, model, [optimizer]), "several optimizers.*Pipeline"),
        ((model, optimizer, NORM), "a dict as optimizer.*block, model, optimizer"),
        ((NORM, model, optimizer, "runs"), "a str as scaler="),
    ]:
        with pytest.raises(TypeError, match=message):
            attach(*arguments)
    loop(model, optimizer, attach(BLOCKS["norm"], model, optimizer), DATA)
    oracle.assert_matches("norm", DATA, model.parameters(), None)


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_skipped_batch_leaves_batch_norm_usable(caplog, bad):
    torch.manual_seed(0)
    sound, unused = torch.nn.BatchNorm1d(3), torch.nn.LazyBatchNorm1d(affine=False)
    model = torch.nn.ModuleDict({"sound": sound, "spoilt": copy.deepcopy(sound), "unused": unused})
    reference, optimizer = copy.deepcopy(sound), torch.optim.SGD(model.parameters(), LR)
    attach(NORM, model, optimizer)
    for step, x in enumerate(5 + torch.randn(60, 64, 3)):
        optimizer.zero_grad()
        spoilt = model["spoilt"](x * (bad if step in (3, 4) else 1))
        (sound(x) + spoilt).square().mean().backward()
        optimizer.step()
        reference(x)
    assert torch.equal(sound.running_mean, reference.running_mean)
    assert model["spoilt"].running_mean.tolist() == approx(
        reference.running_mean.tolist(), abs=0.05
    )
    assert caplog.text.count("running statistics of 'spoilt'") == 1


def test_attaching_after_the_optimizer_was_loaded_and_twice():
    model = Net()
    optimizer, other = (torch.optim.SGD(model.parameters(), LR) for _ in range(2))
    loop(model, optimizer, attach(BLOCKS["autoclip"], model, optimizer), DATA)
    other.load_state_dict(optimizer.state_dict())
    assert attach(BLOCKS["autoclip"], model, other).clipper.completed_steps == 6
    with pytest.raises(ConfigurationError, match=r"already.*chain"):
        attach(NORM, model, other)


@needs_torch_2
def test_a_distributed_checkpoint_keeps_the_history_and_the_log(tmp_path):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

    for data, is_resume in [
        ([each[:3] for each in DATA], False),
        ([each[3:] for each in DATA], True),
    ]:
        model = Net()
        optimizer = torch.optim.SGD(model.parameters(), LR)
        clipping = attach(BLOCKS["layers"], model, optimizer, log_dir=tmp_path)
        if is_resume:
            state = dict(zip(["model", "optimizer"], get_state_dict(model, optimizer)))
            dcp.load(state, checkpoint_id=tmp_path / "saved")
            set_state_dict(
                model,
                optimizer,
                model_state_dict=state["model"],
                optim_state_dict=state["optimizer"],
            )
        loop(model, optimizer, clipping, data)
        optimizer.zero_grad()
        state = dict(zip(["model", "optimizer"], get_state_dict(model, optimizer)))
        dcp.save(state, checkpoint_id=tmp_path / ("later" if is_resume else "saved"))
    oracle.assert_matches("layers", DATA, model.parameters(), steps(tmp_path))


def test_master_copies_are_clipped_under_the_models_names(tmp_path):
    model = Net().bfloat16()
    masters = [p.detach().float().requires_grad_() for p in model.parameters()]
    optimizer = torch.optim.SGD(masters, LR)
    attach(BLOCKS["layers"], model, optimizer, log_dir=tmp_path)
    for x, weight in zip(*(each.double().numpy() for each in DATA)):
        found = oracle.gradients([m.detach().double().numpy() for m in masters], x, weight)[1]
        for master, gradient in zip(masters, found):
            master.grad = torch.tensor(gradient).float()
        optimizer.step()
        for parameter, master in zip(model.parameters(), masters):
            parameter.data.copy_(master)
    oracle.assert_matches("layers", DATA, masters, None)
    assert list(steps(tmp_path)[0]["parts"]) == ["first", "second"]


@pytest.mark.slow
@needs_torch_2
def test_a_compiled_step(tmp_path):
    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), LR)
    clipping = attach(BLOCKS["autoclip"], model, optimizer, log_dir=tmp_path)
    torch.compile(loop, backend="eager")(model, optimizer, clipping, DATA)
    oracle.assert_matches("autoclip", DATA, model.parameters(), steps(tmp_path))


def two_ranks(rank, tmp_path, way):
    from torch.nn.parallel import DistributedDataParallel

    for rule in BLOCKS:
        model, folder = Net(), tmp_path / rule
        if way == "ddp":
            optimizer = torch.optim.SGD(model.parameters(), LR)
            wrapped = DistributedDataParallel(model)
        else:
            from fairscale.nn.data_parallel import ShardedDataParallel
            from fairscale.optim import OSS

            optimizer = OSS(model.parameters(), torch.optim.SGD, lr=LR)
            wrapped = (
                ShardedDataParallel(model, optimizer)
                if way == "sharded"
                else DistributedDataParallel(model)
            )
        clipping = attach({**BLOCKS[rule], **WITH_TEXT}, wrapped, optimizer, log_dir=folder)
        own = slice(2 * rank, 2 * rank + 2)
        for x, weight in zip(*DATA):
            wrapped.zero_grad()
            loss = wrapped(x[own], weight[own])
            clipping.observe(loss, [f"from rank {rank}"])
            loss.backward()
            optimizer.step()
            assert_same_on_all_ranks(repr(clipping.last_result))
        oracle.assert_matches(rule, DATA, model.parameters(), steps(folder))
        assert (
            '["from rank 0","from rank 1"]'
            in (folder / "_gradient_clipping_examples.jsonl").read_text()
        )


@pytest.mark.slow
@pytest.mark.parametrize("way", ["ddp", "oss", "sharded"])
def test_two_ranks_agree(tmp_path, way):
    if way != "ddp":
        pytest.importorskip("fairscale")
    on_ranks(two_ranks, tmp_path, 2, tmp_path, way)


@pytest.mark.slow
@pytest.mark.parametrize("scaled", [False, True])
def test_fabric(tmp_path, scaled):
    fabric_module = pytest.importorskip("lightning.fabric")
    scaler = real_scaler() if scaled else None
    plugins = scaler and fabric_module.plugins.MixedPrecision("16-mixed", "cpu", scaler)
    fabric, net = fabric_module.Fabric(accelerator="cpu", plugins=plugins), Net()
    net.forward = torch.autocast("cpu", enabled=False)(net.forward)
    model, optimizer = fabric.setup(net, torch.optim.SGD(net.parameters(), LR))
    clipping = attach(BLOCKS["layers"], model, optimizer, scaler, tmp_path)
    for x, weight in zip(*DATA):
        optimizer.zero_grad()
        loss = model(x, weight)
        clipping.observe(loss)
        fabric.backward(loss)
        optimizer.step()
    oracle.assert_matches("layers", DATA, net.parameters(), steps(tmp_path))
    assert list(steps(tmp_path)[0]["parts"]) == ["first", "second"]


@pytest.mark.slow
@pytest.mark.parametrize("scaled", [False, True])
def test_accelerate_clips_once_for_each_accumulated_step(tmp_path, scaled):
    accelerate = pytest.importorskip("accelerate")
    # It is one for the whole process, and remembers any Trainer that stopped in mid-epoch.
    accelerate.state.GradientState._reset_state()
    accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=2)
    accelerator.scaler, net = real_scaler() if scaled else None, Net()
    model, optimizer = accelerator.prepare(net, torch.optim.SGD(net.parameters(), LR))
    clipping = attach(BLOCKS["skip"], model, optimizer, accelerator.scaler, tmp_path)
    for x, weight in zip(DATA[0].view(-1, 2, 3), DATA[1].view(-1, 2)):
        with accelerator.accumulate(model):
            loss = model(x, weight)
            clipping.observe(loss / 2)
            accelerator.backward(loss)
            optimizer.step()
            optimizer.zero_grad()
    oracle.assert_matches("skip", DATA, net.parameters(), steps(tmp_path))


def fused_back_pass(model, clipping, data):
    def step(parameter):
        if clipping.clip_parameter(parameter, optimizers[parameter]):
            optimizers[parameter].step()
        parameter.grad = None

    optimizers = {p: torch.optim.SGD([p], LR) for p in model.parameters()}
    for parameter in model.parameters():
        parameter.register_post_accumulate_grad_hook(step)
    for x, weight in zip(*data):
        loss = model(x, weight)
        loss.backward()
        clipping.end_step(loss)


@needs_torch_2
def test_a_fused_back_pass_matches_float64(tmp_path):
    model = Net()
    fused_back_pass(model, BackwardClipping(BLOCKS["value"], model, tmp_path), DATA)
    oracle.assert_matches("value", DATA, model.parameters(), steps(tmp_path))


@needs_torch_2
@pytest.mark.parametrize(
    "block",
    [
        {"type": "autoclip", "scope": "parameter"},
        {"type": "groups", "groups": [[["bias"], BLOCKS["value"]]], "default": {"type": "agc"}},
    ],
)
def test_a_fused_back_pass_matches_a_whole_step(tmp_path, block):
    fused, whole = Net(), Net()
    fused_back_pass(fused, BackwardClipping(block, fused, tmp_path / "fused"), DATA)
    optimizer = torch.optim.SGD(whole.parameters(), LR)
    loop(whole, optimizer, attach(copy.deepcopy(block), whole, optimizer, log_dir=tmp_path), DATA)
    assert all(
        torch.allclose(a, b, atol=1e-6) for a, b in zip(fused.parameters(), whole.parameters())
    )
    assert column(tmp_path / "fused", "norm_after") == close(
        column(tmp_path, "norm_after"), rel=1e-4
    )


@needs_torch_2
def test_a_fused_back_pass_follows_the_non_finite_policy():
    model = Net()
    with pytest.raises(NonFiniteGradientError, match="Step 2"):
        fused_back_pass(
            model, BackwardClipping({**BLOCKS["value"], "on_nonfinite": "error"}, model), DATA
        )
    assert all(math.isfinite(p.sum().item()) for p in model.parameters())


@pytest.mark.parametrize("block", [NORM, BLOCKS["layers"], BLOCKS["skip"], "auto", "adagc"])
def test_a_fused_back_pass_refuses_a_norm_over_several_parameters(block):
    with pytest.raises(ConfigurationError, match="several parameters"):
        BackwardClipping(block, Net())


@pytest.mark.parametrize("scaled", [False, True])
def test_a_snapshot_puts_back_all_but_the_rate_and_the_count(tmp_path, scaled):
    def go_on():
        loop(model, optimizer, clipping, [each[3:] for each in DATA], scaler)
        return copy.deepcopy(model.state_dict()), clipping.last_result.threshold

    model, scaler = Net(), real_scaler(init_scale=64.0, growth_interval=2) if scaled else None
    model.register_buffer("seen", torch.zeros(()))
    model.register_forward_hook(lambda module, *_: module.seen.add_(1) and None)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    clipping = attach(BLOCKS["autoclip"], model, optimizer, scaler, tmp_path)
    loop(model, optimizer, clipping, [each[:3] for each in DATA], scaler)
    snapshot, scale = clipping.snapshot(), scaler and scaler.get_scale()
    weights, threshold = go_on()
    for _ in range(2):
        optimizer.param_groups[0]["lr"] = 0.5
        clipping.restore(snapshot)
        assert optimizer.param_groups[0]["lr"] == 0.5 and (scaler and scaler.get_scale()) == scale
        optimizer.param_groups[0]["lr"] = 0.01
        again, same = go_on()
        assert same == threshold and all(torch.equal(again[k], weights[k]) for k in weights)
    assert column(tmp_path, "step") == list(range(1, 13))
