"""Checking a model against a signed certificate, with no rows and no other id.

The model carries its own certificate, with the ids hidden, and the hash of each one before it. That
certificate's signature covers those hashes, so they show which certificates the weights follow.
"""

from dataclasses import dataclass

from refimpl.removal import signatures
from refimpl.removal.certificate import Certificate, VerificationError, check_seal
from refimpl.removal.ledger import Ledger, history_hash
from refimpl.removal.publication import check_certificate


@dataclass(frozen=True)
class Proof:
    certificate: Certificate
    history: tuple[str, ...]


def proof_of(ledger: Ledger) -> Proof | None:
    if ledger[-1].signature is None:
        return None
    return Proof(ledger[-1].only([]), tuple(entry.sha256 for entry in ledger[:-1]))


def check_model(proof: Proof | None, weights_sha256: str, key: signatures.PublicKey) -> Proof:
    """That the key's holder certified these weights."""
    name = signatures.key_name(signatures.public_key(key))
    if proof is None:
        raise VerificationError(
            "the model is not signed: it is from before its store was signed, or from another store"
        )
    own = proof.certificate
    _check_signer(own, name, "the model's own certificate")
    check_certificate(own, {"weights or the classes": own.weights_sha256 == weights_sha256})
    if (len(proof.history), history_hash(proof.history)) != (own.number, own.history_sha256):
        raise VerificationError("the model's list of earlier certificates has been changed")
    return proof


def check_follows(
    proof: Proof | None, weights_sha256: str, certificate: Certificate, key: signatures.PublicKey
) -> None:
    """That these weights are the certificate's, or those of a later one in its ledger."""
    public = signatures.public_key(key)
    _check_signer(certificate, signatures.key_name(public), "the certificate")
    proof = check_model(proof, weights_sha256, public)
    own, number = proof.certificate, certificate.number
    if certificate.store != own.store:
        raise VerificationError(
            f"the certificate is from another store: {certificate.store}, and the model is from "
            f"{own.store}"
        )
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


def _check_signer(certificate: Certificate, name: str, what: str) -> None:
    check_seal(certificate, what)
    if certificate.public_key is None:
        raise VerificationError(f"{what} is not signed")
    if certificate.public_key != name:
        raise VerificationError(
            f"{what} is signed with another key: {certificate.public_key[:16]}, not {name[:16]}"
        )
