"""What a removal promises, and the hashes that tie the promise to one model."""

import hashlib
import hmac
import json
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, Protocol, Self

import numpy as np

from refimpl.accounting import calibrate_mu, gaussian_epsilon
from refimpl.dispatch import Array, to_host
from refimpl.inputs.ids import Id as Id
from refimpl.inputs.ids import request_ids
from refimpl.linear.head import Head, hashed_with
from refimpl.removal import signatures

CERTIFICATE_VERSION = 3
"""Version 2 salts its ids only if it is signed. Version 1 salts not even `weights_sha256`."""
LIMITS = (
    "It holds for this one published model, on features from a model that never saw the rows, "
    "with the class list public. It does not protect against someone who holds the model from "
    "both before and after. Several models published after a removal reveal more together than "
    "each does alone."
)
# A file is known to make this promise by these very words, so they cannot change.
_LATER_MODELS = "It holds for this model and every later model of its ledger, taken together"
_LASTING_LIMITS = (
    f"{_LATER_MODELS}, on features from a model that never saw the rows, with the class list "
    "public. It does not protect against someone who also holds a model from before."
)

ClassWeight = tuple[tuple[Any, float], ...]
"""Pairs of a label and its weight, in the order of the classes."""


class VerificationError(ValueError):
    """A model, its rows or its ledger are not what the certificates say.

    Examples
    --------
    >>> from refimpl import Certificate
    >>> Certificate.from_json("{}")
    Traceback (most recent call last):
    refimpl.removal.certificate.VerificationError: not a certificate, or a damaged one ...
    """


@dataclass(frozen=True)
class Guarantee:
    """What every `Certificate` of one model promises. It is fixed before any row is seen."""

    mechanism: str
    loss: str
    epsilon: float
    delta: float
    l2_reg: float
    radius: float | None
    sigma: float
    scope: str
    encoding_share: float | None = field(default=None, kw_only=True)
    """The share of μ² that a table's released encoding takes. The weights have the rest."""

    @property
    def mu(self) -> float | None:
        """Of the weights and any released encoding together. Guo's mechanism has none."""
        if self.radius is None:
            return None
        return 2 * self.radius / self.sigma / math.sqrt(1 - (self.encoding_share or 0))

    @property
    def covers_later_models(self) -> bool:
        """Whether ε is for this model and all later ones together, and not for this one alone."""
        return _LATER_MODELS in self.scope


@dataclass(frozen=True)
class PrivateModel:
    """A private model that the ledger records. Its guarantee is for all of a person's rows."""

    number: int
    """Of the certificate that entered it."""
    time: str
    weights_sha256: str
    epsilon: float
    delta: float
    mu: float
    seeded: bool
    """If so, it hides nothing from someone who knows or guesses the seed."""
    classes_public: bool
    """If not, its class list was read from the labels, and ε does not cover that."""
    budgeted: bool
    start: int | None = None
    """The `number` of the private model that it was built on."""


class Costly(Protocol):
    @property
    def mu(self) -> float: ...


def epsilon_together(models: Sequence[Costly], delta: float, partial: bool = False) -> float:
    """Gaussian releases compose to one, whose μ² is the sum of theirs.

    The models hide a whole person. A `partial` erasure takes only some of their rows. That is to
    remove the person and add another, which doubles μ.
    """
    if not models:
        return 0.0
    mu = math.hypot(*(model.mu for model in models)) * (2 if partial else 1)
    return gaussian_epsilon(math.nextafter(mu, math.inf) if len(models) > 1 else mu, delta)


