"""The oracle is each head's logits in float64, from the projections' own outputs."""

import copy
import math

import pytest
import torch
from torch import nn

from allennlp_clip import ConfigurationError, GradientClipper, attach
from allennlp_clip.callbacks.inside import attention, logits
from tests.callbacks.models import batch, build, train
from tests.support.logs import steps
from tests.support.processes import assert_same_on_all_ranks, on_ranks

KINDS = ["torch", "allennlp", "llama", "gpt2", "bert"]


def one_layer(kind):
    """Its input does not depend on its queries and keys, and it has no dropout."""
    model = build(kind)
    for name, parameter in model.named_parameters():
        if "norm" not in name.lower() and "ln_" not in name:
            nn.init.normal_(parameter, std=0.5)
    return model.eval(), next(iter(attention.find(model)))


def oracle(model, name, kind, ids, mask):
    model, seen = copy.deepcopy(model), []
    layer = model.get_submodule(name)
    forward = layer.forward
    layer.forward = lambda *a, **k: seen.append((a, k)) or forward(*a, **k)
    model(ids, mask)
    (args, kwargs), causal = seen[0], kind in ("llama", "gpt2")
    states, layer = (args[0] if args else kwargs["hidden_states"]).double(), layer.double()
    if kind == "torch":
        q, k, _ = (states @ layer.in_proj_weight.T + layer.in_proj_bias).chunk(3, -1)
    elif kind == "gpt2":
        q, k, _ = layer.c_attn(states).chunk(3, -1)
    else:
        names = ("q_proj", "k_proj") if kind == "llama" else ("query", "key")
        q, k = (getattr(layer, each)(states) for each in names)
    q, k = (each.reshape(*ids.shape, -1, 4).transpose(1, 2) for each in (q, k))
    if kind == "llama":
        cos, sin = (each[:, None] for each in kwargs["position_embeddings"])
        q, k = (x * cos + torch.cat([-x[..., 2:], x[..., :2]], -1) * sin for x in (q, k))
        k = k[:, [0, 0, 1, 1]]
    allowed = mask.bool()[:, None, None] & (torch.ones(12, 12).tril(0 if causal else 12) > 0)
    return (q @ k.transpose(-1, -2) / 2).masked_fill(~allowed, -math.inf).amax((0, 2, 3)).detach()


@pytest.mark.parametrize("kind", KINDS)
def test_each_head_that_passed_the_limit_meets_it_and_the_others_stay(tmp_path, kind):
    model, name = one_layer(kind)
    before = oracle(model, name, kind, *batch(1))
    limit = float(before.sort().values[1:3].mean())
    train(model, {"type": "monitor", "max_attention_logit": limit}, tmp_path, 1, rate=0)
    after = oracle(model, name, kind, *batch(1))
    assert after.tolist() == pytest.approx(before.clamp(max=limit).tolist(), rel=1e-4)
    assert steps(tmp_path)[0]["max_attention_logit"] >= before.max() * 0.9999


@pytest.mark.parametrize("kind", KINDS)
def test_under_the_limit_nothing_changes(kind):
    block = {"type": "auto", "max_attention_logit": 1e4, "log_activations_every": 2}
    ours, theirs = (train(build(kind), each).parameters() for each in (block, "auto"))
    assert all(map(torch.equal, ours, theirs))
    assert "Patch" not in repr(type(nn.functional.softmax)) + repr(type(torch.softmax))


def test_a_long_sequence_is_taken_in_pieces(monkeypatch):
    query, key = torch.randn(2, 4, 700, 8), torch.randn(2, 2, 700, 8)
    whole = query.double() @ key.double().repeat_interleave(2, 1).transpose(-1, -2) * 0.3
    mask = torch.zeros(2, 1, 700, 700).masked_fill(torch.rand(700, 700) < 0.5, -math.inf)
    expected = (whole + mask + torch.full((700, 700), -math.inf).triu(1)).amax((0, 2, 3))
    sizes, amax = [], torch.Tensor.amax
    monkeypatch.setattr(torch.Tensor, "amax", lambda x, *a: sizes.append(x.numel()) or amax(x, *a))
    found = logits.largest_logits(query, key, mask, True, 0.3)
    assert found.tolist() == pytest.approx(expected.tolist(), rel=1e-5)
    assert max(sizes) < whole.numel() / 5


