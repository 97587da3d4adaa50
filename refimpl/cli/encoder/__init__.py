"""Train an encoder for a client's noisy token embeddings, or audit what it leaks."""

from refimpl.cli.encoder import audit, train

COMMANDS = {"train": train, "audit": audit}
