"""The chain of certificates: the fit's, and then one for each request."""

import functools
import hashlib
import itertools
import math
import re
import secrets
from collections.abc import Iterable
from dataclasses import dataclass, replace

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from refimpl.accounting import gaussian_epsilon
from refimpl.removal import signatures
from refimpl.removal.certificate import (
    CERTIFICATE_VERSION,
    Certificate,
    Id,
    PrivateModel,
    VerificationError,
    check_seal,
    epsilon_together,
    keeps_terms,
    own_hash,
)

Ledger = tuple[Certificate, ...]


@dataclass(frozen=True)
class PendingEntry:
    """A request's part of its certificate. It is dated before the work, whose length is private."""

    action: str
    time: str
    signing_key: Ed25519PrivateKey | None
    ids: tuple[Id, ...] = ()
    returned_ids: tuple[Id, ...] = ()
    unit: str | None = None
    joined: bool = False


@dataclass(frozen=True)
class Proof:
    """A signed ledger's last certificate, with no id shown, and the earlier ones' hashes."""

    certificate: Certificate
    history: tuple[str, ...]


def signer(ledger: Ledger, key: signatures.SigningKey | None) -> Ed25519PrivateKey | None:
    """The key for the next entry. Once a ledger is signed, only its own key will do."""
    private = None if key is None else signatures.private_key(key)
    name = ledger[-1].public_key if ledger else None
    if name is not None and (private is None or signatures.key_name(private) != name):
        raise ValueError(
            f"this store is signed with the key {name[:16]}, and takes no unsigned entry and no "
            "other key; give that one, with --sign or signing_key=; nothing was changed"
        )
    return private


def entered(ledger: Ledger, draft: Certificate, pending: PendingEntry) -> Ledger:
    """The ledger with this request's certificate in its next place, signed if there is a key."""
    key = pending.signing_key
    entry = replace(
        draft,
        action=pending.action,
        time=pending.time,
        ids=pending.ids,
        returned_ids=pending.returned_ids,
        unit=pending.unit,
        joined=pending.joined or None,
        format_version=CERTIFICATE_VERSION,
        store=_store_name(ledger) if ledger else secrets.token_hex(16),
        number=len(ledger),
        previous_sha256=ledger[-1].sha256 if ledger else None,
        id_salts=tuple(secrets.token_hex(16) for _ in pending.ids + pending.returned_ids),
    )
    if entry.action == "forget":
        models = private_models(ledger)
        epsilon = epsilon_together(models, entry.delta, entry.is_partial)
        entry = replace(entry, private_models=models, private_epsilon=epsilon)
    if key is not None:
        entry = replace(
            entry,
            public_key=signatures.key_name(key),
            history_sha256=history_hash(earlier.sha256 for earlier in ledger),
        )
    sha256 = own_hash(entry)
    signature = None if key is None else signatures.sign(key, sha256)
    return *ledger, replace(entry, sha256=sha256, signature=signature)


def _store_name(ledger: Ledger) -> str:
    """A first certificate of version 1 has no name in it, so its hash serves."""
    return ledger[0].store or ledger[0].sha256[:32]


def proof_of(ledger: Ledger) -> Proof | None:
    if ledger[-1].signature is None:
        return None
    return Proof(ledger[-1].only([]), tuple(entry.sha256 for entry in ledger[:-1]))


def history_hash(hashes: Iterable[str]) -> str:
    return hashlib.sha256("".join(hashes).encode()).hexdigest()


def check_chain(ledger: Ledger) -> None:
    """A store's ledger starts with its fit, and keeps the terms of its latest one."""
    if ledger and ledger[0].previous_sha256 is not None:
        raise VerificationError("the ledger's chain is broken before certificate 0")
    check_links(ledger)
    fit = ledger[0]
    for number, entry in enumerate(ledger):
        fit = entry if entry.action == "fit" else fit
        if not keeps_terms(entry, fit):
            raise VerificationError(f"certificate {number} has other terms than the fit")
    _check_private_models(ledger)


def check_links(ledger: Ledger) -> None:
    """That each certificate is whole, in its place, and signed as those before it are."""
    if not ledger:
        raise VerificationError("the ledger is empty")
    for number, entry in enumerate(ledger):
        check_seal(entry, f"certificate {number}")
        previous = ledger[number - 1] if number else None
        if previous and entry.previous_sha256 != previous.sha256:
            raise VerificationError(f"the ledger's chain is broken before certificate {number}")
        if (entry.store, entry.number) not in ((None, None), (_store_name(ledger), number)):
            raise VerificationError(f"certificate {number} names another store, or another place")
        if previous and previous.public_key not in (None, entry.public_key):
            raise VerificationError(
                f"certificate {number} is not signed with the key of those before it"
            )
        if entry.hidden_ids or entry.extract_of:
            raise VerificationError(f"certificate {number} hides ids that the ledger must hold")


