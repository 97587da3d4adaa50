"""`inspect`: what a file says of itself. Each kind's code is imported when it is needed."""

import argparse
from dataclasses import asdict
from typing import Any

import refimpl
from refimpl import Certificate, container
from refimpl.cli import options, output, sources
from refimpl.cli.options import command, switch
from refimpl.inputs.encoding import Column
from refimpl.io import saved
from refimpl.io.selection import listing
from refimpl.linear.head import Head
from refimpl.removal import ledger
from refimpl.removal.certificate import action_of, epsilon_together, fields_of, head_hash
from refimpl.training.report import Release


@command(
    options.MODEL,
    switch("--explain", "say in plain words who is protected, how strongly, and what is not"),
)
def inspect(args: argparse.Namespace) -> None:
    if saved.is_onnx(args.model):
        from refimpl.io.onnx import read_metadata

        found = read_metadata(args.model)
        facts = {"kind": found.kind, "format": "ONNX", "format_version": found.version}
        _explain(args, facts, found) if args.explain else output.show(args, facts | _onnx(found))
        return
    contents = container.read(container.model_file(args.model))
    facts = {"kind": contents.kind, "format_version": contents.version}
    if contents.kind in ("PrivateClassifier", "PrivateRegressor") and not args.explain:
        head = saved.head_in(contents)
        facts |= sources.saved_guarantee(contents, head) | _head(head)
        facts["weights_sha256"] = head_hash(head)
        if signed := contents.sections.get("provenance"):
            facts |= {"signed": True, "public_key": signed.get("public_key")}
        _show_releases(args, facts, saved.report_in(contents).releases)
        return
    if contents.kind == "RemovableClassifier" and not args.explain:
        _show_removable(args, facts, contents)
        return
    model = saved.from_contents(contents, args.model)
    facts["kind"] = type(model).__name__
    if args.explain:
        _explain(args, facts, model)
    elif isinstance(model, refimpl.PrivacyEncoder):
        noise = output.local_guarantee(model.trained_for) if model.trained_for else {}
        output.show(args, {**facts, **model.get_config(), **noise})
    else:
        output.show(args, facts | _codebook(model))


def _explain(args: argparse.Namespace, facts: dict[str, Any], model: Any) -> None:
    from refimpl.explanation import explanation_of

    explanation = explanation_of(model)
    output.show(args, facts | asdict(explanation)) if args.json else output.say(str(explanation))


def _head(head: Head) -> dict[str, Any]:
    columns = {c.name: _encoded(c) for c in head.encoding.columns} if head.encoding else {}
    return {
        "width": len(columns) or head.width,
        **head.reading,
        **({"columns": columns} if columns else {}),
        **({} if head.classes is None else {"classes": head.classes.tolist()}),
        **({"multilabel": True} if head.multilabel else {}),
    }


def _encoded(column: Column) -> str:
    if column.width:
        return "text" if column.is_text else "vector"
    kinds = ["numbers"] * bool(column.knots) + ["categories"] * (column.indicators > column.empty)
    return " and ".join(kinds) or "unused"


def _codebook(noise: Any) -> dict[str, Any]:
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


def _onnx(found: Any) -> dict[str, Any]:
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
    args: argparse.Namespace, facts: dict[str, Any], contents: container.Contents
) -> None:
    from refimpl.removal.certified_model import CertifiedModel, fill_removable, last_certificate

    model = fill_removable(CertifiedModel(), contents, args.model)
    entries, report = getattr(model, "ledger_", ()), model.removal_report_
    facts |= {
        **output.guarantee(model),
        **_head(Head.read(contents)),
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
    from refimpl.explanation.wording import count, number

    if entry.action == "publish":
        (model,) = entry.private_models
        start = "" if model.start is None else f", built on that of certificate {model.start}"
        return f"private model {model.weights_sha256[:12]}, epsilon {number(model.epsilon)}{start}"
    ids = listing([str(name) for name in entry.ids or entry.returned_ids])
    ids = f"{entry.unit} {ids}" if entry.unit and ids else ids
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
