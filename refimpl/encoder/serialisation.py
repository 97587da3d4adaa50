"""An object's class and config as a JSON-ready dict, without its weights."""

from collections.abc import Iterator, Mapping
from typing import Any, Self

_TYPE_KEY = "post_processor_type"


class Serialisable:
    def get_config(self) -> Mapping[str, Any]:
        """The keyword arguments that build this architecture again."""
        return {}

    def serialize(self) -> dict[str, Any]:
        """The config, with the full class name under "post_processor_type". It has no weights."""
        config = self.get_config()
        if _TYPE_KEY in config:
            raise ValueError(f"the config uses the key {_TYPE_KEY!r}, which is kept for its class")
        return {_TYPE_KEY: _full_name(type(self)), **config}

    @classmethod
    def deserialize(cls, state: Mapping[str, Any]) -> Self:
        """An object with fresh weights, of this class or a subclass that is already defined.

        Nothing that `state` names is imported.
        """
        if not isinstance(state, Mapping):
            raise TypeError(f"state must be a dict from serialize, not a {type(state).__name__}")
        config = dict(state)
        if _TYPE_KEY not in config:
            raise ValueError(f"state has no {_TYPE_KEY!r}; it must come from serialize")
        name = config.pop(_TYPE_KEY)
        matches = [kind for kind in _family(cls) if _full_name(kind) == name]
        if not matches:
            raise TypeError(
                f"{name!r} is neither {_full_name(cls)} nor a subclass of it that has been imported"
            )
        # A notebook may have defined the class again.
        built: Self = (cls if cls in matches else matches[-1])(**config)
        return built


def _full_name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def _family(kind: type) -> Iterator[type]:
    yield kind
    children: list[type] = kind.__subclasses__()
    for child in children:
        yield from _family(child)
