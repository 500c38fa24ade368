"""A run's report, as data for `--json` and as text."""

import textwrap
from typing import Any, Dict, List, Optional, Sequence

import numpy as np

from allennlp_clip.reporting.findings import findings, percent, suggestion
from allennlp_clip.reporting.run import Run

Summary = Dict[str, Any]

_PERCENTILES = {"min": 0, "p10": 10, "p50": 50, "p90": 90, "p99": 99, "max": 100}
_SPIKES = 3
_PARTS = 10


def summarise(run: Run) -> Summary:
    finite = np.flatnonzero(run.norm >= 0)
    norms, thresholds = run.norm[finite], run.threshold[run.threshold >= 0]
    levels = np.percentile(norms, list(_PERCENTILES.values())).tolist() if len(norms) else None
    worst = finite[np.argsort(-norms, kind="stable")[:_SPIKES]]
    return {
        "run": run.name,
        "type": run.rule,
        "steps": len(run.step),
        "clipped_steps": int(run.clipped.sum()),
        "clip_rate": float(run.clipped.mean()),
        "skipped_steps": int(run.skipped.sum()),
        "threshold": float(thresholds[-1]) if len(thresholds) else None,
        "norm": dict(zip(_PERCENTILES, levels)) if levels else dict.fromkeys(_PERCENTILES),
        "spikes": [
            {
                "step": int(run.step[i]),
                "norm": float(run.norm[i]),
                "clipped": bool(run.clipped[i]),
                "parameter": run.parameters[run.largest[i]],
            }
            for i in worst
        ],
        "parts": {
            name: {
                "clip_rate": part.clipped / part.steps,
                "norm_max": part.norm_max,
                "threshold": part.threshold,
            }
            for name, part in run.parts.items()
        },
        "findings": [{"code": code, "text": text} for code, text in findings(run)],
        "suggestion": suggestion(run),
    }


def as_text(summaries: Sequence[Summary]) -> str:
    levels = [level for level in _PERCENTILES if level != "min"]
    rows = [["run", "rule", "steps", "clip rate", "skips", "threshold", *levels]]
    rows[0][6] = f"norm {levels[0]}"
    for s in summaries:
        counts = [str(s["steps"]), percent(s["clip_rate"]), str(s["skipped_steps"])]
        numbers = [s["threshold"], *(s["norm"][level] for level in levels)]
        rows.append([s["run"], s["type"] or "-", *counts, *map(_number, numbers)])
    lines = _table(rows, "<<" + ">" * 9)
    for summary in summaries:
        lines += ["", summary["run"], *(f"  {line}".rstrip() for line in _details(summary))]
    return "\n".join(map(printable, lines))


def printable(text: str) -> str:
    """Names come from files, and must not be able to drive a terminal or break a figure."""
    return "".join(c if c.isprintable() else "?" for c in text)


def _details(summary: Summary) -> List[str]:
    lines = []
    if summary["spikes"]:
        rows = [["worst spikes", "norm", "clipped", "largest gradient"]]
        for spike in summary["spikes"]:
            figures = [_number(spike["norm"]), "yes" if spike["clipped"] else "no"]
            rows.append([f"step {spike['step']}", *figures, spike["parameter"] or "-"])
        lines += [*_table(rows, "<><<"), ""]

    parts = sorted(summary["parts"].items(), key=lambda item: -item[1]["norm_max"])
    if parts:
        rows = [["part", "clip rate", "threshold", "norm max"]]
        for name, part in parts[:_PARTS]:
            numbers = map(_number, [part["threshold"], part["norm_max"]])
            rows.append([name, percent(part["clip_rate"]), *numbers])
        more = [f"and {len(parts) - _PARTS} more, in --json"] if len(parts) > _PARTS else []
        lines += [*_table(rows, "<>>>"), *more, ""]

    for text in [finding["text"] for finding in summary["findings"]] or ["Nothing stands out."]:
        lines += textwrap.wrap(f"- {text}", 96, subsequent_indent="  ", break_long_words=False)
    advice = summary["suggestion"]
    if advice is not None:
        lines += [
            f"- Suggested block, which would have clipped {percent(advice['would_clip'])} of this "
            "run's steps:",
            "",
            f"    gradient_clipper: {{ type: 'norm', max_norm: {advice['block']['max_norm']:g} }},",
        ]
    return lines


def _number(value: Optional[float]) -> str:
    return "-" if value is None else f"{value:.3g}"


def _table(rows: List[List[str]], alignments: str) -> List[str]:
    widths = [max(map(len, column)) for column in zip(*rows)]
    return [
        "  ".join(f"{cell:{a}{w}}" for cell, a, w in zip(row, alignments, widths)).rstrip()
        for row in rows
    ]
