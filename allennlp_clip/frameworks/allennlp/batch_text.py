"""Reads the examples in one of AllenNLP's batches as text."""

from typing import Any, Dict, Iterator, List, Mapping, Optional

from torch import Tensor

from allennlp.data import TokenIndexer, Vocabulary

_ID_KEYS = ("tokens", "token_ids", "token_characters")
_TEXT_WORDS = ("text", "word", "token", "sentence", "question", "passage", "premise", "hypothesis")


def describe(batch: Mapping[str, Any], vocab: Vocabulary, reader: Any) -> List[str]:
    """
    Returns each example's text: from the metadata if that has it, and else from the vocabulary.
    """
    metadata = [value for value in batch.values() if isinstance(value, list)]
    columns = [list(map(_metadata_text, rows)) for rows in metadata]
    columns = [column for column in columns if any(column)]
    if not columns:
        indexers = _indexers(reader)
        fields = (_field_text(v, vocab, indexers) for v in batch.values() if isinstance(v, Mapping))
        columns = [column for column in fields if column]
    return [" | ".join(filter(None, row)) for row in zip(*columns)]


def _metadata_text(item: Any) -> str:
    if isinstance(item, Mapping):
        named = (v for key, v in item.items() if any(w in str(key).lower() for w in _TEXT_WORDS))
        return " | ".join(dict.fromkeys(filter(None, map(_metadata_text, named))))
    if isinstance(item, (list, tuple)):
        return " ".join(filter(None, map(_metadata_text, item)))
    text = getattr(item, "text", item)
    return text if isinstance(text, str) else ""


def _indexers(reader: Any) -> Dict[str, TokenIndexer]:
    """
    Finds a reader's token indexers, which it keeps in a dict under an attribute of its choice.
    """
    held = (value for value in vars(reader).values() if isinstance(value, dict)) if reader else ()
    return {
        name: indexer
        for found in held
        for name, indexer in found.items()
        if isinstance(indexer, TokenIndexer)
    }


def _field_text(
    field: Mapping[str, Any], vocab: Vocabulary, indexers: Dict[str, TokenIndexer]
) -> Optional[List[str]]:
    for key in _ID_KEYS:
        for name, tensors in field.items():
            ids = tensors.get(key) if isinstance(tensors, Mapping) else None
            if isinstance(ids, Tensor):
                indexer = indexers.get(name)
                indexer = getattr(indexer, "_matched_indexer", indexer)
                mask = tensors.get("wordpiece_mask", tensors.get("mask"))
                return list(_decoded(ids, mask, key, name, indexer, vocab))
    return None


def _decoded(
    ids: Tensor, mask: Optional[Tensor], key: str, name: str, indexer: Any, vocab: Vocabulary
) -> Iterator[str]:
    """Yields the text of each row of ids, through its tokenizer or the vocabulary."""
    tokenizer = getattr(indexer, "_tokenizer", None) if key == "token_ids" else None
    guess = name if name in vocab.get_namespaces() else key
    if key == "token_ids":  # AllenNLP's default for a pretrained transformer's vocabulary.
        guess = "tags"
    namespace = getattr(indexer, "namespace", None) or getattr(indexer, "_namespace", guess)
    kept = mask.bool() if mask is not None and mask.shape == ids.shape else ids != 0
    for row, own in zip(ids.cpu(), kept.cpu()):
        if tokenizer is not None:
            yield tokenizer.decode(row[own].tolist(), skip_special_tokens=True)
        elif key == "token_characters":
            spelt = ([i for i in word if i] for word in row.reshape(-1, row.shape[-1]).tolist())
            words = (
                "".join(vocab.get_token_from_index(i, namespace) for i in letters)
                for letters in spelt
            )
            yield " ".join(filter(None, words))
        else:
            yield " ".join(vocab.get_token_from_index(i, namespace) for i in row[own].tolist())
