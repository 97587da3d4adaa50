"""Create a privacy budget that processes share, or show what it has paid for."""

from refimpl.cli.budget import create, show

COMMANDS = {"create": create, "show": show}
