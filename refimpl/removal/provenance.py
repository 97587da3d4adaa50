"""The signed statement in a store's private model, which an erasure's certificate is checked by.

The model is differentially private, and its file must stay so. So the file may not show what one
person can change: the ledger's length, a certificate's number, time or hash, the number of erasures
or of rows, or even the name of a first-release store, which is a hash of its rows. It holds only:

| part        | why it is allowed                                                                |
|-------------|----------------------------------------------------------------------------------|
| public key  | it was chosen before any row                                                     |
| starts      | each is read from a private model that this one is built on, and so is public    |
| nonce       | it is random                                                                     |
| marks       | always `MARKS` sorted values, which nobody can tell from random ones (see below) |
| signature   | it is a function of these, of the model, and of a key that no row decides        |

Each signed erasure before the model leaves a mark: the HMAC of the nonce under that certificate's
signature. Each id that came back leaves another, under its salt in that certificate. Random values
fill the rest. Neither key can be guessed, and both are in the certificate alone. So without one,
the marks could have been drawn with no ledger at all, if HMAC is a pseudorandom function. Whoever
holds a certificate learns what they came to check, and no more: that this erasure came first, and
whether the ids that it shows have come back.

A counter or a chain of hashes would be smaller. But the first would pass a model from a restored
backup that never made the erasure, and the second can only be followed by counting its links. Only
the latest `MARKS` fit, since a longer list would show their number. An older erasure fails.
"""

import hashlib
import hmac
import json
import secrets
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import numpy as np
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from refimpl.container import Contents
from refimpl.inputs.ids import Id
from refimpl.linear.head import Head
from refimpl.removal import signatures
from refimpl.removal.audit import check_signer
from refimpl.removal.certificate import (
    Certificate,
    VerificationError,
    epsilon_together,
    head_hash,
    require_certificate,
)
from refimpl.removal.ledger import Ledger, private_models

MARKS, _MARK_BYTES = 4096, 8


class Link(NamedTuple):
    """One private model in a chain of starts. Its own file shows all of this."""

    weights_sha256: str
    mu: float
    seeded: bool
    classes_public: bool


@dataclass(frozen=True)
class Exposure:
    """What a private model holds of the ids that an erasure's certificate shows.

    Attributes
    ----------
    never_saw
        Whether neither it, nor any model that it was built on, was trained on their rows.
    epsilon, delta
        The guarantee at which it hides each of those ids. ε is 0 if it never saw them.
    through
        The `weights_sha256` of each model in its chain of starts that may have seen them.
    came_back
        Those of the ids that were let in again before it was trained. ε is then at twice the μ.
    seeded, classes_public
        As in a `PrivacyReport`, of the models in `through`. A known seed voids the guarantee.

    Examples
    --------
    >>> import refimpl
    >>> _ = refimpl.keygen("bank.key")
    >>> store = refimpl.RemovableClassifier("squared", classes=[0, 1], signing_key="bank.key")
    >>> certificate = store.fit([[1, 0], [0, 1], [1, 1]], [0, 1, 1]).forget(2)
    >>> model = store.train_private(refimpl.PrivateClassifier())
    >>> model.verify_certificate(certificate, "bank.key.pub").never_saw
    True
    """

    never_saw: bool
    epsilon: float
    delta: float
    through: tuple[str, ...]
    came_back: tuple[Id, ...]
    seeded: bool
    classes_public: bool


