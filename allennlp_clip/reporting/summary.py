"""A run's report, as the data that `--json` prints."""

import math
import re
from typing import Any, Dict, List, Optional, Sequence

import numpy as np

from allennlp_clip.diagnosis.observations import Diagnosis
from allennlp_clip.diagnosis.series import lower_median
from allennlp_clip.reporting import advice, suspects
from allennlp_clip.reporting.examination import diagnose_run
from allennlp_clip.reporting.findings import findings, verdict
from allennlp_clip.reporting.run import Run, flattened
from allennlp_clip.results import SPIKE
from allennlp_clip.storage.log import examples, files
from allennlp_clip.storage.log.lines import finite
from allennlp_clip.storage.log.reader import LoggedSteps

Summary = Dict[str, Any]

PERCENTILES = {"min": 0, "p10": 10, "p50": 50, "p90": 90, "p99": 99, "max": 100}

_MAX_SPIKES = 3
_SEVERE = 50  # Times the usual norm. Even one such spike gets its examples listed.
_BLOCK = "gradient_clipper"


def summarise(run: Run) -> Summary:
    """Returns the report on one run."""
    log = run.log
    diagnosis = diagnose_run(run)
    found = list(findings(run, diagnosis))
    records = _spike_records(log, diagnosis) if log else []
    suspected = _suspects(log, diagnosis, records) if log else suspects.Suspects([], None)
    strong = sum(example["stands_out"] for example in suspected.examples)
    if strong:
        which = "One example is" if strong == 1 else f"{strong} examples are"
        common = f" They all contain '{suspected.word}'." if suspected.word and strong > 1 else ""
        found.append(("suspects", f"{which} in more spikes or skips than chance explains.{common}"))
    recommendation = advice.recommend(run, diagnosis, [code for code, _ in found])
    word, text = verdict(run, diagnosis)
    norms = run.norm.values[run.norm.values < math.inf]
    levels = np.percentile(norms, list(PERCENTILES.values())).tolist() if len(norms) else None
    is_unclipped = log is not None and not log.clipped.any() and np.isnan(log.threshold).all()
    return {
        "run": run.name,
        "framework": run.framework,
        "names": run.names,
        "read": vars(run.reading),
        **(_totals(log, run) if log else _totals_without_a_block(run)),
        "norm": dict(zip(PERCENTILES, levels)) if levels else dict.fromkeys(PERCENTILES),
        "outcome": _outcome(run, diagnosis),
        "verdict": {"word": word, "text": text},
        "best": _best(run),
        "learning_rate": _peak_rate(run),
        "learning_rate_in_force": (log and log.lowered_peak) or _peak_rate(run),
        "trouble_step": diagnosis.since if diagnosis.has_failed and run.unit != "epoch" else None,
        "loss": _final_loss(run),
        "validation": _validation(run),
        "batches": _batches(records, diagnosis),
        "suspects": suspected.examples,
        "findings": [{"code": code, "text": text} for code, text in found],
        "recommendation": recommendation._asdict(),
        "suggestion": advice.fixed_limit(log)
        if log and is_unclipped and diagnosis.has_failed
        else None,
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
    own = _key_in_block(key)
    blocks = [run.block for run in runs]
    with_key = [block.get("type") for block in blocks if own in block]
    return any(block.get("type") in with_key and own not in block for block in blocks)


def _value(key: str, run: Run, settings: Dict[str, Any]) -> Any:
    """Returns a run's setting. A key that its block sets to null differs from one that it lacks."""
    value = settings.get(key)
    return "null" if value is None and _key_in_block(key) in run.block else _strict(value)


def _settings(run: Run) -> Dict[str, Any]:
    found = dict(run.settings)
    if not any(key.startswith(f"trainer.{_BLOCK}") for key in found):
        found.update(flattened(run.block, f"{_BLOCK}."))
    if not any(re.search(r"(^|\.)(lr|learning_rate)$", key) for key in found) and _peak_rate(run):
        found["learning_rate"] = _peak_rate(run)
    return found


def _peak_rate(run: Run) -> Optional[float]:
    rates = run.rate.values[np.isfinite(run.rate.values)]
    return float(f"{rates.max():.3g}") if len(rates) else None


def _totals(log: LoggedSteps, run: Run) -> Summary:
    """Returns the report's keys on clipping, from the step log."""
    thresholds = log.threshold[log.threshold >= 0]
    parts = {
        name: {
            "clip_rate": part.clipped / part.steps,
            "norm_max": part.norm_max,
            "threshold": part.threshold,
        }
        for name, part in log.parts.items()
    }
    return {
        "type": log.rule,
        "steps": len(log.step),
        "clipped_steps": int(log.clipped.sum()),
        "clip_rate": float(log.clipped.mean()),
        "clips_by_design": log.rule == "auto" and run.optimizer_kind == "adaptive",
        "skipped_steps": int(log.skipped.sum()),
        "threshold": float(thresholds[-1]) if len(thresholds) else None,
        "spikes": _spikes(log),
        "rollbacks": [{"step": step, **rollback} for step, rollback in log.rollbacks.items()],
        "parts": parts,
    }


def _totals_without_a_block(run: Run) -> Summary:
    """Returns the same keys as `_totals`, for a run that has no step log."""
    return {
        "type": None,
        "steps": 0 if run.unit == "epoch" else run.last_step,
        "clipped_steps": 0,
        "clip_rate": 0.0,
        "clips_by_design": False,
        "skipped_steps": int((run.norm.values == math.inf).sum()),
        "threshold": None,
        "spikes": [],
        "rollbacks": [],
        "parts": {},
    }


def _final_loss(run: Run) -> Optional[float]:
    """Returns the median over the last stretch of steps, or else the last epoch's loss."""
    losses = run.loss.values
    if not len(losses):
        return None
    is_by_epoch = run.unit == "epoch" or (run.log is not None and not run.log.series(run.log.loss))
    stretch = 1 if is_by_epoch else max(min(25, len(losses) // 10), 3, len(losses) // 200)
    return finite(lower_median(losses[-stretch:]))


def _best(run: Run) -> Optional[Dict[str, Any]]:
    """Returns the best value of the metric that the run is judged by on validation."""
    metric = run.validation
    if metric is None:
        return None
    value = finite(metric.series.values[metric.costs.values.argmin()])
    return {"metric": metric.name, "higher_is_better": metric.higher_is_better, "value": value}


def _strict(value: Any) -> Any:
    try:
        files.encode(value)
    except (TypeError, ValueError):  # NaN, infinity, or a type that JSON lacks.
        return str(value)
    return value


def _outcome(run: Run, diagnosis: Diagnosis) -> str:
    if diagnosis.has_failed:
        return diagnosis.code
    if run.error:
        return "stopped"
    return "finished" if run.finished else "unfinished"


def _validation(run: Run) -> Optional[Dict[str, Any]]:
    metric = run.validation
    return metric and {"metric": metric.name, "value": finite(metric.series.values[-1])}


def _spikes(log: LoggedSteps) -> List[Dict[str, Any]]:
    """Returns the steps with the highest norms, of those that are spikes."""
    norms = log.norm[log.norm > 0]
    high = np.flatnonzero(log.norm > SPIKE * lower_median(norms)) if len(norms) else norms
    return [
        {
            "step": int(log.step[i]),
            "norm": float(log.norm[i]),
            "clipped": bool(log.clipped[i]),
            "skipped": bool(log.skipped[i]),
            "parameter": log.words[log.largest[i]],
        }
        for i in sorted(high, key=lambda i: -log.norm[i])[:_MAX_SPIKES]
    ]


def _spike_records(log: LoggedSteps, diagnosis: Diagnosis) -> List[Dict[str, Any]]:
    """Returns the recorded batches that may be to blame."""
    path = files.find_examples(log.folder)
    try:
        records = examples.read(path) if path else []
    except OSError as error:
        raise files.ReportError(f"Cannot read {path}: {error.strerror}.") from None
    if diagnosis.blames_the_data:
        first = diagnosis.since
        last = diagnosis.until or log.step[-1]
    elif diagnosis.blames_the_rate:
        return []
    else:  # Once the weights have blown up every batch spikes, through no fault of its own.
        first = 0
        last = diagnosis.since if diagnosis.has_failed else log.step[-1]
    return [record for record in records if first <= record["step"] <= last]


def _batches(records: List[Dict[str, Any]], diagnosis: Diagnosis) -> List[Dict[str, Any]]:
    """Returns where the batches of the worst spikes stood, or the first ones of bad data."""
    placed = [record for record in records if "batch" in record]
    if not diagnosis.blames_the_data:
        placed = sorted(filter(suspects.is_strong, placed), key=examples.severity, reverse=True)
    keys = "step", "epoch", "batch", "batches", "rank", "ids"
    return [{key: record.get(key) for key in keys} for record in placed[:_MAX_SPIKES]]


def _suspects(
    log: LoggedSteps, diagnosis: Diagnosis, records: List[Dict[str, Any]]
) -> suspects.Suspects:
    if diagnosis.blames_the_data:
        return suspects.every_example(records)
    last = diagnosis.since if diagnosis.has_failed else log.step[-1]
    severe = {record["step"] for record in records if (record["ratio"] or 0) >= _SEVERE}
    severe.update(log.step[log.because("nonfinite_loss")].tolist(), log.noted("nonfinite_batches"))
    epochs = len(np.unique(log.epoch[log.step <= last]))
    return suspects.find(records, max(1, int(last)), epochs, severe)


def has_failed(summary: Summary) -> bool:
    """Returns whether the run diverged or died."""
    return summary["outcome"] in ("diverged", "dead")
