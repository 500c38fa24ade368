"""Lays out summaries for a terminal."""

import json
import re
import textwrap
from typing import Any, List, Optional, Sequence

from allennlp_clip.reporting.clipping_findings import percent
from allennlp_clip.reporting.summary import Summary

_WIDTH = 96
_MOST_PARTS = 10
_MOST_SUSPECTS = 8
_MOST_SETTINGS = 15


def as_text(summaries: Sequence[Summary]) -> str:
    lines = _side_by_side(summaries)
    for summary in summaries:
        lines += ["", summary["run"], *(f"  {line}".rstrip() for line in _details(summary))]
    return "\n".join(map(printable, lines))


def printable(text: str) -> str:
    """Names and examples come from files, and must not drive a terminal or break a figure."""
    return "".join(c if c.isprintable() else " " if c in "\t\n" else "?" for c in text)


def _side_by_side(summaries: Sequence[Summary]) -> List[str]:
    def row(label: str, cell: Any) -> List[str]:
        return [label, *map(cell, summaries)]

    def validation(summary: Summary, metric: str) -> str:
        own = summary["validation"]
        return _number(own["value"] if own and own["metric"] == metric else None)

    metrics = dict.fromkeys(s["validation"]["metric"] for s in summaries if s["validation"])
    keys = [key for key in summaries[0]["settings"] if not key.endswith("gradient_clipper.type")]
    levels = ("p10", "p50", "p90", "p99", "max")
    rows = [
        row("run", lambda s: s["run"]),
        row("rule", lambda s: s["type"] or "-"),
        *(
            row(key, lambda s, key=key: _setting(s["settings"][key]))
            for key in keys[:_MOST_SETTINGS]
        ),
        row("outcome", lambda s: s["outcome"]),
        row("training loss", lambda s: _number(s["loss"])),
        *(row(f"validation {m}", lambda s, m=m: validation(s, m)) for m in metrics),
        row("steps", lambda s: str(s["steps"] or "-")),
        row("clip rate", lambda s: percent(s["clip_rate"]) if s["type"] else "-"),
        row("skips", lambda s: str(s["skipped_steps"])),
        row("threshold", lambda s: _number(s["threshold"])),
        *(
            row(f"norm {level}", lambda s, level=level: _number(s["norm"][level]))
            for level in levels
        ),
    ]
    rows = [each for each in rows if set(each[1:]) != {"-"}]
    return [
        *_table(rows, "<" + ">" * len(summaries)),
        *_more(len(keys) - _MOST_SETTINGS, "settings"),
    ]


def _details(summary: Summary) -> List[str]:
    lines = []
    if summary["spikes"] and summary["type"]:
        rows = [["worst spikes", "norm", "clipped", "largest gradient"]]
        for spike in summary["spikes"]:
            fate = "skipped" if spike["skipped"] else "yes" if spike["clipped"] else "no"
            rows.append(
                [f"step {spike['step']}", _number(spike["norm"]), fate, spike["parameter"] or "-"]
            )
        lines += [*_table(rows, "<><<"), ""]

    parts = sorted(summary["parts"].items(), key=lambda item: -item[1]["norm_max"])
    if parts:
        rows = [["part", "clip rate", "threshold", "norm max"]]
        for name, part in parts[:_MOST_PARTS]:
            numbers = map(_number, [part["threshold"], part["norm_max"]])
            rows.append([name, percent(part["clip_rate"]), *numbers])
        lines += [*_table(rows, "<>>>"), *_more(len(parts) - _MOST_PARTS, "parts"), ""]

    lines += _suspects(summary) + _batches(summary)
    for text in [finding["text"] for finding in summary["findings"]] or ["Nothing stands out."]:
        lines += _wrapped(f"- {text}")
    advice = summary["recommendation"]
    lines += ["", *_wrapped(f"Recommendation: {advice['text']}")]
    if advice["python"] is not None:
        lines += ["", *(f"    {line}" for line in advice["python"].splitlines())]
    elif advice["block"] is not None:
        lines += ["", f"    gradient_clipper: {_jsonnet(advice['block'])},"]
    if advice["command"] is not None:
        lines += ["", "This command does so:", "", f"    {advice['command']}"]
    return lines


def _batches(summary: Summary) -> List[str]:
    """Only without their text, which says more."""
    if not summary["batches"] or any(each["text"] for each in summary["suspects"]):
        return []
    rows = [["batches that spiked", "epoch", "batch", "rank", "ids"]]
    for each in summary["batches"]:
        first, count = each["batch"], each["batches"]
        several = type(first) is type(count) is int and count > 1
        batch = f"{first} to {first + count - 1}" if several else first
        ids = textwrap.shorten(", ".join(map(str, each["ids"] or "-")), 50, placeholder=" …")
        rows.append(
            [f"step {each['step']}", *map(_setting, [each["epoch"], batch, each["rank"]]), ids]
        )
    return [*_table(rows, "<>>><"), "To keep their text too, set log_examples to true.", ""]


def _suspects(summary: Summary) -> List[str]:
    suspects = summary["suspects"]
    if not suspects:
        return []
    stands_out = suspects[0]["stands_out"]
    shown = suspects[: _MOST_SUSPECTS if stands_out else 3]
    rows = [["spikes", "first", "id", "suspects" if stands_out else "suspects (none stands out)"]]
    for each in shown:
        text = each["text"] if len(each["text"]) <= 76 else f"{each['text'][:75]}…"
        rows.append(
            [str(len(each["steps"])), f"step {each['steps'][0]}", _setting(each["id"]), text]
        )
    if all(each["id"] is None for each in shown):
        rows = [[*row[:2], row[3]] for row in rows]
    return [*_table(rows, "><<<"), *_more(len(suspects) - len(shown), "examples"), ""]


def _jsonnet(block: Summary) -> str:
    def value(each: Any) -> str:
        is_word = isinstance(each, str) and re.fullmatch(r"\w+", each)
        return f"'{each}'" if is_word else json.dumps(each)

    return "{ " + ", ".join(f"{key}: {value(each)}" for key, each in block.items()) + " }"


def _setting(value: Any) -> str:
    text = "-" if value is None else value if isinstance(value, str) else json.dumps(value)
    return text if len(text) <= 30 else f"…{text[-29:]}"


def _more(count: int, what: str) -> List[str]:
    return [f"and {count} more {what}, in --json"] if count > 0 else []


def _wrapped(text: str) -> List[str]:
    return textwrap.wrap(
        text, _WIDTH, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False
    )


def _number(value: Optional[float]) -> str:
    return "-" if value is None else f"{value:.3g}"


def _table(rows: List[List[str]], alignments: str) -> List[str]:
    widths = [max(map(len, column)) for column in zip(*rows)]
    return [
        "  ".join(f"{cell:{a}{w}}" for cell, a, w in zip(row, alignments, widths)).rstrip()
        for row in rows
    ]
