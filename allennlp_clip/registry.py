"""
AllenNLP's `Registrable`, `Params` and `ConfigurationError` where it is installed, and small
stand-ins elsewhere. Either way the clippers form one class hierarchy.
"""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, Callable, ClassVar, Dict, List, Optional, Tuple, TypeVar

__all__ = ["HAS_ALLENNLP", "ConfigurationError", "Params", "Registrable", "construct"]

Class = TypeVar("Class", bound=type)


def _has_allennlp() -> bool:
    try:
        found = find_spec("allennlp")
    except ImportError:
        return False
    return found is not None and found.origin is not None  # A bare folder has no origin.


HAS_ALLENNLP = _has_allennlp()

if HAS_ALLENNLP and not TYPE_CHECKING:
    from allennlp.common import Params, Registrable
    from allennlp.common.checks import ConfigurationError
    from allennlp.common.from_params import construct_arg

    def construct(name: str, value: Any, annotation: Any, extras: Dict[str, Any]) -> Any:
        """Builds an argument of one of AllenNLP's own types, such as a scheduler."""
        popped = Params({name: value}).pop(name)
        return construct_arg("the gradient clipper", name, popped, annotation, None, **extras)

else:

    def construct(name: str, value: Any, annotation: Any, extras: Dict[str, Any]) -> Any:
        return value

    class ConfigurationError(Exception):
        """A setting is wrong. The message names it, and the fix."""

        def __init__(self, message: str) -> None:
            super().__init__(message)
            self.message = message

    class Params:
        def __init__(self, params: Dict[str, Any]) -> None:
            self.params = params

        def as_dict(self, quiet: bool = False) -> Dict[str, Any]:
            return dict(self.params)

    class Registrable:
        _registry: ClassVar[Dict[type, Dict[str, Tuple[Any, Optional[str]]]]] = {}

        @classmethod
        def register(
            cls, name: str, constructor: Optional[str] = None, exist_ok: bool = False
        ) -> Callable[[Class], Class]:
            def add(subclass: Class) -> Class:
                known = Registrable._registry.setdefault(cls, {})
                if name in known and not exist_ok:
                    raise ConfigurationError(
                        f"Cannot register {name} as {cls.__name__}; name already in use for "
                        f"{known[name][0].__name__}"
                    )
                known[name] = (subclass, constructor)
                return subclass

            return add

        @classmethod
        def list_available(cls) -> List[str]:
            return list(Registrable._registry.get(cls, {}))

        @classmethod
        def resolve_class_name(cls, name: str) -> Tuple[Any, Optional[str]]:
            if name in cls.list_available():
                return Registrable._registry[cls][name]
            module, _, attribute = name.rpartition(".")
            try:
                return getattr(import_module(module), attribute), None
            except (ModuleNotFoundError, AttributeError, ValueError):
                raise ConfigurationError(f"'{name}' names no {cls.__name__}.") from None

        @classmethod
        def by_name(cls, name: str) -> Callable:
            subclass, constructor = cls.resolve_class_name(name)
            return getattr(subclass, constructor) if constructor else subclass
