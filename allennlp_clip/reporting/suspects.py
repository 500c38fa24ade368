"""
Names the examples that are in more spikes than chance explains.

There are two kinds of evidence. A word may be in nearly every strong spike, though it is too rare
for that. Or one example may be in one in nearly every epoch, unlike others of its length.
"""

import math
import re
from collections import Counter
from itertools import zip_longest
from typing import Any, Dict, List, NamedTuple, Optional, Sequence, Set

from allennlp_clip.storage.log.examples import severity

Record = Dict[str, Any]

MAX_SUSPECTS = 50
_STRONG = 5  # Times the usual norm. Short or odd examples cause milder spikes in any healthy run.
_SURE = 3.5  # Standard deviations, which allows for the many words that are tried.
_MIN_COVERAGE = 0.6
_FALSE_ALARMS = 0.05  # How many innocent examples of a run may be named, on average.
_SIMILAR_LENGTH = 1.5


class Suspects(NamedTuple):
    """The examples that are likeliest to cause the spikes."""

    examples: List[Dict[str, Any]]
    """The examples, with the likeliest first."""
    word: Optional[str]
    """What those that stand out have in common, if anything."""


def find(records: Sequence[Record], steps: int, epochs: int, severe: Set[int]) -> Suspects:
    """Examples of the `severe` steps are listed too, though one step cannot tell them apart."""
    has_text = any(record["examples"] for record in records)
    records = [record for record in records if record["examples"]] if has_text else _by_ids(records)
    strong = list(filter(is_strong, records))
    batches = [list(map(str, record["examples"])) for record in strong]
    word = _common_word(batches, _SURE) if has_text else None
    # Something caused the severe steps, so the likeliest word leads even where it proves nothing.
    worst = [list(map(str, record["examples"])) for record in records if record["step"] in severe]
    hint = _common_word(worst, 0) if has_text and word is None and len(worst) > 2 else None
    carriers = {text for batch in batches for text in batch if word in _words(text)}
    if word is not None:  # A spike that the word explains is no evidence against its batch-mates.
        strong = [record for record, batch in zip(strong, batches) if carriers.isdisjoint(batch)]
    named = carriers | _recurring(strong, records, steps, epochs)
    ids = {
        str(t): i for record in records for t, i in zip(record["examples"], record.get("ids") or ())
    }
    listed = [
        {**example, "stands_out": example["text"] in named, "id": ids.get(example["text"])}
        for example in ranked(records)
        if example["text"] in named or not (named or severe.isdisjoint(example["steps"]))
    ]
    listed.sort(key=lambda example: hint not in _words(example["text"]))
    return Suspects(
        [example if has_text else {**example, "text": ""} for example in listed[:MAX_SUSPECTS]],
        word,
    )


def every_example(records: Sequence[Record]) -> Suspects:
    """Lists the first examples of some steps that are known to be bad, as suspects."""
    listed = [
        {"text": str(text or ""), "steps": [record["step"]], "stands_out": False, "id": identifier}
        for record in records[:MAX_SUSPECTS]
        for text, identifier in zip_longest(record["examples"], record.get("ids") or ())
    ]
    return Suspects(listed[:MAX_SUSPECTS], None)


def is_strong(record: Record) -> bool:
    """Returns whether a spike was large, or not finite."""
    return record["ratio"] is None or record["ratio"] >= _STRONG


def _by_ids(records: Sequence[Record]) -> List[Record]:
    """Returns one record for each step, over all ranks, in which the ids stand in for the texts."""
    ids: Dict[int, List[Any]] = {}
    for record in records:
        ids.setdefault(record["step"], []).extend(record.get("ids") or ())
    one_each = {record["step"]: record for record in records if ids[record["step"]]}.items()
    return [{**record, "ids": ids[n], "examples": list(map(str, ids[n]))} for n, record in one_each]


