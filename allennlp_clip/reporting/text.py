"""Lays out summaries for a terminal."""

import json
import os
import re
import textwrap
import unicodedata
from itertools import takewhile
from typing import Any, List, Optional, Sequence

from allennlp_clip.reporting import sweep
from allennlp_clip.reporting.clipping_findings import percent
from allennlp_clip.reporting.summary import Summary

_WIDTH = 96
_MAX_PARTS = 10
_MAX_SUSPECTS = 8
_MAX_DETAILED = 3  # Of more runs than this, only the table is shown.
_MAX_SETTINGS, _WIDEST_SETTING = 3, 14


def as_text(summaries: Sequence[Summary]) -> str:
    """Returns the reports as text: a table if there are several, and the details of a few."""
    lines = [*_sweep(summaries), ""] if len(summaries) > 1 else []
    for summary in summaries if len(summaries) <= _MAX_DETAILED else ():
        lines += [summary["run"], *(f"  {line}".rstrip() for line in _details(summary))]
    if len(summaries) > _MAX_DETAILED:
        lines.append("Give clip-report one of these runs to see why, and what to do about it.")
    return "\n".join(map(printable, lines)).rstrip()


def printable(text: str) -> str:
    """Names and examples come from files, and must not drive a terminal or break a metric."""
    return "".join(
        c if c.isprintable() or unicodedata.category(c) == "Zs" else " " if c in "\t\n" else "?"
        for c in text
    )


def short_names(names: Sequence[str]) -> List[str]:
    """Returns the runs' names without the folders that they all share."""
    paths = [name.rstrip(os.sep).split(os.sep) for name in names]
    shared = len(list(takewhile(lambda parts: len(set(parts)) == 1, zip(*(p[:-1] for p in paths)))))
    return [os.sep.join(path[shared:]) for path in paths]


def _sweep(summaries: Sequence[Summary]) -> List[str]:
    """Lays out one row for each run, in the order of their rates if those differ."""
    advice = sweep.advise(summaries)
    if advice is not None:
        summaries = sorted(summaries, key=lambda summary: summary["learning_rate"] or 0)
    keys = sorted(summaries[0]["settings"], key=_precedence)
    shown, found = keys[:_MAX_SETTINGS], sweep.results(summaries)
    columns = [
        *(
            [_cut(_label(key), _WIDEST_SETTING)]
            + [_setting(summary["settings"][key], _WIDEST_SETTING) for summary in summaries]
            for key in shown
        ),
        ["rate in force", *map(_lowered_rate, summaries)],
        ["verdict", *(summary["verdict"]["word"] for summary in summaries)],
        [found.name[:_WIDEST_SETTING], *map(_number, found.values)],
        ["broke at", *(_setting(summary["trouble_step"]) for summary in summaries)],
    ]
    columns = [column for column in columns if set(column[1:]) != {"-"}]
    room = _WIDTH - sum(max(map(len, column)) + 2 for column in columns)
    names = [_cut(name, room) for name in short_names([summary["run"] for summary in summaries])]
    rows = list(map(list, zip(["run", *names], *columns)))
    lines = [*_table(rows, "<" + ">" * len(columns)), *_more(len(keys) - len(shown), "settings")]
    return lines + (["", *_wrapped(advice["text"])] if advice else [])


def _precedence(key: str) -> int:
    """Orders the settings for a table that has room for few: the rate, the block, and the rest."""
    if re.search("lr$|rate$", key):
        return 0
    return 1 if "gradient_clipper." in key else 2


def _lowered_rate(summary: Summary) -> str:
    rate = summary["learning_rate_in_force"]
    return _setting(None if rate == summary["learning_rate"] else rate)


def _label(key: str) -> str:
    return "rule" if key.endswith("gradient_clipper.type") else key.rpartition(".")[2]


def _details(summary: Summary) -> List[str]:
    """
    Lays out the report on one run.

    The verdict and the one thing to do come first. A section with nothing to say is left out.
    """
    verdict, advice = summary["verdict"], summary["recommendation"]
    lines = [*_wrapped(verdict["text"]), "", *_wrapped(f"Recommendation: {advice['text']}")]
    if advice["python"] is not None:
        lines += ["", *(f"    {line}" for line in advice["python"].splitlines())]
    elif advice["block"] is not None:
        lines += ["", f"    gradient_clipper: {_jsonnet(advice['block'])},"]
    if advice["command"] is not None:
        lines += ["", "This command does so:", "", f"    {advice['command']}"]
    others = [
        finding["text"] for finding in summary["findings"] if finding["text"] != verdict["text"]
    ]
    lines += [
        "",
        *(line for text in others for line in _wrapped(f"- {text}")),
        *[""] * bool(others),
    ]
    lines += _suspects(summary) + _batches(summary) + _spikes(summary) + _parts(summary)
    return [*lines, *_wrapped(_figures(summary)), ""]


