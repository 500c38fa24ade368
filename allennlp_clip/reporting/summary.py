"""A run's report, as the data that `--json` prints."""

import re
from typing import Any, Dict, List, Optional, Sequence

import numpy as np

from allennlp_clip.diagnosis.norms import lower_median
from allennlp_clip.diagnosis.verdict import Trouble, Verdict, final_loss
from allennlp_clip.reporting import advice, suspects
from allennlp_clip.reporting.clipping_findings import never_clips
from allennlp_clip.reporting.findings import conclusion, findings
from allennlp_clip.results import SPIKE
from allennlp_clip.storage.log import examples, files
from allennlp_clip.storage.log.lines import finite
from allennlp_clip.storage.log.outcome import flattened
from allennlp_clip.storage.log.run import Run

Summary = Dict[str, Any]

PERCENTILES = {"min": 0, "p10": 10, "p50": 50, "p90": 90, "p99": 99, "max": 100}

_MAX_SPIKES = 3
_SEVERE = 50  # Times the usual norm. Even one such spike gets its examples listed.
_BLOCK = "gradient_clipper"


def summarise(run: Run) -> Summary:
    """Returns the report on one run."""
    norms, thresholds = run.norm[run.norm >= 0], run.threshold[run.threshold >= 0]
    levels = np.percentile(norms, list(PERCENTILES.values())).tolist() if len(norms) else None
    verdict = Verdict(run)
    trouble, found = verdict.trouble, list(findings(verdict))
    records = _spike_records(run, trouble)
    suspected = _suspects(run, trouble, records)
    strong = sum(example["stands_out"] for example in suspected.examples)
    if strong:
        which = "One example is" if strong == 1 else f"{strong} examples are"
        common = f" They all contain '{suspected.word}'." if suspected.word and strong > 1 else ""
        found.append(("suspects", f"{which} in more spikes or skips than chance explains.{common}"))
    recommendation = advice.recommend(verdict, [code for code, _ in found])
    word, sentence = conclusion(verdict, found)
    has_grown = any(code == "growth" for code, _ in found) and np.isnan(run.loss).all()
    needs_limit = never_clips(run) and (recommendation.block is not None or has_grown)
    return {
        "run": run.name,
        "type": run.rule,
        "framework": run.outcome.framework,
        "names": run.outcome.names,
        "steps": len(run.step) if run.is_ours else int(run.step[-1]) * (run.unit == "step"),
        "clipped_steps": int(run.clipped.sum()),
        "clip_rate": float(run.clipped.mean()),
        "clips_by_design": run.rule == "auto" and run.optimizer_kind == "adaptive",
        "skipped_steps": int(run.skipped.sum()),
        "threshold": float(thresholds[-1]) if len(thresholds) else None,
        "norm": dict(zip(PERCENTILES, levels)) if levels else dict.fromkeys(PERCENTILES),
        "outcome": _outcome(run, trouble),
        "verdict": {"word": word, "text": sentence},
        "best": _best(verdict),
        "learning_rate": _peak_rate(run),
        "learning_rate_in_force": run.lowered_peak or _peak_rate(run),
        "trouble_step": trouble.step if trouble and run.unit == "step" else None,
        "loss": finite(final_loss(run)),
        "validation": _validation(run),
        "spikes": _spikes(run),
        "batches": _batches(records),
        "suspects": suspected.examples,
        "rollbacks": [{"step": step, **rollback} for step, rollback in run.rollbacks.items()],
        "parts": {
            name: {
                "clip_rate": part.clipped / part.steps,
                "norm_max": part.norm_max,
                "threshold": part.threshold,
            }
            for name, part in run.parts.items()
        },
        "findings": [{"code": code, "text": text} for code, text in found],
        "recommendation": recommendation._asdict(),
        "suggestion": advice.fixed_limit(run) if needs_limit else None,
    }


def summarise_all(runs: Sequence[Run]) -> List[Summary]:
    """Returns the report on each run, with the settings in which the runs differ."""
    settings = list(map(_settings, runs))
    keys = dict.fromkeys(key for run_settings in settings for key in run_settings)
    shown = {
        key: {repr(run_settings[key]) for run_settings in settings if key in run_settings}
        for key in keys
    }
    # Where a run does not say what a setting was, it is not known to differ.
    differing = [key for key in keys if len(shown[key]) > 1 or _is_default_in_some(key, runs)]
    return [
        {**summarise(run), "settings": {key: _value(key, run, own) for key in differing}}
        for run, own in zip(runs, settings)
    ]


