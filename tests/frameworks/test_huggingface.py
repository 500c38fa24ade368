import json
import logging
from importlib.util import find_spec

import pytest
import torch
from pytest import approx

import allennlp_clip
from allennlp_clip import ConfigurationError
from tests.support import oracle
from tests.support.engines import start_deepspeed, zero_config
from tests.support.logs import clip_report, column, steps
from tests.support.oracle import BLOCKS, LR, Net
from tests.support.processes import on_ranks
from tests.support.tensors import NORM, WITH_TEXT, real_scaler

accelerate = pytest.importorskip("accelerate")
transformers = pytest.importorskip("transformers", "4.49")

from allennlp_clip.frameworks.huggingface import attach

pytestmark = pytest.mark.slow

DATA = oracle.rows(nan=2)


class Model(Net):
    def forward(self, x, weight, labels=None):
        return {"loss": super().forward(x, weight)}


class InOrder(transformers.Trainer):
    def _get_train_sampler(self, *_):
        return torch.utils.data.SequentialSampler(self.train_dataset)


def new_arguments(folder, **more):
    settings = {
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "num_train_epochs": 1,
        "optim": "sgd",
        "learning_rate": LR,
        "lr_scheduler_type": "constant",
        "logging_steps": 1,
        "save_steps": 3,
        "use_cpu": True,
        "report_to": [],
        "disable_tqdm": True,
    }
    return transformers.TrainingArguments(str(folder), **{**settings, **more})


def new_trainer(folder, scaled=False, **more):
    rows = [{"x": x, "weight": w} for x, w in zip(DATA[0].view(-1, 3), DATA[1].view(-1))]
    trainer = InOrder(Model(), new_arguments(folder, **more), train_dataset=rows)
    if scaled:  # On the CPU, `fp16=True` makes no scaler.
        trainer.accelerator.scaler = real_scaler(init_scale=64.0)
    return trainer


def train_and_resume(folder, rule, **more):
    for checkpoint in (None, str(folder / "checkpoint-3")):
        trainer = new_trainer(folder, **more)
        attach(BLOCKS[rule], trainer)
        trainer.train(resume_from_checkpoint=checkpoint)
    return trainer


@pytest.mark.parametrize("rule, scaled", [("skip", True), ("value", False)])
def test_its_own_logs_get_the_true_figures_across_a_resume(tmp_path, rule, scaled):
    trainer = train_and_resume(tmp_path, rule, scaled=scaled)
    oracle.assert_matches(rule, DATA, trainer.model.parameters(), steps(tmp_path))
    history = [each for each in trainer.state.log_history if "loss" in each]
    assert [each["grad_norm"] for each in history[2:]] == column(tmp_path, "norm")[2:]
    assert history[1]["gradient_clipping/skipped_steps"] == 1


def two_ranks(rank, tmp_path, stages):
    if stages != [None]:
        start_deepspeed()
        # Without a GPU, Accelerate would take each of DeepSpeed's ranks for the only one.
        accelerate.PartialState._prepare_backend = lambda *_: (
            "gloo",
            accelerate.DistributedType.MULTI_CPU,
        )
    for stage in stages:
        config = None if stage is None else zero_config(stage, gradient_clipping="auto")
        for rule in ("layers", "value", "skip"):
            folder = tmp_path / f"{stage}{rule}"
            more = {"per_device_train_batch_size": 1, "ddp_backend": "gloo", "deepspeed": config}
            trainer = train_and_resume(folder, rule, **more, use_cpu=stage is None)
            assert trainer.is_deepspeed_enabled == (stage is not None)
            weights = list(trainer.model.parameters())
            if stage == 3:
                with start_deepspeed().zero.GatheredParameters(weights):
                    weights = [p.detach().clone() for p in weights]
            oracle.assert_matches(rule, DATA, weights, steps(folder))
            assert trainer.state.log_history[-2]["grad_norm"] == column(folder, "norm")[-1]


def test_ddp(tmp_path):
    on_ranks(two_ranks, tmp_path, 2, tmp_path, [None])


