"""`verify`: whether what a store or an export says of itself is true."""

import argparse
from pathlib import Path
from typing import Any

from refimpl import Certificate, RemovableClassifier, VerificationError
from refimpl.cli import options, output
from refimpl.cli.options import command, path, repeated
from refimpl.io.files import read_text
from refimpl.removal import ledger


@command(
    path("store", "MODEL", "a store, or its export"),
    repeated("--certificate", "FILE", "from `forget --json` or `lookup -o`", type=Path),
    path("--public-key", "KEY.pub", "whose signature the model and the certificates must have"),
    options.BACKEND,
)
def verify(args: argparse.Namespace) -> None:
    model = RemovableClassifier.load(args.store, backend=args.backend)
    entries, report = getattr(model, "ledger_", ()), model.removal_report_
    if not entries and args.public_key is None:
        raise ValueError(f"{args.store} was exported; verify its store, or give --public-key")
    given = [each for file in args.certificate for each in _followed(model, file, args.public_key)]
    if args.public_key:
        model.check_records(args.public_key)
    facts: dict[str, Any] = {"verified": True, "rows_checked": bool(entries) and model.verify()}
    facts |= {"certificates": len(entries)} if entries else {}
    facts["certificate_sha256"] = report.certificate_sha256
    if args.public_key and report.proof:
        own = vars(report.proof.certificate)
        facts |= {name: own[name] for name in ("public_key", "store", "number", "time")}
        facts["follows"] = [certificate.number for certificate in given]
        facts["forgot"] = [name for certificate in given for name in certificate.ids]
    if erasures := [certificate for certificate in given if certificate.ids]:
        facts["erasure_epsilon"] = [_erasure_epsilon(each, entries) for each in erasures]
    output.show(args, facts)


def _followed(model: RemovableClassifier, file: Path, key: Path | None) -> ledger.Ledger:
    """The file's certificates, once the model is known to follow each."""
    try:
        for certificate in (found := ledger.from_text(read_text(file))):
            model.verify_certificate(certificate, key)
    except VerificationError as error:
        raise VerificationError(f"{file}: {error}") from error
    return found


def _erasure_epsilon(erasure: Certificate, entries: ledger.Ledger) -> float | None:
    """Against whoever has every model from the erasure on, with a note of what that leaves out."""
    if (place := ledger.place_of(erasure, entries)) is not None:
        for name in erasure.ids:
            if back := ledger.returns(entries, name, after=place):
                output.note(f"{name!r} was forgotten, and came back with certificate {back}")
        return ledger.erasure_epsilon(entries, place)
    if erasure.covers_later_models:
        return erasure.epsilon
    output.note(
        f"the epsilon of certificate {erasure.number}, {erasure.epsilon:g}, is for each model "
        "alone; only the store can tell what they reveal together"
    )
    return None
