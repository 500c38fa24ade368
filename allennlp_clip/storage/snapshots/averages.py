"""Lists the tensors in the averages of a model's weights, which a roll-back takes back too."""

from typing import Any, Dict, Iterator, Mapping, Tuple

from torch import Tensor, nn

from allennlp_clip.registry import ConfigurationError


def check_averages(averages: Any) -> None:
    """Refuses an `averages` argument in which no tensor could ever be found."""
    for average in averages if isinstance(averages, (list, tuple)) else [averages]:
        is_container = average is None or isinstance(average, (Mapping, list, tuple))
        is_function = callable(average) and hasattr(average, "__qualname__")
        if not is_container and (is_function or not hasattr(average, "__dict__")):
            raise ConfigurationError(
                f"averages= got a {type(average).__name__}, which holds no weights. Give a module, "
                "a list or dict of tensors, or an object that has those as attributes."
            )


def tensors_of(averages: Any) -> Dict[Any, Tensor]:
    """Returns every tensor in `averages`, under a key that says where it was found."""
    found: Dict[Any, Tensor] = {}
    for index, average in enumerate(
        averages if isinstance(averages, (list, tuple)) else [averages]
    ):
        place = (id(averages), index)
        found.update(_tensors_in(average, place))
        if not isinstance(average, (Tensor, nn.Module)):
            found.update(_tensors_in(getattr(average, "__dict__", None), place))
    return found


def _tensors_in(value: Any, place: Tuple[Any, ...]) -> Iterator[Tuple[Any, Tensor]]:
    if isinstance(value, Tensor):
        yield place, value
    elif isinstance(value, nn.Module):
        for name, tensor in (*value.named_parameters(), *value.named_buffers()):
            yield (*place, name), tensor
    elif isinstance(value, (Mapping, list, tuple)):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _tensors_in(item, (*place, key))