def _key_in_block(key: str) -> str:
    return key.partition(f"{_BLOCK}.")[2]


def _is_default_in_some(key: str, runs: Sequence[Run]) -> bool:
    """Returns whether some runs of one rule set a key of the block, and others leave it out."""
    with_key = {run.rule for run in runs if _key_in_block(key) in run.block}
    return any(run.rule in with_key and _key_in_block(key) not in run.block for run in runs)


def _value(key: str, run: Run, settings: Dict[str, Any]) -> Any:
    """Returns a run's setting. A key that its block sets to null differs from one that it lacks."""
    value = settings.get(key)
    return "null" if value is None and _key_in_block(key) in run.block else _strict(value)


def _settings(run: Run) -> Dict[str, Any]:
    found = dict(run.outcome.settings)
    if not any(key.startswith(f"trainer.{_BLOCK}") for key in found):
        found.update(flattened(run.block, f"{_BLOCK}."))
    if not any(re.search(r"(^|\.)(lr|learning_rate)$", key) for key in found) and _peak_rate(run):
        found["learning_rate"] = _peak_rate(run)
    return found


def _peak_rate(run: Run) -> Optional[float]:
    rates = run.learning_rate[np.isfinite(run.learning_rate)]
    return float(f"{rates.max():.3g}") if len(rates) else None


def _best(verdict: Verdict) -> Optional[Dict[str, Any]]:
    """Returns the best value of the metric that the run is judged by on validation."""
    scores = verdict.scores
    if scores is None:
        return None
    name, higher_is_better, _ = scores.metric
    return {"metric": name, "higher_is_better": higher_is_better, "value": finite(scores.best)}


def _strict(value: Any) -> Any:
    try:
        files.encode(value)
    except ValueError:  # NaN or infinity.
        return str(value)
    return value


def _outcome(run: Run, trouble: Optional[Trouble]) -> str:
    if trouble is not None:
        return trouble.code
    return "finished" if run.outcome.finished else "stopped" if run.outcome.error else "unfinished"


def _validation(run: Run) -> Optional[Dict[str, Any]]:
    score = run.outcome.score
    return None if score is None else {"metric": str(run.outcome.metric), "value": finite(score)}


def _spikes(run: Run) -> List[Dict[str, Any]]:
    norms = run.norm[run.norm > 0]
    high = np.flatnonzero(run.norm > SPIKE * lower_median(norms)) if len(norms) else norms
    return [
        {
            "step": int(run.step[i]),
            "norm": float(run.norm[i]),
            "clipped": bool(run.clipped[i]),
            "skipped": bool(run.skipped[i]),
            "parameter": run.words[run.largest[i]],
        }
        for i in sorted(high, key=lambda i: -run.norm[i])[:_MAX_SPIKES]
    ]


def _spike_records(run: Run, trouble: Optional[Trouble]) -> List[Dict[str, Any]]:
    path = files.find_examples(run.folder)
    try:
        records = examples.read(path) if path else []
    except OSError as error:
        raise files.ReportError(f"Cannot read {path}: {error.strerror}.") from None
    # Once the weights have blown up every batch spikes, through no fault of its own.
    last = trouble.step if trouble else run.step[-1]
    return [record for record in records if record["step"] <= last]


def _batches(records: List[Dict[str, Any]]) -> List[Dict[str, Any]]:
    """Returns where the batches of the worst spikes stood."""
    placed = [record for record in records if "batch" in record and suspects.is_strong(record)]
    keys = "step", "epoch", "batch", "batches", "rank", "ids"
    worst = sorted(placed, key=examples.severity, reverse=True)[:_MAX_SPIKES]
    return [{key: record.get(key) for key in keys} for record in worst]


def _suspects(
    run: Run, trouble: Optional[Trouble], records: List[Dict[str, Any]]
) -> suspects.Suspects:
    last = trouble.step if trouble else run.step[-1]
    severe = {record["step"] for record in records if (record["ratio"] or 0) >= _SEVERE}
    severe.update(run.step[run.because("nonfinite_loss")].tolist(), run.noted("nonfinite_batches"))
    epochs = len(np.unique(run.epoch[run.step <= last]))
    return suspects.find(records, max(1, int(last)), epochs, severe)


def has_failed(summary: Summary) -> bool:
    """Returns whether the run diverged or died."""
    return summary["outcome"] in ("diverged", "dead")
