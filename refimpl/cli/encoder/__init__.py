"""The commands under `encoder`."""

from refimpl.cli.encoder import codebook, tokens
from refimpl.cli.options import Command

COMMANDS = {
    "codebook": Command(codebook.add_build_arguments, codebook.build),
    "send": Command(codebook.add_send_arguments, codebook.send),
    "estimate": Command(codebook.add_estimate_arguments, codebook.estimate),
    "train": Command(tokens.add_train_arguments, tokens.train),
    "audit": Command(tokens.add_audit_arguments, tokens.audit),
}
