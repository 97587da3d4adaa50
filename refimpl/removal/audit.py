"""What a ledger shows: of one person to the store's owner, and of one certificate to anyone.

A signed model carries its own certificate, with the ids hidden, and the hash of each one before it.
That certificate's signature covers those hashes, so they show which certificates the weights
follow, with no rows and no other id.
"""

from dataclasses import dataclass

from refimpl.inputs.ids import Id, as_stored, person
from refimpl.removal import signatures
from refimpl.removal.certificate import (
    Certificate,
    PrivateModel,
    VerificationError,
    check_certificate,
    check_seal,
    epsilon_together,
)
from refimpl.removal.ledger import (
    Ledger,
    Proof,
    built_on,
    erasure_epsilon,
    forgotten,
    history_hash,
    naming,
    private_models,
    returns,
)
from refimpl.removal.retained import Retained


@dataclass(frozen=True)
class Lookup:
    """What a store holds of one id, and what has been published about it.

    Attributes
    ----------
    id, rows
        The id as the store spells it, and how many rows it has now.
    unit, group
        In a store with groups, whether the id is that of a "row" or of a "group", and the group
        that its rows have now. Otherwise both are None.
    forgotten_by, forgotten_at, certificate
        The number and the time of its last erasure, and that certificate with every other id
        hidden. They are None if it was never erased, and stay if the person comes back.
    came_back_with
        The number of the certificate that let it back in after that erasure, or None.
    erasure_epsilon
        The ε of its erasure, against someone who holds every model from then on. None if the id is
        kept, or if there is no bound.
    private_models, private_epsilon, delta
        The private models that may have seen its rows, or were built on one that did, and the ε and
        δ at which together they hide it. They do not cover the store's own model, which is not
        private for the rows it holds.
    look_alikes
        Other ids, kept or forgotten, that may be the same person's. Private models take them
        for one person, so `private_epsilon` is then that of a part of a person.

    Examples
    --------
    >>> from refimpl import RemovableClassifier
    >>> model = RemovableClassifier("squared").fit([[1, 0], [0, 1], [1, 1]], [0, 1, 1])
    >>> _ = model.forget(2)
    >>> found = model.lookup(2)
    >>> found.rows, found.forgotten_by, found.erasure_epsilon, found.certificate.ids
    (0, 1, 1.0, (2,))
    """

    id: Id
    unit: str | None
    group: Id | None
    rows: int
    forgotten_by: int | None
    forgotten_at: str | None
    certificate: Certificate | None
    came_back_with: int | None
    erasure_epsilon: float | None
    private_models: tuple[PrivateModel, ...]
    private_epsilon: float
    delta: float
    look_alikes: tuple[Id, ...]


def look_up(name: Id, unit: str, rows: Retained, ledger: Ledger) -> Lookup:
    erased, held = forgotten(ledger, unit), rows.live_ids(unit)
    (name,) = as_stored([name], known := dict.fromkeys([*held, *erased]))
    key = person(name)
    alike = tuple(other for other in known if other != name and person(other) == key)
    if name not in known:
        hint = f", but one is spelled {alike[0]!a}" if alike else ""
        if unit == "row" and rows.groups:
            raise ValueError(
                f"the store knows no row {name!r}{hint}; a person's erasure keeps no id of their "
                "rows, so look up a person with --group or group="
            )
        if rows.groups:
            raise ValueError(
                f"the store holds no row of the group {name!r}, and never erased it whole{hint}; "
                "if its rows were erased one by one, look those up"
            )
        raise ValueError(f"the store has never held the id {name!r}{hint}")
    last = max(
        (number for number, entry in naming(ledger, unit) if name in entry.ids), default=None
    )
    models, entry = private_models(ledger[: erased.get(name)]), ledger[erased.get(name, -1)]
    own_unit = unit if entry.unit else None  # an id from before the groups is a whole person
    return Lookup(
        id=name,
        unit=own_unit,
        group=rows.live_ids("group")[held.index(name)] if own_unit and name in held else None,
        rows=held.count(name),
        forgotten_by=last,
        forgotten_at=None if last is None else ledger[last].time,
        certificate=None if last is None else ledger[last].only(name),
        came_back_with=None if last is None else returns(ledger, name, after=last),
        erasure_epsilon=erasure_epsilon(ledger, erased[name]) if name in erased else None,
        private_models=models + built_on(models, ledger),
        private_epsilon=epsilon_together(models, entry.delta, own_unit == "row" or bool(alike)),
        delta=entry.delta,
        look_alikes=alike,
    )


def check_model(proof: Proof | None, weights_sha256: str, key: signatures.PublicKey) -> Proof:
    """That the key's holder certified these weights."""
    name = signatures.key_name(signatures.public_key(key))
    if proof is None:
        raise VerificationError("the model is not signed: it is too old, or from another store")
    own = proof.certificate
    check_signer(own, name, "the model's own certificate")
    check_certificate(own, {"weights or the classes": own.weights_sha256 == weights_sha256})
    if (len(proof.history), history_hash(proof.history)) != (own.number, own.history_sha256):
        raise VerificationError("the model's list of earlier certificates has been changed")
    return proof


def check_follows(
    proof: Proof | None, weights_sha256: str, certificate: Certificate, key: signatures.PublicKey
) -> None:
    """That these weights are the certificate's, or those of a later one in its ledger."""
    public = signatures.public_key(key)
    check_signer(certificate, signatures.key_name(public), "the certificate")
    proof = check_model(proof, weights_sha256, public)
    own, number = proof.certificate, certificate.number
    if certificate.store != own.store:
        raise VerificationError(f"the certificate is from another store than {own.store}")
    if certificate.weights_sha256 == weights_sha256:
        return
    if number is not None and number > len(proof.history):
        request = "the erasure" if certificate.action == "forget" else "the certificate"
        raise VerificationError(
            f"the model is from before {request}: its weights are those of certificate "
            f"{own.number} ({own.time}), and this is certificate {number} ({certificate.time})"
        )
    if certificate.sha256 not in proof.history:
        raise VerificationError(
            f"the model's ledger has another certificate {number}: it is from a copy of the store "
            "that never made this request, such as a restored backup"
        )


def check_signer(certificate: Certificate, name: str, what: str) -> None:
    check_seal(certificate, what)
    if certificate.public_key is None:
        raise VerificationError(f"{what} is not signed")
    if certificate.public_key != name:
        raise VerificationError(
            f"{what} is signed with another key: {certificate.public_key[:16]}, not {name[:16]}"
        )