@dataclass(frozen=True)
class Certificate(Guarantee):
    """These weights are (ε, δ)-indistinguishable from those of a fit on the retained rows.

    If it `covers_later_models`, the same ε holds against someone who has these weights and all the
    later ones of their ledger.

    Parameters
    ----------
    mechanism, loss, epsilon, delta, l2_reg
        The model's settings.
    radius
        Before noise, the weights lay within this of the optimum. Guo's mechanism has none.
    sigma
        The scale of the noise on each weight, or under Guo's mechanism in the objective.
    scope
        What the guarantee covers, in words.
    encoding_share
        If a table's encoding was released from the rows, its share of the μ² of ε and δ.
    ids, unit
        The ids that this request forgot, if any. In a store with groups, `unit` says what these and
        `returned_ids` name: a "row", or a "group", which is a whole person. Otherwise it is None.
    seeded
        Whether a seed was set. Whoever knows or guesses it can subtract the noise.
    weights_sha256, rows_sha256
        Keyed hashes of the weights and of the retained rows. The next removal destroys both keys,
        so that neither hash can confirm a guess at a forgotten row.
    previous_sha256, sha256
        The hash of the certificate before this one, and of this one's other fields.
    format_version
        The version of these fields.
    class_weight
        Pairs of a label and the weight of its rows in the loss. Any other class has the weight 1.
    store, number, time
        The ledger's random name, this certificate's place in it from 0, and the request's time in
        UTC. Like `action`, they are None in version 1, and for a torch model's last layers in 2.
    action
        "fit", "forget", "add", or "publish" for a private model, which leaves the weights alone.
    returned_ids
        The forgotten ids that this addition let back in. An addition names no other id.
    private_models, private_epsilon
        For "forget", the private models that were published before it, and the ε at which together
        they hide each id, at `delta`. It also covers every model that is later built on them. For
        "publish", that one model.
    joined
        True if one of the ids looks like another of the store's. Private models take such ids for
        one person, so `private_epsilon` is then that of a part of a person, as for a "row".
    public_key, signature
        The signer's Ed25519 key, and its signature on `sha256`, both in hexadecimal.
    history_sha256
        If signed, the hash of all the earlier certificates' hashes.
    id_salts, hidden_ids
        A salt for each id that is shown, and the salted hash of each that `only` hid.
    extract_of
        The hash of the unsigned certificate, of version 1 or 2, from which `only` took this one.

    Examples
    --------
    >>> from refimpl import Certificate, RemovableClassifier
    >>> model = RemovableClassifier("squared").fit([[1, 0], [0, 1], [1, 1]], [0, 1, 1])
    >>> certificate = model.forget(2)
    >>> certificate.ids, Certificate.from_json(certificate.to_json()) == certificate
    ((2,), True)
    """

    ids: tuple[Id, ...]
    seeded: bool
    weights_sha256: str
    rows_sha256: str
    previous_sha256: str | None
    format_version: int = CERTIFICATE_VERSION
    sha256: str = ""
    class_weight: ClassWeight = ()
    store: str | None = None
    number: int | None = None
    time: str | None = None
    action: str | None = None
    returned_ids: tuple[Id, ...] = ()
    private_models: tuple[PrivateModel, ...] = ()
    private_epsilon: float | None = None
    public_key: str | None = None
    signature: str | None = None
    history_sha256: str | None = None
    id_salts: tuple[str, ...] = ()
    hidden_ids: tuple[str, ...] = ()
    extract_of: str | None = None
    unit: str | None = None
    joined: bool | None = None

    @property
    def is_partial(self) -> bool:
        """Whether an id may name only some rows of what private models took for one person."""
        return self.unit == "row" or bool(self.joined)

    def only(self, ids: Any) -> Self:
        """A copy that names these ids and hides the others. Its hash and signature still hold.

        An unsigned certificate of version 1 or 2 has no salts, and gives an extract instead. That
        has a hash of its own, and its store verifies it as it does the whole.

        Parameters
        ----------
        ids
            One id or several.
        """
        shown, named = set(request_ids(ids)), {*self.ids, *self.returned_ids}
        if absent := shown - named:
            raise ValueError(f"the certificate does not name the id {absent.pop()!r}")
        if shown == named:
            return self
        own = replace(
            self,
            ids=tuple(name for name in self.ids if name in shown),
            returned_ids=tuple(name for name in self.returned_ids if name in shown),
        )
        if not _has_salts(self):
            # The whole one's hash would confirm a guess at the ids, if all else in it were known.
            own = replace(own, rows_sha256="", extract_of=self.extract_of or self.sha256)
            return replace(own, sha256=own_hash(own))
        salted = list(
            zip(self.ids + self.returned_ids, self.id_salts, _id_hashes(self), strict=True)
        )
        hidden = [digest for name, _, digest in salted if name not in shown]
        return replace(
            own,
            id_salts=tuple(salt for name, salt, _ in salted if name in shown),
            hidden_ids=tuple(sorted([*self.hidden_ids, *hidden])),
        )

    def to_json(self) -> str:
        """The certificate as one line of JSON."""
        return json.dumps(fields_of(self), allow_nan=False)

    @classmethod
    def from_json(cls, text: str | bytes) -> Self:
        """Read `to_json`'s text. A changed field raises, unless a forger sealed it anew."""
        try:
            values = json.loads(text, object_pairs_hook=_as_written)
            version = values["format_version"]
            if readable := version in range(1, CERTIFICATE_VERSION + 1):
                certificate = cls(**values | _tuples_in(values))
        except (ValueError, TypeError, KeyError, OverflowError, RecursionError) as error:
            raise VerificationError(f"not a certificate, or a damaged one ({error!r})") from error
        if not readable:
            raise VerificationError(
                f"the certificate has format version {version!r}, but this release reads up to "
                f"version {CERTIFICATE_VERSION}; upgrade refimpl"
            )
        check_seal(certificate)
        return certificate