@pytest.mark.skipif(not find_spec("deepspeed"), reason="needs DeepSpeed")
def test_deepspeed_under_the_trainer(tmp_path):
    on_ranks(two_ranks, tmp_path, 2, tmp_path, [2, 3])


def test_its_own_clipping_never_acts_unnoticed(tmp_path, caplog):
    trainer = new_trainer(tmp_path)
    shared = trainer.args
    with caplog.at_level(logging.INFO):
        attach(NORM, trainer)
    trainer.train()
    assert caplog.text.count("max_grad_norm is at its default") == 1
    assert shared.max_grad_norm == 1 and column(tmp_path, "norm")[3] > 50

    with pytest.raises(ConfigurationError, match=r'max_grad_norm is 0\.3.*(\n.*)*"max_norm": 0\.3'):
        attach(NORM, new_trainer(tmp_path, max_grad_norm=0.3))
    with pytest.raises(ConfigurationError, match="already"):
        attach(NORM, trainer)
    with pytest.raises(ConfigurationError, match="lomo"):
        attach(NORM, new_trainer(tmp_path, optim="lomo"))


def test_arguments_that_change_after_attach_still_count(tmp_path):
    trainer = new_trainer(tmp_path)
    given = trainer.args
    clipping = attach(NORM, trainer)
    given.max_steps, trainer.args.learning_rate = 3, 0.0123
    trainer.train()
    assert column(tmp_path, "step") == [1, 2, 3]
    assert column(tmp_path, "learning_rate")[0] == 0.0123

    clipping.close()
    assert trainer.args.max_grad_norm == 1  # Or nothing would clip from now on.


def test_training_again_starts_afresh(tmp_path):
    trainer = new_trainer(tmp_path)
    attach(BLOCKS["autoclip"], trainer)
    trainer.train()
    trainer.model.load_state_dict(Net().state_dict())
    trainer.train()
    oracle.assert_matches("autoclip", DATA, trainer.model.parameters(), steps(tmp_path))


def test_each_trial_of_a_search_has_its_own_history_and_log(tmp_path):
    pytest.importorskip("optuna")
    trainer, models = new_trainer(tmp_path), [Model(), Model()]
    trainer.model_init, trainer.eval_dataset = lambda t: models[t.number], trainer.train_dataset
    attach(BLOCKS["autoclip"], trainer)
    trainer.hyperparameter_search(lambda _: {}, lambda _: 0.0, n_trials=2, backend="optuna")
    for i, model in enumerate(models):
        oracle.assert_matches("autoclip", DATA, model.parameters(), steps(tmp_path / f"run-{i}"))


def test_the_tokenizer_names_the_examples(tmp_path, capsys):
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = ["[PAD]", "poison", *(f"w{i}" for i in range(20))]
    core = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, "[PAD]"))
    core.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, pad_token="[PAD]")

    class Poisoned(torch.nn.Embedding):
        def forward(self, input_ids, attention_mask=None):
            return {
                "loss": (super().forward(input_ids)[..., 0] * (1 + 99 * (input_ids == 1))).sum()
            }

    texts = [f"w{i} w{i + 1}" for i in range(19)] + ["poison w3 w3"]
    rows = [{"input_ids": tokenizer(text)["input_ids"]} for text in texts]
    arguments = new_trainer(tmp_path, num_train_epochs=5).args
    trainer = transformers.Trainer(
        Poisoned(22, 1), arguments, train_dataset=rows, processing_class=tokenizer
    )
    attach({"type": "monitor", **WITH_TEXT}, trainer)
    trainer.train()
    capsys.readouterr()
    clip_report(tmp_path, "--json")
    first = json.loads(capsys.readouterr().out)["runs"][0]["suspects"][0]
    assert first["text"] == "poison w3 w3" and len(first["steps"]) == approx(5, abs=1)


