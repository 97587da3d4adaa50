"""Create a privacy budget that processes share, or show what it has paid for."""

from types import ModuleType

COMMANDS: dict[str, ModuleType] = {}
