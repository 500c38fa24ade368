"""Lays out summaries for a terminal."""

import json
import os
import re
import textwrap
import unicodedata
from itertools import takewhile
from typing import Any, List, Optional, Sequence

from tabulate import tabulate

from allennlp_clip.reporting import sweep
from allennlp_clip.reporting.clipping_findings import percent
from allennlp_clip.reporting.summary import Summary

_WIDTH = 96
_MAX_NAMES = 4
_MAX_SUSPECTS, _MAX_FINDINGS = 8, 5
_MAX_DETAILED = 3  # Of more runs than this, only the table is shown.
_MAX_SETTINGS, _WIDEST_SETTING = 3, 14


def as_text(summaries: Sequence[Summary]) -> str:
    """Returns the reports as text: a table if there are several, and the details of a few."""
    lines = [*_sweep(summaries), ""] if len(summaries) > 1 else []
    if len(summaries) <= _MAX_DETAILED:
        detailed = summaries
    elif _are_jobs_of_one_file(summaries):  # The user cannot name one of them.
        detailed = summaries[-1:]
        lines += ["This is the last job. --json has the same for the others.", ""]
    else:
        detailed = []
        lines.append("Give clip-report one of these runs to see why, and what to do about it.")
    for summary in detailed:
        lines += [summary["run"], *(f"  {line}".rstrip() for line in _details(summary))]
    return "\n".join(map(printable, lines)).rstrip()


def printable(text: str) -> str:
    """Replaces control characters, so that text from a file cannot drive the terminal."""
    spaced = text.replace("\t", " ").replace("\n", " ")
    return "".join(c if c.isprintable() or unicodedata.category(c) == "Zs" else "?" for c in spaced)


def short_names(names: Sequence[str]) -> List[str]:
    """Returns the runs' names without the folders that they all share."""
    paths = [name.rstrip(os.sep).split(os.sep) for name in names]
    shared = len(list(takewhile(lambda parts: len(set(parts)) == 1, zip(*(p[:-1] for p in paths)))))
    return [os.sep.join(path[shared:]) for path in paths]


def _are_jobs_of_one_file(summaries: Sequence[Summary]) -> bool:
    return summaries[-1]["run"].endswith(f", job {len(summaries)}")


def _sweep(summaries: Sequence[Summary]) -> List[str]:
    """Lays out one row for each run, in the order of their rates if those differ."""
    advice = sweep.advise(summaries)
    if advice is not None:
        summaries = sorted(summaries, key=lambda summary: summary["learning_rate"] or 0)
    keys = sorted(summaries[0]["settings"], key=_precedence)
    shown = keys[:_MAX_SETTINGS]
    found = sweep.results(summaries)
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
    lines = [*_table(rows, "<" + ">" * len(columns)), *_more(len(keys) - len(shown), "setting")]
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
    """Lays out one run: the verdict, the one thing to do, any other findings, and what was read."""
    verdict, advice = summary["verdict"], summary["recommendation"]
    lines = [*_wrapped(verdict["text"]), "", *_wrapped(f"Recommendation: {advice['text']}")]
    if advice["python"] is not None:
        lines += ["", *(f"    {line}" for line in advice["python"].splitlines())]
    elif advice["block"] is not None and summary["framework"] == "allennlp":
        lines += ["", f"    gradient_clipper: {_jsonnet(advice['block'])},"]
    if advice["command"] is not None:
        lines += ["", "This command does so:", "", f"    {advice['command']}"]
    lines.append("")
    others = [found["text"] for found in summary["findings"] if found["text"] != verdict["text"]]
    if others:
        lines += [line for text in others[:_MAX_FINDINGS] for line in _wrapped(f"- {text}")]
        lines += [*_more(len(others) - _MAX_FINDINGS, "finding"), ""]
    if verdict["word"] != "healthy" or any(
        suspect["stands_out"] for suspect in summary["suspects"]
    ):
        lines += _suspects(summary) or _batches(summary)
    return [*lines, *_wrapped(_what_was_read(summary)), ""]


def _what_was_read(summary: Summary) -> str:
    """Says how much was read, what was guessed and what was left out."""
    read, names = summary["read"], summary["names"]
    if summary["type"] is None:
        taken = ", ".join(f"{name} as the {role}" for role, name in names.items() if name != role)
        sentences = [
            f"Read {read['points']} point{'' if read['points'] == 1 else 's'}"
            + (f", with {taken}." if taken else ".")
        ]
    else:
        clipped = "" if summary["clips_by_design"] else f", {percent(summary['clip_rate'])} clipped"
        skipped = f", {summary['skipped_steps']} skipped" if summary["skipped_steps"] else ""
        sentences = [f"Read {summary['steps']} steps under '{summary['type']}'{clipped}{skipped}."]
    if read["set_aside"]:
        sentences.append(f"A resume has replaced {read['set_aside']} more.")
    if read["guesses"]:
        sentences.append(f"It is a guess that {', and that '.join(read['guesses'])}.")
    left_out = read["left_out"]
    if left_out:
        more = f" and {len(left_out) - _MAX_NAMES} more" if len(left_out) > _MAX_NAMES else ""
        sentences.append(f"Left out: {', '.join(left_out[:_MAX_NAMES])}{more}.")
    return " ".join(sentences)


def _batches(summary: Summary) -> List[str]:
    """Lists where the worst batches stood."""
    if not summary["batches"]:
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
    """Lists the examples that are likeliest to be bad."""
    suspects = summary["suspects"]
    if not suspects or not (suspects[0]["text"] or suspects[0]["stands_out"]):
        return []
    stands_out = suspects[0]["stands_out"]
    shown = suspects[: _MAX_SUSPECTS if stands_out else 3]
    rows = [["spikes", "first", "id", "suspects" if stands_out else "examples of those steps"]]
    for spike in shown:
        text = spike["text"] if len(spike["text"]) <= 76 else f"{spike['text'][:75]}…"
        rows.append(
            [str(len(spike["steps"])), f"step {spike['steps'][0]}", _setting(spike["id"]), text]
        )
    if all(spike["id"] is None for spike in shown):
        rows = [[*row[:2], row[3]] for row in rows]
    return [*_table(rows, "><<<"), *_more(len(suspects) - len(shown), "example"), ""]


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
    plural = "" if count == 1 else "s"
    return [f"and {count} more {what}{plural}, in --json"] if count > 0 else []


def _wrapped(text: str) -> List[str]:
    return textwrap.wrap(
        text, _WIDTH, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False
    )


def _number(value: Optional[float]) -> str:
    return "-" if value is None else f"{value:.3g}"


def _table(rows: List[List[str]], alignments: str) -> List[str]:
    sides = ["left" if alignment == "<" else "right" for alignment in alignments[: len(rows[0])]]
    cells = [list(map(printable, row)) for row in rows]
    return tabulate(cells, tablefmt="plain", colalign=sides, disable_numparse=True).splitlines()
