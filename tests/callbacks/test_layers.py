"""What the step log records of each layer, and what the report makes of it."""

import copy

import pytest
import torch

import allennlp_clip
from tests.callbacks.models import batch, build, train
from tests.support.logs import steps

BLOCK = {"type": "norm", "max_norm": 0.1, "log_activations_every": 5}
NEW = {"attention_logits_growing", "activations_growing", "nonfinite_module"}


def findings(folder):
    return {each["code"]: each["text"] for each in allennlp_clip.report(folder).findings}


def test_the_figures_of_a_layer(tmp_path):
    def norm(tensors):
        return float(torch.cat([each.detach().double().flatten() for each in tensors]).norm())

    model = build("torch").eval()
    before, outputs = copy.deepcopy(model), []
    old, new = before.encoder.layers[1], model.encoder.layers[1]
    old.register_forward_hook(lambda *seen: outputs.append(seen[2]))
    before(*batch(1)).backward()
    train(model, BLOCK, tmp_path, 1)
    found = steps(tmp_path)[0]["layers"]
    assert list(found) == ["embedding", "head", "encoder.layers.0", "encoder.layers.1"]
    moved = norm(a - b for a, b in zip(new.parameters(), old.parameters()))
    expected = {
        "activation": norm(outputs) / outputs[0].numel() ** 0.5,
        "norm": norm(each.grad for each in old.parameters()),
        "update_ratio": moved / norm(old.parameters()),
    }
    assert found["encoder.layers.1"].pop("attention_logit") > 0
    assert found["encoder.layers.1"] == pytest.approx(expected, rel=0.01)


def test_a_healthy_run_gets_no_finding_and_a_deep_model_a_small_log(tmp_path):
    train(build("torch"), BLOCK, tmp_path / "a", 60, rate=1)
    assert [each["step"] for each in steps(tmp_path / "a") if "layers" in each][:3] == [1, 6, 11]
    assert NEW.isdisjoint(findings(tmp_path / "a"))
    train(build("torch", layers=100), BLOCK, tmp_path / "b", 1)
    assert (tmp_path / "b" / "gradient_clipping.jsonl").stat().st_size < 15_000


@pytest.mark.parametrize(
    "weight, code",
    [
        ("self_attn.in_proj_weight", "attention_logits_growing"),
        ("norm2.weight", "activations_growing"),
    ],
)
def test_the_layer_in_which_growth_began(tmp_path, weight, code):
    def batches(step):
        model.get_parameter(f"encoder.layers.1.{weight}").data *= 1.5 if step > 20 else 1
        return batch(step)

    model = build("torch", layers=3)
    train(model, BLOCK, tmp_path, 46, batches=batches)
    assert "began in 'encoder.layers.1'" in findings(tmp_path)[code]
    labels = [axes.get_ylabel() for axes in allennlp_clip.report(tmp_path).figure().axes]
    assert {"Activations", "Attention logit"} <= set(labels)
