"""What the commands that change a store share: its lock, and printing the new certificate."""

import argparse
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from refimpl import Certificate, RemovableClassifier
from refimpl.cli import output
from refimpl.io import store
from refimpl.removal.certificate import fields_of

_FOR_MACHINES = ("id_salts", "hidden_ids", "history_sha256")


@contextmanager
def locked(args: argparse.Namespace, path: Path) -> Iterator[RemovableClassifier]:
    def on_wait() -> None:
        warnings.warn(f"waiting for another process to finish with {path}", stacklevel=1)

    with store.editing(path, args.backend, on_wait, args.sign) as model:
        model.random_state = args.seed
        yield model


@contextmanager
def certifying(args: argparse.Namespace, done: str, advice: str) -> Iterator[RemovableClassifier]:
    """Saves the block's request and prints its certificate, or says how far that got."""
    issued, saved = None, False
    try:
        with locked(args, args.store) as model:
            last = model.certificate_
            yield model
            issued = None if model.certificate_ == last else model.certificate_
        saved = True
        if issued is not None:
            show(args, issued)
    except BaseException:
        if issued is not None and (saved or store.holds(args.store, issued)):
            output.note(
                f"{done}, and {args.store} holds certificate {issued.number}, but it could not be "
                f"printed; {advice}"
            )
        raise


def show(args: argparse.Namespace, certificate: Certificate) -> None:
    facts = fields_of(certificate)
    if not args.json:
        facts = {name: value for name, value in facts.items() if name not in _FOR_MACHINES}
        if certificate.class_weight:
            facts["class_weight"] = dict(certificate.class_weight)
        if models := certificate.private_models:
            facts["private_models"] = [f"certificate {m.number} ({m.time})" for m in models]
    output.show(args, facts)
