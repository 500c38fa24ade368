"""Reads tagged sentences from a folder of CoNLL-U files."""

from itertools import islice
from pathlib import Path
from typing import Iterator, List, NamedTuple, Optional, Tuple

import conllu
from conllu.exceptions import ParseException

Sentence = List[Tuple[str, str]]

# The training and validation sets are cut to this, so that any treebank takes about as long.
MAX_SENTENCES = 2100


class CorpusError(Exception):
    pass


class Corpus(NamedTuple):
    train: List[Sentence]
    dev: List[Sentence]
    description: str


def load(folder: Path) -> Corpus:
    files = sorted(folder.glob("*.conllu"))
    train = _named(files, "train") or _named(files, "test")
    dev = _named(files, "dev")
    if train is None or dev is None or train == dev:
        raise CorpusError(
            f"DATA is '{folder}', but must be a folder with a *dev*.conllu file to validate on, "
            "and a *train*.conllu or *test*.conllu file to train on. It has: "
            f"{', '.join(file.name for file in files) or 'no .conllu files'}."
        )
    first, second = read(train), read(dev)
    description = (
        f"Trained on {len(first)} sentences of {train.name}, "
        f"validated on {len(second)} of {dev.name}."
    )
    return Corpus(first, second, description)


def read(path: Path) -> List[Sentence]:
    try:
        sentences = list(islice(_sentences(path), MAX_SENTENCES))
    except (OSError, UnicodeError, ParseException) as error:
        raise CorpusError(f"{path} cannot be read as UTF-8 CoNLL-U: {error}") from None
    if not sentences:
        raise CorpusError(f"{path} has no sentences.")
    return sentences


def _sentences(path: Path) -> Iterator[Sentence]:
    with open(path, encoding="utf-8-sig") as file:
        for number, tokens in enumerate(conllu.parse_incr(file), 1):
            # Multiword ranges and empty nodes have tuples for ids, and are not words.
            words = [token for token in tokens if isinstance(token["id"], int)]
            if any(word.get("upos") in (None, "_") for word in words):
                raise CorpusError(f"Sentence {number} of {path} has a word without a UPOS tag.")
            if words:
                yield [(word["form"], word["upos"]) for word in words]


def _named(files: List[Path], word: str) -> Optional[Path]:
    return next((file for file in files if word in file.stem.lower()), None)