def test_accumulation_two_optimizers_and_master_weights():
    model, name = one_layer("torch")
    before = torch.maximum(*(oracle(model, name, "torch", *batch(i)) for i in (1, 2)))
    weight = model.get_submodule(name).in_proj_weight
    first = torch.optim.SGD([weight], 0)
    first.state[weight]["master"] = weight.detach().double()
    second = torch.optim.SGD([p for p in model.parameters() if p is not weight], 0)
    block = {"type": "monitor", "max_attention_logit": 1}
    pipelines = [attach(block, model, each) for each in (first, second)]
    for i in (1, 2):
        model(*batch(i)).backward()
    first.step(), second.step()
    for each in pipelines:
        each.close()
    after = torch.maximum(*(oracle(model, name, "torch", *batch(i)) for i in (1, 2)))
    assert before.min() > 1 and after.tolist() == pytest.approx([1] * 4, rel=1e-4)
    assert torch.allclose(first.state[weight]["master"].float(), weight)


def under_ddp(rank):
    model, name = one_layer("torch")
    block = {"type": "monitor", "max_attention_logit": 1}
    wrapped = nn.parallel.DistributedDataParallel(model)
    train(wrapped, block, steps=1, rate=0, batches=lambda _: batch(rank))
    assert_same_on_all_ranks([each.tolist() for each in model.parameters()])
    after = torch.maximum(*(oracle(model, name, "torch", *batch(i)) for i in (0, 1)))
    assert after.tolist() == pytest.approx([1] * 4, rel=1e-4)


@pytest.mark.slow
def test_all_ranks_scale_by_the_largest_logit_of_any(tmp_path):
    on_ranks(under_ddp, tmp_path)


def with_lora():
    peft = pytest.importorskip("peft")
    model = build("llama")
    peft.inject_adapter_in_model(peft.LoraConfig(target_modules=["q_proj"]), model.lm)
    return model


def with_qk_norm():
    model = build("torch")
    model.encoder.layers[1].self_attn.q_norm = nn.LayerNorm(4)
    return model


def with_its_own_kernel():
    model = build("torch")
    for layer in model.encoder.layers:
        layer.self_attn.forward = lambda states, *_, **__: (states, None)
    return model


@pytest.mark.parametrize(
    "make, reason",
    [
        (with_lora, "frozen weights, as under LoRA"),
        (with_qk_norm, "q_norm' normalises"),
        (lambda: nn.Linear(2, 2), "no attention layer was found"),
        (with_its_own_kernel, "logits cannot be seen"),
    ],
)
def test_it_is_never_silently_off(make, reason):
    with pytest.raises(ConfigurationError, match=f"max_attention_logit.*{reason}"):
        train(make(), {"type": "auto", "max_attention_logit": 30}, steps=2)


class Swin(nn.Module):
    def __init__(self):
        super().__init__()
        transformers = pytest.importorskip("transformers", "4.48")
        sizes = {"image_size": 16, "embed_dim": 8, "depths": [1], "num_heads": [2]}
        self.net = transformers.Swinv2Model(transformers.Swinv2Config(window_size=4, **sizes))

    def forward(self, ids, mask):
        return self.net(torch.randn(2, 3, 16, 16)).last_hidden_state[..., 0].mean()


def gpt_oss():
    pytest.importorskip("transformers", "4.55")
    return build("gpt_oss", head_dim=4, num_local_experts=2, num_experts_per_tok=1)


@pytest.mark.parametrize(
    "make, reason",
    [
        (gpt_oss, "subtracts the largest logit"),
        (Swin, "do not shrink"),
        (lambda: build("gpt_bigcode", multi_query=False), "do not shrink"),
    ],
)
def test_a_layer_that_scaling_would_not_help_is_refused_with_its_weights(make, reason):
    model = make()
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(ConfigurationError, match=f"max_attention_logit.*{reason}"):
        train(model, {"type": "auto", "max_attention_logit": 1e-3})
    assert all(torch.equal(before[name], now) for name, now in model.state_dict().items())


def test_a_bare_call_refuses_it():
    (model := build("torch"))(*batch(1)).backward()
    clipper = GradientClipper.from_config({"type": "monitor", "max_attention_logit": 30})
    with pytest.raises(ConfigurationError, match="max_attention_logit"):
        clipper(model)
