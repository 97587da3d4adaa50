"""What a removable model's guarantee means, in a store and in an export."""

import math

from refimpl.explanation import wording
from refimpl.explanation.wording import Strength, count, number, when
from refimpl.removal.certificate import (
    Certificate,
    Guarantee,
    PrivateModel,
    action_of,
    epsilon_together,
)
from refimpl.removal.ledger import Ledger, erasure_epsilon, forgotten, naming, private_models
from refimpl.removal.retained import RemovalReport


def explain(
    report: RemovalReport, ledger: Ledger, seeded: bool | None, embedder: str | None
) -> wording.Explanation:
    """An export has no `ledger`, and may not know whether it was `seeded`."""
    terms, signed = report.guarantee, report.proof.certificate if report.proof else None
    strength = Strength(terms.epsilon, terms.delta, mu := terms.mu)
    # An earlier release left an erased person's label in the model, and its noise was not exact.
    is_current = terms.covers_later_models
    others = "all later ones" if is_current else "no others"
    how = [
        when(seeded, wording.SEEDED),
        when(not (report.classes_public or is_current), wording.CLASSES),
        *strength.in_full(
            f"Suppose that someone has these weights and {others}, and already knows everybody's "
            "data. They try to tell from the weights whether an erased person's rows were used."
        ),
        when(
            terms.encoding_share,
            "The figures include what the fit learnt about the table's columns, such as their "
            "ranges. That was released with noise, and stays after an erasure. So they are for one "
            "person at a time: they are weaker for whether a whole crowd was there.",
        ),
        _several_versions(terms, mu),
        _weakest_erasure(terms, ledger),
    ]
    # Only an erasure's certificate lists all the private models before it.
    listed = signed.private_models if signed and action_of(signed) == "forget" else ()
    models, figures = private_models(ledger) or listed, strength.figures()
    if models:
        figures["private_models_epsilon"] = epsilon_together(models, terms.delta)
    is_grouped = bool(ledger[-1].unit if ledger else signed and signed.unit)
    not_covered = [
        *(_store_caveats(ledger) if ledger else _export_caveats(signed, seeded)),
        "The people who have not been erased. The weights may reveal their rows.",
        "Any model from before an erasure, which was trained on the erased rows. Comparing it with "
        "this one can show them too. Erasure does not reach backups or copies handed out.",
        when(models or not ledger, _private_models(models, terms.delta, is_grouped)),
        *wording.around_a_classifier(embedder, is_current),
        "Whose key signed it. `refimpl verify --public-key` checks that against a key you trust."
        if signed
        else wording.UNSIGNED,
        "Whether the ledger is true. Only `refimpl verify` on the store checks the weights.",
    ]
    what = _store(ledger) if ledger else _export(report.certificate_sha256, signed)
    return wording.Explanation(what, _who(ledger), how, not_covered, figures)


def _store(ledger: Ledger) -> list[str]:
    actions, last = list(map(action_of, ledger)), ledger[-1]
    kinds = {"fit": "fit", "add": "addition", "forget": "erasure", "publish": "private model"}
    history = ", ".join(count(actions.count(action), noun) for action, noun in kinds.items())
    unsigned = sum(entry.signature is None for entry in ledger)
    return [
        "A store: a classifier that can erase people on request, together with its training rows, "
        "their ids and a ledger of certificates. It is as sensitive as the data itself. Hand over "
        "a file from `refimpl export`, and never the store.",
        f"The ledger records: {history}."
        + when(last.time, f" Its last entry is dated {last.time} (UTC), by its writer's clock."),
        when(
            last.signature, f"From certificate {unsigned} on, the key {last.public_key} signs it."
        ),
    ]


def _export(certificate_sha256: str, signed: Certificate | None) -> list[str]:
    follows = f"its store's ledger up to the certificate {certificate_sha256[:12]}"
    if signed is not None:
        follows = (
            f"the ledger of the store {signed.store} up to certificate {signed.number}, dated "
            f"{signed.time} (UTC) and signed with the key {signed.public_key}"
        )
    return [
        "An export of a classifier that can erase people on request. It holds weights and class "
        "names, and no rows or ids. It was not trained with differential privacy, and no later "
        "erasure changes it.",
        f"It follows {follows}. It does not say which erasures are in there.",
    ]


