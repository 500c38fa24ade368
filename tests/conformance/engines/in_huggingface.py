"""The Trainer's engines and TRL's trainers, on tiny language models with random weights."""

from contextlib import closing
from functools import partial
from unittest import mock

import torch
import torch.distributed as dist

from tests.conformance.engines.cases import is_rank_1, whole_weights

WORDS = ["<pad>", "<end>", *"abcdefghijklmn"]
SIZES = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
HEADS = {"num_attention_heads": 2, "num_key_value_heads": 2}


def trainer(case, folder, kind="Llama", **more):
    """Under DDP, or in float64 where it is the only process."""
    return _train(case, folder, _model(kind, folder), **more)


def trainer_with_experts(case, folder):
    return trainer(case, folder, "Mixtral")


def trainer_fsdp2(case, folder):
    from accelerate import DistributedType
    from accelerate.state import AcceleratorState

    def as_on_a_gpu(state, *args, fsdp_plugin=None, **kwargs):
        stock(state, *args, fsdp_plugin=fsdp_plugin, **kwargs)
        if fsdp_plugin is not None:
            state.distributed_type, state.fsdp_plugin = DistributedType.FSDP, fsdp_plugin

    stock = AcceleratorState.__init__
    config = {"version": 2, "state_dict_type": "SHARDED_STATE_DICT"}
    with mock.patch.object(AcceleratorState, "__init__", as_on_a_gpu):
        return trainer(case, folder, fsdp=True, fsdp_config=config)


def trainer_tensor_parallelism(case, folder):
    return _split(case, folder, "Llama", tp_size=2)


def trainer_expert_parallelism(case, folder):
    return _split(case, folder, "Mixtral", tp_size=2, ep_size=2)


def trl_sft(case, folder):
    import trl

    rows = [{"input_ids": ids} for ids in _token_rows(case)]
    return _train_with_trl(case, folder, trl.SFTTrainer, trl.SFTConfig, rows)


def trl_dpo(case, folder):
    import trl

    texts = map(_text, _token_rows(case))
    rows = [{"prompt": text[:6], "chosen": text[6:], "rejected": "a a a"} for text in texts]
    kind = partial(_with_faults(trl.DPOTrainer, case), ref_model=_model("Llama", folder))
    return _train_with_trl(case, folder, kind, trl.DPOConfig, rows)


def trl_grpo(case, folder):
    import trl

    def rollout(prompts, trainer):
        """Fixed completions, since each rank would sample its own."""
        first = 4 * trainer.state.global_step + len(prompts) * trainer.accelerator.process_index
        completions = _token_rows(case)[first : first + len(prompts)]
        return {
            "prompt_ids": [[2, 3]] * len(prompts),
            "completion_ids": completions,
            "logprobs": None,
        }

    def reward(completion_ids, **_):
        return [float(sum(ids)) for ids in completion_ids]

    rows = [{"prompt": "a b"}] * 2 * case.steps
    kind = partial(_with_faults(trl.GRPOTrainer, case), reward_funcs=reward, rollout_func=rollout)
    config = partial(trl.GRPOConfig, num_generations=2, max_completion_length=8)
    return _train_with_trl(case, folder, kind, config, rows)


def _split(case, folder, kind, **sizes):
    from accelerate import ParallelismConfig
    from transformers.distributed import DistributedConfig

    model = _model(kind, folder, distributed_config=DistributedConfig(**sizes))
    assert any(hasattr(parameter, "full_tensor") for parameter in model.parameters())
    with mock.patch.object(ParallelismConfig, "_validate_accelerator"):  # It asks for a GPU.
        return _train(case, folder, model, per_device_train_batch_size=4)


def _model(kind, folder, **how):
    import transformers

    torch.manual_seed(0)
    experts = {"num_local_experts": 4, "num_experts_per_tok": 2} if kind == "Mixtral" else {}
    config = getattr(transformers, f"{kind}Config")(
        vocab_size=len(WORDS), **SIZES, **HEADS, **experts, initializer_range=0.2, use_cache=False
    )
    model_class = getattr(transformers, f"{kind}ForCausalLM")
    model, path = model_class(config), folder / "pretrained"
    if not dist.is_initialized():
        if experts:
            model.set_experts_implementation("eager")  # The default has no float64.
        return model.double()
    if not how:
        return model
    model.save_pretrained(path)
    dist.barrier()
    return model_class.from_pretrained(path, **how)


def _token_rows(case):
    chance = torch.Generator().manual_seed(0)
    return torch.randint(2, len(WORDS), (4 * case.steps, 8), generator=chance).tolist()


def _text(ids):
    return " ".join(WORDS[i] for i in ids)


def _with_faults(trainer_class, case):
    class Faulty(trainer_class):
        def compute_loss(self, *args, **kwargs):
            step, loss = self.state.global_step + 1, super().compute_loss(*args, **kwargs)
            if step == case.nan_loss_at and is_rank_1():
                return loss * float("nan")
            return loss * 400 if step == case.spike_at else loss

        def create_optimizer(self, *args, **kwargs):
            return case.with_faults(super().create_optimizer(*args, **kwargs))

    return Faulty


def _settings(case, folder):
    return {
        "output_dir": str(folder),
        "per_device_train_batch_size": 2 if dist.is_initialized() else 4,
        "max_steps": case.steps,
        "learning_rate": case.rate,
        "lr_scheduler_type": "constant",
        "optim": {"SGD": "sgd", "Adam": "adamw_torch"}[case.optimizer],
        "save_steps": case.save_at or 1000,
        "save_strategy": "steps" if case.save_at else "no",
        "logging_strategy": "no",
        "max_grad_norm": 0,
        "use_cpu": True,
        "report_to": [],
        "disable_tqdm": True,
    }


def _train(case, folder, model, **more):
    import transformers

    rows = [{"input_ids": ids, "labels": ids} for ids in _token_rows(case)]
    arguments = transformers.TrainingArguments(**{**_settings(case, folder), **more})
    faulty = _with_faults(transformers.Trainer, case)
    return _run(case, folder, faulty(model, arguments, train_dataset=rows))


def _train_with_trl(case, folder, kind, config, rows):
    from datasets import Dataset
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, "<pad>"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    ends = {"pad_token": "<pad>", "eos_token": "<end>"}
    made = (_with_faults(kind, case) if isinstance(kind, type) else kind)(
        _model("Llama", folder),
        args=config(**_settings(case, folder), bf16=False, gradient_checkpointing=False),
        train_dataset=Dataset.from_list(rows),
        processing_class=PreTrainedTokenizerFast(tokenizer_object=words, **ends),
    )
    return _run(case, folder, made)


def _run(case, folder, trainer):
    from allennlp_clip.frameworks.huggingface import attach

    with closing(attach(case.block, trainer)):
        trainer.train(str(folder / f"checkpoint-{case.save_at}") if case.resume else None)
    return whole_weights(trainer.model.named_parameters())