def naming(ledger: Ledger, unit: str) -> list[tuple[int, Certificate]]:
    """The entries whose ids are of a "row" or a "group". Without groups, an id is both."""
    return [(number, entry) for number, entry in enumerate(ledger) if entry.unit in (None, unit)]


def forgotten(ledger: Ledger, unit: str = "row") -> dict[Id, int]:
    """Each id that is forgotten and has not come back, and the number of its certificate."""
    numbers: dict[Id, int] = {}
    for number, entry in naming(ledger, unit):
        for name in entry.returned_ids:
            numbers.pop(name, None)
        numbers.update(dict.fromkeys(entry.ids, number))
    return numbers


def returns(ledger: Ledger, name: Id, after: int) -> int | None:
    """The number of the first certificate after that one that let this id back in."""
    if ledger[after].unit == "row":  # only people come back
        return None
    return next((n for n in range(after + 1, len(ledger)) if name in ledger[n].returned_ids), None)


def erasure_epsilon(ledger: Ledger, number: int) -> float | None:
    """The ε of that erasure, at its δ, against every model from its own on. None if unbounded.

    An earlier release paid again for each later model. So does Guo's mechanism, until a new fit.
    """
    erasure, after = ledger[number], (ledger[at] for at in range(number + 1, len(ledger)))
    later = itertools.takewhile(lambda e: e.action != "fit" and not e.covers_later_models, after)
    if (models := 1 + sum(entry.action != "publish" for entry in later)) == 1:
        return erasure.epsilon
    if erasure.radius is None:
        return None
    return gaussian_epsilon(math.sqrt(models) * 2 * erasure.radius / erasure.sigma, erasure.delta)


def private_models(ledger: Ledger) -> tuple[PrivateModel, ...]:
    entered = (entry for entry in ledger if entry.action == "publish")
    return tuple(model for entry in entered for model in entry.private_models)


def built_on(models: tuple[PrivateModel, ...], ledger: Ledger) -> tuple[PrivateModel, ...]:
    """The ledger's other private models that a chain of starts leads to from one of these."""
    numbers, found = {model.number for model in models}, []
    for model in private_models(ledger):
        if model.start in numbers and model.number not in numbers:
            numbers.add(model.number)
            found.append(model)
    return tuple(found)


def certificates_of(ids: list[Id], ledger: Ledger, unit: str = "row") -> list[Certificate]:
    """Those that forgot any of `ids`, with every other id hidden."""
    numbers = forgotten(ledger, unit)
    asked = numbers.keys() & set(ids)
    found = [ledger[number] for number in sorted({numbers[name] for name in asked})]
    return [entry.only([name for name in entry.ids if name in asked]) for entry in found]


def place_of(certificate: Certificate, ledger: Ledger) -> int | None:
    """The number of the entry that this is, whichever of its ids are hidden."""
    shown = [*certificate.ids, *certificate.returned_ids]
    for number, entry in enumerate(ledger):
        if entry.sha256 == (certificate.extract_of or certificate.sha256):
            is_named = set(shown) <= {*entry.ids, *entry.returned_ids}
            return number if is_named and entry.only(shown) == certificate else None
    return None


def from_text(text: str) -> Ledger:
    """One certificate in any layout, or several with one on each line."""
    return tuple(map(Certificate.from_json, re.split(r"(?<=\})\s*\n\s*(?=\{)", text)))


def to_lines(ledger: Ledger) -> bytes:
    return "".join(f"{certificate.to_json()}\n" for certificate in ledger).encode()


def from_lines(data: bytes) -> Ledger:
    return tuple(map(Certificate.from_json, data.splitlines()))


def _check_private_models(ledger: Ledger) -> None:
    models: tuple[PrivateModel, ...] = ()
    least = functools.cache(lambda count, *terms: epsilon_together(models[:count], *terms))
    for number, entry in enumerate(ledger):
        if entry.action == "publish":
            known = {None, *(model.number for model in models)}
            if any(model.start not in known for model in entry.private_models):
                raise VerificationError(f"certificate {number} names a start that is not on record")
            models += entry.private_models
        elif entry.ids:
            due = least(len(models), entry.delta, entry.is_partial)
            due *= 1 - 1e-9  # machines round apart
            if entry.private_models != models or (entry.private_epsilon or 0) < due:
                raise VerificationError(
                    f"certificate {number} misstates the private models before it"
                )