def _figures(summary: Summary) -> str:
    norm, has_rate = summary["norm"], summary["type"] and not summary["clips_by_design"]
    score = summary["validation"]
    found: List[Any] = [
        summary["steps"] and f"{summary['steps']} steps",
        summary["type"] and f"rule {summary['type']}",
        has_rate and summary["clipped_steps"] and f"{percent(summary['clip_rate'])} clipped",
        summary["skipped_steps"] and f"{summary['skipped_steps']} skipped",
        has_rate and summary["threshold"] and f"last threshold {summary['threshold']:.3g}",
        norm["max"] and f"median norm {norm['p50']:.3g}, highest {norm['max']:.3g}",
        summary["loss"] is not None and f"final loss {summary['loss']:.3g}",
        score and f"validation {score['metric']} {_number(score['value'])}",
    ]
    names = ", ".join(f"{role} = {name}" for role, name in summary["names"].items())
    read_as = f" Read as: {names}. To correct that, see --help." if names else ""
    return f"Figures: {', '.join([summary['outcome'], *filter(None, found)])}.{read_as}"


def _spikes(summary: Summary) -> List[str]:
    if not (summary["spikes"] and summary["type"]):
        return []
    rows = [["worst spikes", "norm", "clipped", "largest gradient"]]
    for spike in summary["spikes"]:
        fate = "skipped" if spike["skipped"] else "yes" if spike["clipped"] else "no"
        rows.append(
            [f"step {spike['step']}", _number(spike["norm"]), fate, spike["parameter"] or "-"]
        )
    return [*_table(rows, "<><<"), ""]


def _parts(summary: Summary) -> List[str]:
    parts = sorted(summary["parts"].items(), key=lambda item: -item[1]["norm_max"])
    rows = [["part", "clip rate", "threshold", "norm max"]]
    for name, part in parts[:_MAX_PARTS]:
        numbers = map(_number, [part["threshold"], part["norm_max"]])
        rows.append([name, percent(part["clip_rate"]), *numbers])
    return [*_table(rows, "<>>>"), *_more(len(parts) - _MAX_PARTS, "parts"), ""] if parts else []


def _batches(summary: Summary) -> List[str]:
    """Lists where the worst batches stood, unless their text is known, which says more."""
    if not summary["batches"] or any(suspect["text"] for suspect in summary["suspects"]):
        return []
    rows = [["batches that spiked", "epoch", "batch", "rank", "ids"]]
    for place in summary["batches"]:
        first, count = place["batch"], place["batches"]
        several = type(first) is type(count) is int and count > 1
        batch = f"{first} to {first + count - 1}" if several else first
        ids = textwrap.shorten(", ".join(map(str, place["ids"] or "-")), 50, placeholder=" …")
        rows.append(
            [f"step {place['step']}", *map(_setting, [place["epoch"], batch, place["rank"]]), ids]
        )
    return [*_table(rows, "<>>><"), "To keep their text too, set log_examples to true.", ""]


def _suspects(summary: Summary) -> List[str]:
    suspects = summary["suspects"]
    if not suspects:
        return []
    stands_out = suspects[0]["stands_out"]
    shown = suspects[: _MAX_SUSPECTS if stands_out else 3]
    rows = [["spikes", "first", "id", "suspects" if stands_out else "suspects (none stands out)"]]
    for spike in shown:
        text = spike["text"] if len(spike["text"]) <= 76 else f"{spike['text'][:75]}…"
        rows.append(
            [str(len(spike["steps"])), f"step {spike['steps'][0]}", _setting(spike["id"]), text]
        )
    if all(spike["id"] is None for spike in shown):
        rows = [[*row[:2], row[3]] for row in rows]
    return [*_table(rows, "><<<"), *_more(len(suspects) - len(shown), "examples"), ""]


def _jsonnet(block: Summary) -> str:
    def value(item: Any) -> str:
        is_word = isinstance(item, str) and re.fullmatch(r"\w+", item)
        return f"'{item}'" if is_word else json.dumps(item)

    return "{ " + ", ".join(f"{key}: {value(item)}" for key, item in block.items()) + " }"


def _setting(value: Any, width: int = 30) -> str:
    if value is None or isinstance(value, float):
        return _number(value)
    return _cut(value if isinstance(value, str) else json.dumps(value), width)


def _cut(text: str, width: int) -> str:
    return text if len(text) <= width else f"…{text[1 - width :]}"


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
