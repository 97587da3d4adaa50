"""Protect a client's text: send it through a codebook, train an encoder, or audit the leak."""

from refimpl.cli.encoder import audit, codebook, estimate, send, train

COMMANDS = {
    "codebook": codebook,
    "send": send,
    "estimate": estimate,
    "train": train,
    "audit": audit,
}
