"""`verify`: whether what a store, its export or its private model says of itself is true."""

import argparse
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from refimpl import Certificate, VerificationError, container
from refimpl.cli import options, output, sources
from refimpl.cli.options import command, path, repeated
from refimpl.io import saved
from refimpl.io.files import read_text
from refimpl.removal import ledger, store
from refimpl.removal.certified_model import CertifiedModel, fill_removable
from refimpl.removal.provenance import Provenance, signed


@command(
    path("store", "MODEL", "a store, its export, or a private model that it trained"),
    repeated("--certificate", "FILE", "from `forget --json` or `lookup -o`", type=Path),
    path("--public-key", "KEY.pub", "whose signature the model and the certificates must have"),
    options.BACKEND,
)
def verify(args: argparse.Namespace) -> None:
    if (contents := sources.read_model(args.store)).kind == store.KIND:
        _verify_removable(args, fill_removable(CertifiedModel(args.backend), contents, args.store))
    else:
        _verify_private(args, contents)


def _verify_private(args: argparse.Namespace, contents: container.Contents) -> None:
    if args.public_key is None:
        raise ValueError(f"{args.store} is a private model, so it is checked with --public-key")
    head, report = saved.head_in(contents), saved.report_in(contents)
    with container.reading(contents, contents.kind):
        found = Provenance.read(contents)
    (own := signed(found)).check(head, report, args.public_key)
    facts = {"verified": True, "rows_checked": False, **sources.saved_guarantee(contents, head)}
    facts["public_key"] = own.public_key
    facts["built_on"] = [start.weights_sha256 for start in own.starts]
    erasures = [
        {"certificate": each.number, "ids": each.ids, "unit": each.unit, **vars(exposure)}
        for each, exposure in _followed(partial(own.exposure, head, report), args)
    ]
    if args.json:
        output.show(args, facts | {"erasures": erasures})
        return
    output.show(args, facts | {"built_on": [name[:12] for name in facts["built_on"]] or None})
    rows = ((each["certificate"], each["ids"], _verdict(each)) for each in erasures)
    output.table(("certificate", "forgot", "this model"), rows)


def _verdict(found: dict[str, Any]) -> str:
    whom = "those rows" if found["unit"] == "row" else "them"
    if found["never_saw"]:
        return f"never saw {whom}, and nor did any model that it was built on"
    why = "it was built on a model from before the erasure"
    if found["came_back"]:
        why = f"{', '.join(map(repr, found['came_back']))} came back before it was trained"
    gaps = "; that does not hold against whoever knows a seed" if found["seeded"] else ""
    gaps += "" if found["classes_public"] else "; that does not cover the list of classes"
    return (
        f"hides {whom} at epsilon {found['epsilon']:.6g} and delta {found['delta']:g}: {why}" + gaps
    )


def _verify_removable(args: argparse.Namespace, model: CertifiedModel) -> None:
    entries, report = getattr(model, "ledger_", ()), model.removal_report_
    if not entries and args.public_key is None:
        raise ValueError(f"{args.store} was exported; verify its store, or give --public-key")
    given = [certificate for certificate, _ in _followed(model.verify_certificate, args)]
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
        if any(each.encoding_share for each in erasures):
            facts["note"] = "that epsilon includes the table's encoding, which the rows shaped"
    output.show(args, facts)


def _followed(
    check: Callable[..., Any], args: argparse.Namespace
) -> Iterator[tuple[Certificate, Any]]:
    """Each certificate of the files, and the model's answer on it."""
    for file in args.certificate:
        try:
            for certificate in ledger.from_text(read_text(file)):
                yield certificate, check(certificate, args.public_key)
        except VerificationError as error:
            raise VerificationError(f"{file}: {error}") from error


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
