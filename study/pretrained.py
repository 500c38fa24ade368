"""
Fine-tunes full-size models under Hugging Face's Trainer: `python -m study.pretrained <data>`.

The Trainer has its defaults: AdamW, a linear decay with no warm-up, and a limit of 1 on the norm,
which a block replaces. The inputs are short, so that two cores are enough.
"""

import math
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Dict, List, NamedTuple, Optional

import torch
import transformers
from torch import Tensor, nn

from allennlp_clip.frameworks.huggingface import attach
from study import corpus, problems, recipe_table, scripts, training
from study.command import Command
from study.plan import Block, Workload
from study.results import Ending

Example = Dict[str, Tensor]

_STEPS = 60


class Task(NamedTuple):
    """A model, and the examples that it is trained and scored on."""

    model: Any
    train: List[Example]
    validation: List[Example]
    rows: int
    """In a batch."""


def bert(data: Path) -> Task:
    """Tags the parts of speech in a sentence's first 16 word pieces."""
    name, sentences = "google-bert/bert-base-uncased", corpus.load(data)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tags = sorted({tag for sentence in sentences.train + sentences.dev for _, tag in sentence})

    def example(sentence: corpus.Sentence) -> Example:
        pieces = tokenizer(
            [word for word, _ in sentence],
            is_split_into_words=True,
            max_length=16,
            padding="max_length",
            truncation=True,
        )
        words = pieces.word_ids()
        labels = [problems.PADDING if i is None else tags.index(sentence[i][1]) for i in words]
        return {key: torch.tensor(value) for key, value in {**pieces, "labels": labels}.items()}

    model = transformers.AutoModelForTokenClassification.from_pretrained(name, num_labels=len(tags))
    return Task(model, [*map(example, sentences.train)], [*map(example, sentences.dev[::16])], 8)


def gpt2(data: Path) -> Task:
    """Learns the treebank's text, in windows of 32 tokens."""
    name = "openai-community/gpt2"
    tokenizer, parts = transformers.AutoTokenizer.from_pretrained(name), []
    for sentences in corpus.load(data)[:2]:
        text = " ".join(word for sentence in sentences for word, _ in sentence)
        windows = torch.tensor(tokenizer(text, verbose=False).input_ids).unfold(0, 32, 32)
        parts.append([{"input_ids": window, "labels": window} for window in windows])
    return Task(
        transformers.AutoModelForCausalLM.from_pretrained(name), parts[0], parts[1][::16], 4
    )


def gpt2_lora(data: Path) -> Task:
    """The same, with adapters of rank 8 on the attention, and all else frozen."""
    task = gpt2(data)
    for block in task.model.requires_grad_(False).transformer.h:
        layer = block.attn.c_attn
        layer.in_features, layer.out_features = layer.weight.shape
        block.attn.c_attn = problems.Adapted(layer)
    return task


def vit(data: Path) -> Task:
    """Classifies the digits, at 48 × 48 pixels."""
    model = transformers.ViTForImageClassification.from_pretrained(
        "google/vit-base-patch16-224", num_labels=10, ignore_mismatched_sizes=True
    )
    model.register_forward_pre_hook(_allow_any_size, with_kwargs=True)
    examples = [
        {"pixel_values": 2 * image.expand(3, -1, -1) - 1, "labels": label}
        for image, label in zip(*scripts.digits(48))
    ]
    return Task(model, examples[200:], examples[:200], 12)


def _allow_any_size(model: nn.Module, arguments: tuple, keywords: dict) -> tuple:
    return arguments, {**keywords, "interpolate_pos_encoding": True}


TASKS = {task.__name__: task for task in (bert, gpt2, gpt2_lora, vit)}

# The Trainer's default rate, and for LoRA that of Dettmers et al. (arXiv:2305.14314).
RECIPES = [
    Workload("BERT-base", "bert", "adamw", 5e-5, seeds=(10,)),
    Workload("GPT-2", "gpt2", "adamw", 5e-5, seeds=(10,)),
    Workload("GPT-2 with LoRA", "gpt2_lora", "adamw", 2e-4, seeds=(10,)),
    Workload("ViT-base", "vit", "adamw", 5e-5, seeds=(10,)),
]


def train(
    data: Path, workload: Workload, block: Block, seed: int, log_dir: Optional[Path] = None
) -> Ending:
    """Trains one model, and scores it by minus its validation loss."""
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    transformers.set_seed(seed)
    transformers.logging.set_verbosity_error()
    task = TASKS[workload.problem](data)
    with TemporaryDirectory() as folder, training.collected_warnings() as warnings:
        arguments = transformers.TrainingArguments(
            str(log_dir or folder),
            learning_rate=workload.lr,
            max_steps=_STEPS,
            per_device_train_batch_size=task.rows,
            optim="adamw_torch_fused",
            save_strategy="no",
            seed=seed,
            report_to=[],
            disable_tqdm=True,
        )
        trainer = transformers.Trainer(
            task.model, arguments, train_dataset=task.train, eval_dataset=task.validation
        )
        trainer.remove_callback(transformers.PrinterCallback)
        if block:
            attach(block, trainer)
        if workload.lr:
            trainer.train()
        loss = trainer.evaluate()["eval_loss"]
    return Ending.of(-loss if math.isfinite(loss) else -math.inf, warnings)


def main() -> None:
    command = Command("study.pretrained", "runs/pretrained", train)
    recipe_table.run(command, RECIPES)
    command.publish(recipe_table.table(command.results, RECIPES))


if __name__ == "__main__":
    main()
