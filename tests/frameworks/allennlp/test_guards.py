"""A bad trainer block fails early, and costs nothing."""

import json
import re

import pytest
from allennlp.common.checks import ConfigurationError
from allennlp.training import GradientDescentTrainer, Trainer

from tests.support import runs
from tests.support.runs import config, train
from tests.support.tensors import NORM, build
from tests.support.trainers import total, trainer


@Trainer.register("test_unaware", constructor="from_partial_objects")
class Unaware(GradientDescentTrainer):
    pass


UNMATCHED = {"type": "groups", "groups": [[["nothing"], NORM]]}
NEAR_MISSES = ["gradient_cliper", "gradient_clipping", "grad_clipper", "clipper", "gradientClipper"]
BAD = [
    ({"gradient_clipper": {**NORM, "max_norm": 0}}, "'max_norm' is 0"),
    ({"gradient_clipper": False}, "the block is false"),
    ({"gradient_clipper": NORM, "grad_norm": 0}, "'grad_norm' is 0"),
    ({"gradient_clipper": NORM, "grad_norm": -1}, "'grad_norm' is -1"),
    ({"gradient_clipper": NORM, "grad_clipping": 5}, '"clip_value": 5'),
    ({"gradient_clipper": NORM, "type": "test_unaware"}, "'test_unaware' would ignore"),
    ({"gradient_clipper": NORM, "amp_dtype": "bfloat16"}, "without use_amp"),
    ({"use_amp": True, "amp_dtype": "bfloat16"}, "without a gradient_clipper"),
    ({"gradient_clipper": NORM, "use_amp": True, "amp_dtype": "bf16"}, "'amp_dtype' is .*bfloat16"),
    ({"gradient_clip_val": 1}, "Did you mean 'gradient_clipper'"),
    *(({key: NORM}, f"'{key}'.*Did you mean 'gradient_clipper'") for key in NEAR_MISSES),
]


def existing_run(tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "run" / "best.th").write_text("precious")
    return tmp_path / "run"


def contents(tmp_path):
    found = (p for p in tmp_path.rglob("*") if p.is_file() and p.name != "run.json")
    return {str(p.relative_to(tmp_path)): p.read_bytes() for p in found}


@pytest.mark.parametrize("command", ["train", "find-lr"])
@pytest.mark.parametrize("settings, message", BAD)
def test_refused_before_reading_data_or_forcing(tmp_path, settings, message, command):
    run, made = existing_run(tmp_path), config(**settings)
    made["train_data_path"] = "does not exist"
    with pytest.raises(ConfigurationError, match=message):
        runs.allennlp(command, runs.write(run, made), "-s", run, "--force")
    assert contents(tmp_path) == {"run/best.th": b"precious"}


def test_force_waits_for_what_only_the_model_can_show(tmp_path):
    run = existing_run(tmp_path)
    with pytest.raises(ConfigurationError, match="matches no parameter"):
        train(run, config(UNMATCHED), "--force")
    assert contents(tmp_path) == {"run/best.th": b"precious"}


def test_force_still_replaces_a_run_once_training_starts(tmp_path):
    made = config({**NORM, "on_nonfinite": "error"})
    made["model"].update(type="spiky_tagger", batch=2, factor="nan")
    with pytest.raises(RuntimeError, match="the loss is nan"):
        train(existing_run(tmp_path), made, "--force")
    assert b"precious" not in contents(tmp_path).values()
    assert runs.column(tmp_path / "run", "step") == [1, 2]


@pytest.mark.parametrize(
    "key", ["num_epoch", "gradient_scaler", "gradient_checkpointing", "clip_id"]
)
def test_other_unknown_keys_get_a_warning(key, caplog):
    trainer([], None, **{key: 1})
    assert f"no key '{key}'" in caplog.text


def test_the_block_offered_for_grad_clipping_works():
    with pytest.raises(ConfigurationError) as caught:
        trainer([], {**NORM, "on_nonfinite": "error"}, grad_clipping=4)
    alone, both = map(json.loads, re.findall("gradient_clipper: (.*)", str(caught.value)))
    assert total(trainer([[3, 12]], alone)) == total(trainer([[3, 12]], None, grad_clipping=4))
    assert total(trainer([[3, 12]], both)) == pytest.approx([0.6, 0.8])


def test_a_stock_subclass_built_in_python_refuses_a_clipper():
    with pytest.raises(ConfigurationError, match="ClippingGradientDescentTrainer"):
        trainer([], None, cls=Unaware, gradient_clipper=build(NORM))


def test_fairscale_is_refused_on_the_cpu(tmp_path):
    made = runs.on_two_ranks(config(NORM), ddp_accelerator={"type": "fairscale_fsdp"})
    with pytest.raises(ConfigurationError, match="'fairscale_fsdp' needs CUDA"):
        train(tmp_path / "run", made)


def test_a_block_outside_the_trainer_is_not_ignored(tmp_path):
    with pytest.raises(ConfigurationError, match="gradient_clipper"):
        train(tmp_path / "run", {**config(), "gradient_clipper": NORM})