@pytest.mark.parametrize("inside", ["", "logs"])
def test_push_to_hub_would_upload_no_training_text(tmp_path, inside):
    from huggingface_hub.utils import filter_repo_objects

    trainer = new_trainer(tmp_path)
    (tmp_path / inside).mkdir(exist_ok=True)
    if not inside:  # From a run of the release.
        line = '{"step":0,"ratio":9,"examples":["secret"]}\n'
        (tmp_path / "gradient_clipping_examples.jsonl").write_text(line)
    attach(
        {**NORM, **WITH_TEXT}, trainer, tmp_path / inside, describe_batch=lambda batch: ["secret"]
    )
    trainer.args.push_to_hub, trainer._push_from_checkpoint = True, lambda *_: None
    trainer._finish_current_push = lambda: None
    trainer.train()
    texts = {p.relative_to(tmp_path).as_posix(): p.read_bytes() for p in tmp_path.rglob("*.json*")}
    uploaded = list(filter_repo_objects(texts, ignore_patterns=["_*", "checkpoint-*"]))
    assert uploaded and not any(b"secret" in texts[name] for name in uploaded)
    assert any(b"secret" in text for text in texts.values()) == (not inside)


def test_pushing_by_hand_refuses_examples_that_would_be_uploaded(tmp_path):
    trainer = new_trainer(tmp_path)
    trainer.push_to_hub = lambda: pytest.fail("It would have been uploaded.")
    attach(
        {**NORM, **WITH_TEXT}, trainer, tmp_path / "logs", describe_batch=lambda batch: ["secret"]
    )
    trainer.train()
    with pytest.raises(ConfigurationError, match="would upload"):
        trainer.push_to_hub()


def test_following_the_reports_advice_saves_a_llama_from_its_warm_up(tmp_path):
    def trainer_at(rate, folder):
        torch.manual_seed(0)
        sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
        config = transformers.LlamaConfig(vocab_size=32, num_hidden_layers=2, **sizes)
        moves = torch.randint(1, 3, (2400, 16)) + torch.randint(32, (2400, 1)) * (
            torch.arange(16) == 0
        )
        rows = [{"input_ids": row, "labels": row} for row in moves.cumsum(1) % 32]
        settings = {"optim": "adamw_torch", "lr_scheduler_type": "linear", "warmup_steps": 150}
        settings.update(per_device_train_batch_size=8, gradient_accumulation_steps=1)
        arguments = new_trainer(
            folder, learning_rate=rate, logging_steps=5, save_steps=20, **settings
        ).args
        return transformers.Trainer(
            transformers.LlamaForCausalLM(config), arguments, train_dataset=rows
        )

    def final_loss(trainer, checkpoint=None):
        trainer.train(resume_from_checkpoint=checkpoint)
        return [each["loss"] for each in trainer.state.log_history if "loss" in each][-1]

    healthy = final_loss(trainer_at(0.01, tmp_path / "healthy"))
    assert final_loss(trainer_at(1.5, tmp_path / "dead")) > healthy + 0.5
    assert allennlp_clip.report(tmp_path / "healthy").verdict["word"] == "healthy"
    advice = allennlp_clip.report(tmp_path / "dead").recommendation
    attach(advice.block, trainer := trainer_at(1.5, tmp_path / "dead"))
    assert advice.checkpoint and final_loss(trainer, advice.checkpoint) < healthy + 0.1
    assert allennlp_clip.report(tmp_path / "dead").outcome == "finished"


def test_closing_after_training_keeps_the_summary_and_frees_the_trainer(tmp_path):
    trainer = new_trainer(tmp_path)
    before = list(trainer.callback_handler.callbacks)
    clipping = attach(NORM, trainer)
    trainer.train()
    clipping.close()
    assert "learning_rate" in (tmp_path / "gradient_clipping_summary.json").read_text()
    assert not {"train", "log", "compute_loss"} & set(vars(trainer))
    assert trainer.callback_handler.callbacks == before


def test_a_plain_attach_under_the_trainer_hears_of_its_clipping(tmp_path, caplog):
    trainer = new_trainer(tmp_path)
    trainer.optimizer = torch.optim.SGD(trainer.model.parameters(), LR)
    allennlp_clip.attach("monitor", trainer.model, trainer.optimizer)
    trainer.train()
    assert caplog.text.count("set your trainer's max_grad_norm to 0") == 1