_FLOAT_FIELDS = ("epsilon", "l2_reg", "radius", "sigma", "private_epsilon", "mu")
_ID_FIELDS = ("ids", "returned_ids", "id_salts", "hidden_ids")


def require_certificate(certificate: Any) -> None:
    if not isinstance(certificate, Certificate):
        raise TypeError("certificate must be a Certificate; Certificate.from_json reads one")


def check_seal(certificate: Certificate, what: str = "the certificate") -> None:
    """The hash, and the signature under the key that it names. Whose key that is, is not asked."""
    try:
        is_whole = certificate.sha256 == own_hash(certificate)
    except (ValueError, TypeError):
        is_whole = False
    if not is_whole:
        raise VerificationError(f"{what} does not match its own hash: a field has been changed")
    seal = certificate.signature, certificate.public_key
    if seal != (None, None) and not signatures.holds(*seal, certificate.sha256):
        raise VerificationError(f"{what} does not match its signature: a field has been changed")


def check_certificate(certificate: Certificate, matches: Mapping[str, bool]) -> None:
    """The part of `verify` that needs no solver.

    `matches` names each thing that the certificate holds a hash of, and says if it still agrees.
    """
    check_seal(certificate)
    for what, agrees in matches.items():
        if not agrees:
            raise VerificationError(f"the {what} are not those last certified")
    radius = certificate.radius
    if certificate.mechanism != ("guo" if radius is None else "measured"):
        raise VerificationError("the certificate's mechanism does not go with its radius")
    if radius is not None:
        if not 0 <= (share := certificate.encoding_share or 0) < 1:
            raise VerificationError("the certificate's encoding takes no share between 0 and 1")
        mu = calibrate_mu(certificate.epsilon, certificate.delta) * math.sqrt(1 - share)
        if not certificate.sigma * mu >= 2 * radius * (1 - 1e-12):  # machines round μ apart
            raise VerificationError("the certificate's sigma is too small for its epsilon")


def action_of(entry: Certificate) -> str:
    """An older certificate names none, and is of the fit or of a removal."""
    return entry.action or ("fit" if entry.previous_sha256 is None else "forget")


def keeps_terms(entry: Certificate, fit: Certificate) -> bool:
    """A class may have left, and a ledger from an earlier release gains the later models."""
    promised = guarantee_of(fit), with_later_models(guarantee_of(fit))
    return guarantee_of(entry) in promised and set(entry.class_weight) <= set(fit.class_weight)


