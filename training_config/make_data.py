"""
Generates the example data in `data/`: sentences from a small grammar, tagged by part of speech.
Many words can be a noun or a verb, so a tagger has to use their context.
"""

import random
from pathlib import Path
from typing import Callable, Dict, List

EITHER = "watch paint duck fish train book plant light ship point park ring water cook guard"
WORDS = {
    "DET": "the a every this that some",
    "ADJ": "old small quiet green heavy quick bright light",
    "NOUN": f"river table garden engine letter window bridge lamp {EITHER}",
    "VERB": f"find carry follow build open bring forget {EITHER}",
    "AUX": "will can may must",
    "ADP": "in near under behind with",
    "ADV": "often never slowly soon",
    "PRON": "we they you",
    "CCONJ": "and but",
    "PUNCT": ".",
}
SIZES = {"train": 480, "dev": 120}


def generate(split: str) -> str:
    # Only random() is promised to give the same numbers on every version of Python.
    chance = random.Random(SIZES[split]).random
    lines = []
    for _ in range(SIZES[split]):
        tagged = []
        for tag in _sentence(chance):
            words = WORDS[tag].split()
            tagged.append(f"{words[int(chance() * len(words))]}/{tag}")
        lines.append(" ".join(tagged) + "\n")
    return "".join(lines)


def _sentence(chance: Callable[[], float]) -> List[str]:
    def maybe(probability: float, *tags: str) -> List[str]:
        return list(tags) if chance() < probability else []

    def phrase() -> List[str]:
        tags = ["DET", *maybe(0.4, "ADJ"), "NOUN"]
        return [*tags, "ADP", *phrase()] if chance() < 0.25 else tags

    def clause() -> List[str]:
        tags = [*(maybe(0.3, "PRON") or phrase()), *maybe(0.5, "AUX"), *maybe(0.2, "ADV"), "VERB"]
        return [*tags, *phrase(), *(["CCONJ", *clause()] if chance() < 0.4 else [])]

    return [*clause(), "PUNCT"]


def files() -> Dict[Path, str]:
    return {Path(__file__).parent / "data" / f"{split}.txt": generate(split) for split in SIZES}


if __name__ == "__main__":
    for path, text in files().items():
        path.write_text(text, encoding="utf-8")
