"""`inspect` and `verify`: what a file says of itself, and whether it is true."""

import argparse
from dataclasses import asdict
from pathlib import Path
from typing import Any

import refimpl
from refimpl import Certificate, RemovableClassifier, VerificationError, container
from refimpl.cli import options, output
from refimpl.cli.options import command, path, repeated, switch
from refimpl.explanation import explanation_of, reading_of
from refimpl.explanation.wording import count, number
from refimpl.inputs.encoding import Column
from refimpl.io import onnx
from refimpl.io.files import read_text
from refimpl.io.saved import from_contents
from refimpl.io.selection import listing
from refimpl.linear.head import is_multilabel
from refimpl.removal import ledger
from refimpl.removal.certificate import action_of, epsilon_together, fields_of
from refimpl.removal.certified_model import last_certificate
from refimpl.removal.updates import private_hash
from refimpl.training import Release


@command(
    options.MODEL,
    switch("--explain", "say in plain words who is protected, how strongly, and what is not"),
)
def inspect(args: argparse.Namespace) -> None:
    model: Any
    if onnx.is_onnx(args.model):
        model = onnx.read_metadata(args.model)
        facts = {"kind": model.kind, "format": "ONNX", "format_version": model.version}
    else:
        contents = container.read(container.model_file(args.model))
        model = from_contents(contents, args.model)
        facts = {"kind": type(model).__name__, "format_version": contents.version}
    if args.explain and args.json:
        output.show(args, facts | asdict(explanation_of(model)))
    elif args.explain:
        output.say(refimpl.explain(model))
    elif isinstance(model, onnx.Metadata):
        output.show(args, facts | _onnx(model))
    elif isinstance(model, refimpl.PrivacyEncoder):
        noise = output.local_guarantee(model.trained_for) if model.trained_for else {}
        output.show(args, {**facts, **model.get_config(), **noise})
    elif isinstance(model, refimpl.CodebookNoise):
        output.show(args, facts | _codebook(model))
    elif isinstance(model, RemovableClassifier):
        _show_removable(args, facts | _head(model), model)
    else:
        facts |= {**_head(model), "weights_sha256": private_hash(model)}
        _show_releases(args, facts, model.privacy_report_.releases)


def _head(model: Any) -> dict[str, Any]:
    encoding = model.encoding_
    return {
        **output.guarantee(model),
        "width": model.n_features_in_,
        **reading_of(model),
        **({"columns": {c.name: _encoded(c) for c in encoding.columns}} if encoding else {}),
        **({"classes": model.classes_.tolist()} if hasattr(model, "classes_") else {}),
        **({"multilabel": True} if is_multilabel(model) else {}),
    }


def _encoded(column: Column) -> str:
    if column.width:
        return "text" if column.is_text else "vector"
    kinds = ["numbers"] * bool(column.knots) + ["categories"] * (column.indicators > column.empty)
    return " and ".join(kinds) or "unused"


def _codebook(noise: refimpl.CodebookNoise) -> dict[str, Any]:
    noise.epsilon = noise.built_for_  # a loaded one has none, and k depends on it
    size, width = noise.codewords_.shape
    return {
        "codewords": size,
        "width": width,
        "holds_texts": isinstance(noise, refimpl.TextCodebook),
        "embedder": getattr(noise, "embedder_", None),
        "classes": None if noise.classes_ is None else noise.classes_.tolist(),
        "built_for_epsilon": noise.built_for_,
        "n_nearest": noise.n_nearest,
        "near_probability": noise.near_probability,
        "note": "each client chooses its own epsilon; the last two figures are for this one",
    }


def _onnx(found: onnx.Metadata) -> dict[str, Any]:
    terms = dict(found.guarantee)
    if terms.get("seeded") is None:  # "none" would read as "no"
        terms.pop("seeded", None)
    return {
        "guarantee": terms.pop("type"),
        **terms,
        **({"embedder": found.embedder} if found.embedder else {}),
        **({} if found.classes is None else {"classes": found.classes}),
        **({"multilabel": True} if found.multilabel else {}),
    }


def _show_removable(
    args: argparse.Namespace, facts: dict[str, Any], model: RemovableClassifier
) -> None:
    entries, report = getattr(model, "ledger_", ()), model.removal_report_
    facts |= {
        "scope": report.guarantee.scope,
        "holds_rows": bool(entries),
        "weights_sha256": model.weights_sha256(),
        "certificate_sha256": report.certificate_sha256,
        "signed": report.proof is not None,
    }
    if last := last_certificate(model):
        known = fields_of(last)
        names = ("public_key", "store", "number", "time", "seeded")
        facts |= {name: known[name] for name in names if name in known}
    if models := ledger.private_models(entries):
        epsilon = epsilon_together(models, report.guarantee.delta)
        facts |= {"private_models": len(models), "private_epsilon": epsilon}
    output.show(args, facts | ({"ledger": [*map(fields_of, entries)]} if args.json else {}))
    if not args.json:
        header = "certificate", "time", "sha256", "seeded", "signed", "action", ""
        output.table(header, ((place, *_entry(entry)) for place, entry in enumerate(entries)))


def _entry(entry: Certificate) -> tuple[object, ...]:
    # A private model's entry repeats the store's last noise, but it is the model's that is new.
    (noised,) = entry.private_models if entry.action == "publish" else (entry,)
    flags = noised.seeded, entry.signature is not None
    return entry.time or "unknown", entry.sha256[:12], *flags, action_of(entry), _details(entry)


def _details(entry: Certificate) -> str:
    if entry.action == "publish":
        (model,) = entry.private_models
        return f"private model {model.weights_sha256[:12]}, epsilon {number(model.epsilon)}"
    ids = listing([str(name) for name in entry.ids or entry.returned_ids])
    if entry.returned_ids:
        return f"came back: {ids}"
    if entry.private_models and entry.private_epsilon is not None:
        earlier = count(len(entry.private_models), "private model")
        return f"{ids}, after {earlier} with epsilon {number(entry.private_epsilon)} in all"
    return ids


def _show_releases(
    args: argparse.Namespace, facts: dict[str, Any], releases: tuple[Release, ...]
) -> None:
    if args.json:
        output.show(args, {**facts, "releases": [asdict(release) for release in releases]})
        return
    output.show(args, facts)
    by_name: dict[str, list[Release]] = {}
    for release in releases:
        by_name.setdefault(release.name, []).append(release)
    header = "release", "times", "sensitivity", "noise scale", "share"
    output.table(header, map(_alike, by_name.values()))


def _alike(releases: list[Release]) -> tuple[object, ...]:
    spans = _span([r.sensitivity for r in releases]), _span([r.scale for r in releases])
    return releases[0].name, len(releases), *spans, f"{sum(r.share for r in releases):.1%}"


def _span(values: list[float]) -> str:
    low, high = f"{min(values):.3g}", f"{max(values):.3g}"
    return low if low == high else f"{low} to {high}"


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