def _who(ledger: Ledger) -> list[str]:
    erased = forgotten(ledger, "group")
    back = {name for _, entry in naming(ledger, "group") for name in entry.ids} - erased.keys()
    rows = sum(len(entry.ids) for entry in ledger if entry.unit == "row")
    return [
        "Only people whose rows were erased before these weights were made. The guarantee limits "
        "how far the weights can differ from those of a model that never saw those rows. A person "
        "is erased only if all their rows had the ids that were erased.",
        when(ledger, f"At present that is {count(len(erased), 'id') if erased else 'nobody'}."),
        when(
            rows,
            f"The rows of {count(rows, 'more id')} were erased singly. Those rows are protected, "
            "but their people are not.",
        ),
        when(back, f"It does not include {count(len(back), 'id')} that came back afterwards."),
    ]


def _several_versions(terms: Guarantee, mu: float | None) -> str:
    if mu is None:
        return (
            "This model uses Guo's mechanism, for which nothing is promised against someone who "
            "has two or more versions of its weights, even if all were made after the erasure."
        )
    if terms.covers_later_models:
        return (
            "Each addition or erasure makes a new version of the weights. The epsilon of an "
            "erasure's certificate covers all of them together from then on, however many are "
            "exported, unless it has format version 1 or 2."
        )
    return (
        "Each version of the weights that an earlier release made reveals more. Against someone "
        f"who has 10 such versions, {Strength.gaussian(math.sqrt(10) * mu, terms.delta)}"
    )


def _weakest_erasure(terms: Guarantee, ledger: Ledger) -> str:
    """An earlier release's paid for each later model, and one before a refit had other terms."""
    numbers = {*forgotten(ledger).values(), *forgotten(ledger, "group").values()}
    found = {at: erasure_epsilon(ledger, at) or math.inf for at in numbers}
    weaker = (n for n in found if found[n] > terms.epsilon or ledger[n].delta > terms.delta)
    if (at := max(weaker, key=found.__getitem__, default=None)) is None:
        return ""
    bound = f"epsilon = {number(found[at])} with delta = {number(ledger[at].delta)}"
    return (
        f"The weakest erasure is that of certificate {at}. Against someone who has every version "
        f"from then on, its people have {bound if found[at] < math.inf else 'no guarantee'}."
    )


def _store_caveats(ledger: Ledger) -> list[str]:
    old = sum(entry.format_version == 1 for entry in ledger)
    seeded = sum(entry.seeded and action_of(entry) != "publish" for entry in ledger)
    return [
        "Anyone who can read the store. They see every row that it keeps, and the ledger shows "
        "them which ids were erased.",
        when(seeded, f"Anyone who knows the seed of {count(seeded, 'version')} of the weights."),
        when(
            old,
            f"The hashes in {count(old, 'certificate')} of format version 1. In some cases they "
            "let someone who knows all the other rows confirm a guess at an erased one.",
        ),
    ]


def _export_caveats(signed: Certificate | None, seeded: bool | None) -> list[str]:
    which = "this or an earlier" if seeded is None else "an earlier"
    return [
        f"Anyone who knows the seed, if {which} version of the weights had one. Only the ledger "
        "says whether it did.",
        when(signed, "The last request. The file shows when it was made, and for how many ids."),
    ]


def _private_models(models: tuple[PrivateModel, ...], delta: float, is_grouped: bool) -> str:
    text = "Private models that were trained from the store, which an erasure does not change. "
    if not models:
        return f"{text}Its certificate lists them, and says how strongly they hide that person."
    unit, of_rows = "group" if is_grouped else "id", epsilon_together(models, delta, True)
    together = Strength(epsilon_together(models, delta), delta, math.hypot(*(m.mu for m in models)))
    return (
        f"{text}Up to this point the ledger records {len(models):,}. For each {unit}, erased or "
        f"not, against someone who has all of them and nothing else, {together}"
        + " For "
        + when(is_grouped, "only some of a group's rows, or for ")
        + f"one of several ids that look alike, epsilon is {number(of_rows)}."
        + when(
            any(m.seeded for m in models), " A seed was used, so that holds only if it is secret."
        )
        + when(not all(m.classes_public for m in models), " A class list was read from the labels.")
    )