@dataclass(frozen=True)
class Provenance:
    """A store's word on one private model."""

    public_key: str
    starts: tuple[Link, ...]
    """The model's start, that one's start, and so on."""
    nonce: str = field(repr=False)
    marks: bytes = field(repr=False)
    signature: str = field(default="", repr=False)

    @classmethod
    def of(cls, head: Head, report: Any, ledger: Ledger, key: Ed25519PrivateKey) -> Self:
        """For the model of the ledger's last entry."""
        known, starts = {own.number: own for own in private_models(ledger)}, []
        last = ledger[-1].private_models[0]
        while last.start is not None:
            last = known[last.start]
            starts.append(Link(*(getattr(last, name) for name in Link._fields)))
        nonce = secrets.token_hex(16)
        marks = [_mark(secret, nonce) for secret in [*_secrets(ledger)][-MARKS:]]
        marks += _split(secrets.token_bytes((MARKS - len(marks)) * _MARK_BYTES))
        draft = cls(signatures.key_name(key), tuple(starts), nonce, b"".join(sorted(marks)))
        return replace(draft, signature=signatures.sign(key, draft._message(head, report)))

    @classmethod
    def read(cls, contents: Contents) -> Self | None:
        if "provenance" not in contents.sections:
            return None
        parts, marks = contents.sections["provenance"], contents.tensors["marks"].tobytes()
        return cls(**parts | {"starts": tuple(Link(**own) for own in parts["starts"])}, marks=marks)

    def add_to(self, contents: Contents) -> None:
        parts = {name: getattr(self, name) for name in ("public_key", "nonce", "signature")}
        contents.sections["provenance"] = parts | {"starts": [own._asdict() for own in self.starts]}
        contents.tensors["marks"] = np.frombuffer(self.marks, np.uint8).reshape(-1, _MARK_BYTES)

    def check(self, head: Head, report: Any, key: signatures.PublicKey) -> None:
        """That the key's holder signed these weights, with this guarantee."""
        if (name := signatures.key_name(signatures.public_key(key))) != self.public_key:
            raise VerificationError(
                f"the model is signed with another key: {self.public_key!s:.16}, not {name[:16]}"
            )
        if not signatures.holds(self.signature, name, self._message(head, report)):
            raise VerificationError(
                "the model does not match its signature: its weights, classes, encoding, "
                "guarantee or list of starts have been changed"
            )

    def exposure(
        self, head: Head, report: Any, erasure: Certificate, key: signatures.PublicKey
    ) -> Exposure:
        """Raises unless the model was trained after that erasure, in the same ledger."""
        require_certificate(erasure)
        check_signer(erasure, signatures.key_name(signatures.public_key(key)), "the certificate")
        self.check(head, report, key)
        if not erasure.ids:
            raise VerificationError("the certificate names no erased id, so there is none to check")
        marks, chain = set(_split(self.marks)), (_link(head, report), *self.starts)
        earlier = {own.weights_sha256 for own in erasure.private_models}
        if _mark(str(erasure.signature), self.nonce) not in marks:
            raise VerificationError(
                f"the model is from before the erasure: certificate {erasure.number} "
                f"({erasure.time}) lists it among the private models that may have seen the rows"
                if chain[0].weights_sha256 in earlier
                else f"the model does not follow certificate {erasure.number}: it is from another "
                "store, or from a copy that never made this erasure, such as a restored backup, "
                f"or {MARKS:,} erasures and returns lie between the two"
            )
        salted = zip(erasure.ids, erasure.id_salts, strict=True)
        back = tuple(name for name, salt in salted if _mark(salt, self.nonce) in marks)
        seen = [link for link in chain if back or link.weights_sha256 in earlier]
        # The erased rows may now be only some of a person's, and no mark may show whether they are.
        is_partial = erasure.is_partial or bool(back)
        return Exposure(
            never_saw=not seen,
            epsilon=epsilon_together(seen, erasure.delta, is_partial),
            delta=erasure.delta,
            through=tuple(link.weights_sha256 for link in seen),
            came_back=back,
            seeded=any(link.seeded for link in seen),
            classes_public=all(link.classes_public for link in seen),
        )

    def _message(self, head: Head, report: Any) -> str:
        """Its first words keep it from passing for a certificate's hash."""
        terms = [report.epsilon, report.delta, report.unit]
        terms += [report.total_epsilon] if report.total_epsilon != report.epsilon else []
        text = json.dumps([[_link(head, report), *self.starts], terms, self.nonce])
        return "private model " + hashlib.sha256(text.encode() + self.marks).hexdigest()


def signed(provenance: Provenance | None) -> Provenance:
    if provenance is None:
        raise VerificationError(
            "the model is not signed: it is too old, or was not trained from a signed store"
        )
    return provenance


def _link(head: Head, report: Any) -> Link:
    return Link(head_hash(head), report.mu, report.seeded, report.classes_public)


def _secrets(ledger: Ledger) -> Iterator[str]:
    """In order, so that an erasure is never kept without the returns that followed it."""
    salts: dict[Id, str] = {}
    for entry in ledger:
        yield from (salts.pop(name) for name in entry.returned_ids if name in salts)
        if entry.ids and entry.signature:
            yield entry.signature
            if entry.unit != "row":  # only people come back
                salts.update(zip(entry.ids, entry.id_salts, strict=True))


def _mark(secret: str, nonce: str) -> bytes:
    return hmac.digest(secret.encode(), nonce.encode(), "sha256")[:_MARK_BYTES]


def _split(marks: bytes) -> list[bytes]:
    return [marks[at : at + _MARK_BYTES] for at in range(0, len(marks), _MARK_BYTES)]
