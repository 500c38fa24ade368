"""Does `max_attention_logit` help a small Llama at too high a rate? `python -m study.qk_clip`."""

import random
from pathlib import Path
from statistics import mean
from tempfile import TemporaryDirectory
from typing import List, Optional, Tuple

import torch
import transformers

import allennlp_clip
from allennlp_clip.storage.log import files
from study import problems
from study.command import Command
from study.rates_plan import NORM, SEEDS
from study.report import markdown

_RATES, _LIMIT = (0.003, 0.03, 0.1), 30
_NEW = "attention_logits_growing", "activations_growing"


class Llama(torch.nn.Module):
    def __init__(self, words: int) -> None:
        super().__init__()
        heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
        self.lm = transformers.LlamaForCausalLM(transformers.LlamaConfig(words, 48, 96, 2, **heads))

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return self.lm(ids, use_cache=False).logits


def run(data: Path, rate: float, limit: Optional[int], seed: int) -> Tuple[float, float, int]:
    """The validation loss, the largest logit, and how many findings of growth the report has."""
    torch.set_num_threads(1)
    problem = problems.load(problems.Transformer, data)
    torch.manual_seed(seed)
    model, batches = Llama(problem.classes), problem.batches(random.Random(seed))
    optimizer = torch.optim.AdamW(model.parameters(), rate)
    block = {**NORM, "max_attention_logit": limit, "log_activations_every": 1}
    with TemporaryDirectory() as folder:
        pipeline = allennlp_clip.attach(
            {**block, "on_divergence": "ignore"}, model, optimizer, log_dir=folder
        )
        for step in range(1, problem.steps + 1):
            done = step / problem.steps
            optimizer.param_groups[0]["lr"] = rate * min(done / 0.1, (1 - done) / 0.9)
            inputs, targets = next(batches)
            optimizer.zero_grad()
            (loss := problem.loss(model(inputs), targets)).backward()
            pipeline.observe(loss)
            optimizer.step()
        pipeline.close()
        lines = files.records(Path(folder, files.LOG_NAME))
        largest = max(each["max_attention_logit"] for each in lines)
        found = sum(each["code"] in _NEW for each in allennlp_clip.report(folder).findings)
    with torch.no_grad():
        return -problem.score(model.eval()), largest, found


def main() -> None:
    command = Command("study.qk_clip", "runs/qk_clip")
    rows: List[List[str]] = [["Rate", "Limit", "Loss", "Largest logit", "Runs with a finding"]]
    with command.pool() as pool:
        running = {
            (rate, limit): [pool.submit(run, command.data, rate, limit, seed) for seed in SEEDS[:2]]
            for rate in _RATES
            for limit in (None, _LIMIT)
        }
    for (rate, limit), jobs in running.items():
        losses, logits, found = zip(*(job.result() for job in jobs))
        figures = f"{mean(losses):.3f}", f"{max(logits):,.0f}", f"{sum(map(bool, found))} of 2"
        rows.append([f"{rate:g}", str(limit or "none"), *figures])
    command.publish(markdown(rows))


if __name__ == "__main__":
    main()