def with_later_models(guarantee: Guarantee) -> Guarantee:
    """The scope that `descent_to_delete` proves. Guo's mechanism keeps its own."""
    if guarantee.mechanism != "measured":
        return guarantee
    covers = guarantee.scope.rpartition(" It holds for ")[0]
    return replace(guarantee, scope=f"{covers} {_LASTING_LIMITS}")


def guarantee_of(certificate: Guarantee) -> Guarantee:
    return Guarantee(**{own.name: getattr(certificate, own.name) for own in fields(Guarantee)})


def fields_of(record: Guarantee | PrivateModel) -> dict[str, Any]:
    """An empty field that version 1 lacks is left out, so older certificates keep their hashes."""
    values = {
        own.name: value
        for own in fields(record)
        if (value := getattr(record, own.name)) not in (None, ()) or own.default not in (None, ())
    }
    if "private_models" in values:
        values["private_models"] = tuple(map(fields_of, values["private_models"]))
    return values


def class_weight_in(values: dict[str, Any]) -> ClassWeight:
    """From JSON, which has no tuples."""
    return tuple(
        (label, float(weight) if type(weight) is int else weight)
        for label, weight in values.get("class_weight", ())
    )


def own_hash(certificate: Certificate) -> str:
    """The ids count by their salted hashes, so that hiding one changes nothing."""
    values = {n: v for n, v in fields_of(certificate).items() if n not in ("sha256", "signature")}
    if _has_salts(certificate):
        values = {name: value for name, value in values.items() if name not in _ID_FIELDS}
        values["id_hashes"] = sorted([*_id_hashes(certificate), *certificate.hidden_ids])
    return _json_hash(values)


def weights_hash(names: list[Any], weights: Iterable[Array], salt: bytes = b"") -> str:
    """Of what the weights stand for, their shapes, and their values in float64.

    Rounding can erase the noise, and then a plain hash confirms a guess at a row. Only version 1
    certificates have no salt.
    """
    arrays = [np.ascontiguousarray(to_host(array), dtype="<f8") for array in weights]
    digest = hashlib.sha256(json.dumps([names, [array.shape for array in arrays]]).encode())
    for array in arrays:
        digest.update(array.data)
    return hmac.new(salt, digest.digest(), "sha256").hexdigest() if salt else digest.hexdigest()


def head_hash(head: Head, salt: bytes = b"") -> str:
    """It covers the classes, the embedder and the encoding. Private weights need no salt."""
    names = [] if head.classes is None else head.classes.tolist()
    names += hashed_with(head.embedder, head.encoding)
    return weights_hash(names, (head.coef, head.intercept), salt)


def _has_salts(certificate: Certificate) -> bool:
    return certificate.format_version > 2 or certificate.public_key is not None


def _id_hashes(certificate: Certificate) -> list[str]:
    named = [
        (role, name) for role in ("ids", "returned_ids") for name in getattr(certificate, role)
    ]
    return [
        _json_hash([salt, *pair]) for salt, pair in zip(certificate.id_salts, named, strict=True)
    ]


def _json_hash(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def _tuples_in(values: dict[str, Any]) -> dict[str, Any]:
    lists = {name: values[name] for name in (*_ID_FIELDS, "private_models") if name in values}
    if not all(isinstance(items, list) for items in lists.values()):
        raise TypeError(f"{', '.join(lists)} must be lists")
    models = tuple(PrivateModel(**model) for model in lists.pop("private_models", ()))
    tuples = {name: tuple(items) for name, items in lists.items()}
    return {**tuples, "private_models": models, "class_weight": class_weight_in(values)}


def _as_written(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(dict(pairs)) < len(pairs):  # a person would read the first value, and we the last
        raise ValueError("a field is repeated")
    # JavaScript writes 1.0 as 1.
    return {n: float(v) if n in _FLOAT_FIELDS and type(v) is int else v for n, v in pairs}