def ranked(records: Sequence[Record]) -> List[Dict[str, Any]]:
    """
    Ranks the examples by the spikes that they explain.

    The example that accounts for most of the spikes leads, and those spikes then count for nothing
    else. So its batch-mates fall behind the other examples that recur.
    """
    severities: Dict[int, float] = {}
    steps_of: Dict[str, Set[int]] = {}
    for record in records:
        severities[int(record["step"])] = severity(record)
        for text in record["examples"]:
            steps_of.setdefault(str(text), set()).add(int(record["step"]))

    def evidence(steps: Set[int]) -> float:
        return sum(severities[step] for step in steps)

    # One spike cannot tell a batch's examples apart, so recurring comes before anything else.
    in_order = sorted(
        steps_of, key=lambda text: (len(steps_of[text]) < 2, -evidence(steps_of[text]))
    )
    candidates = in_order[: 40 * MAX_SUSPECTS]
    unexplained = set(severities)
    leaders: List[str] = []
    while len(leaders) < MAX_SUSPECTS:
        recurring = [text for text in candidates if len(steps_of[text] & unexplained) > 1]
        if not recurring:
            break
        leaders.append(max(recurring, key=lambda text: evidence(steps_of[text] & unexplained)))
        unexplained -= steps_of[leaders[-1]]
    rest = [text for text in in_order if text not in leaders]
    rest.sort(key=lambda text: -evidence(steps_of[text] & unexplained))

    return [{"text": text, "steps": sorted(steps_of[text])} for text in leaders + rest]


def _words(text: str) -> Set[str]:
    return set(re.findall(r"\w+|[^\w\s]", text.lower()))


def _common_word(batches: List[List[str]], least_surprise: float) -> Optional[str]:
    """Returns a word that is spread over the spikes far more evenly than chance would have it."""
    examples: Counter = Counter()
    spikes: Counter = Counter()
    for batch in batches:
        words = list(map(_words, batch))
        examples.update(word for example_words in words for word in example_words)
        spikes.update(set().union(*words))
    slots = sum(map(len, batches))
    count = len(batches)
    sizes = Counter(map(len, batches))

    def surprise(word: str) -> float:
        share = examples[word] / slots
        expected = sum(n * (1 - (1 - share) ** size) for size, n in sizes.items())
        empty, rate = 1 - expected / count, examples[word] / count
        variance = count * empty * (1 - empty - rate * empty)  # Of an occupancy count.
        return (spikes[word] - expected) / math.sqrt(max(variance, 0.25))

    candidates = sorted(word for word, n in spikes.items() if n >= _MIN_COVERAGE * count)
    best = max(candidates, key=lambda word: (round(surprise(word), 1), len(word)), default=None)
    return best if best is not None and surprise(best) > least_surprise else None


def _recurring(
    strong: Sequence[Record], records: Sequence[Record], steps: int, epochs: int
) -> Set[str]:
    """Returns the examples that are in more strong spikes than chance explains."""
    counts = Counter(str(text) for record in strong for text in set(map(str, record["examples"])))
    everywhere = Counter(str(text) for record in records for text in record["examples"])
    named: Set[str] = set()
    for example in ranked(strong)[:MAX_SUSPECTS]:
        text, count = example["text"], counts[example["text"]]
        others = [r for r in strong if text in r["examples"] and named.isdisjoint(r["examples"])]
        if len(others) < max(3, count / 2):
            continue
        # A sampler that sorts by length keeps like examples together, so they recur together.
        peers = [n for other, n in counts.items() if other != text and _is_as_long(other, text)]
        chances = max(everywhere[text], epochs)
        by_length = sum(n * (n - 1) for n in peers) / (sum(peers) * (chances - 1)) if peers else 0
        chance = min(1.0, max(len(strong) / steps, by_length))
        # One that is in more spikes than there are epochs is frequent, and had more chances.
        chances = chances if chances == epochs or epochs == 1 else round(chances / chance)
        if len(counts) * _tail(len(others) - 1, chances - 1, chance) < _FALSE_ALARMS:
            named.add(text)
    return named


def _is_as_long(first: str, second: str) -> bool:
    short, long = sorted((len(first.split()) + 1, len(second.split()) + 1))
    return long <= _SIMILAR_LENGTH * short


def _tail(least: int, trials: int, chance: float) -> float:
    """
    Returns a bound on the chance of at least so many successes, which is close where it is small.
    """
    ways = math.lgamma(trials + 1) - math.lgamma(least + 1) - math.lgamma(trials - least + 1)
    return math.exp(min(0.0, ways + least * math.log(chance)))
