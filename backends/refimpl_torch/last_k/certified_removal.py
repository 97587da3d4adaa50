"""`LastKCertifiedRemoval`: certified removal from the last layers of any torch model."""

import math
import numbers
import os
import warnings
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import KW_ONLY, dataclass, fields, replace
from typing import Any, Self, TypeVar

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import refimpl_torch.removal as old_pickles
from refimpl import Certificate, VerificationError, checks, container
from refimpl.accounting.charges import now
from refimpl.algorithms import last_k_removal
from refimpl.inputs.ids import Id, InvalidId, fault, request_ids
from refimpl.mechanisms.keys import key_on_stream, require_eager
from refimpl.removal import admission, audit, ledger, publication
from refimpl.removal.certificate import Guarantee, check_certificate
from refimpl.removal.ledger import Ledger, PendingEntry
from refimpl.removal.settings import measured_guarantee
from refimpl.removal.signatures import PublicKey, SigningKey
from refimpl_torch.last_k.frozen import hash_frozen
from refimpl_torch.last_k.history import KIND, Addition, History
from refimpl_torch.last_k.layers import WantedLayers, check_model, find_layers, resolve
from refimpl_torch.last_k.reading import Reading, find, read
from refimpl_torch.last_k.rows import ForgottenRows, Loader
from refimpl_torch.last_k.tail import LastLayers
from refimpl_torch.precision import full_precision

Model = TypeVar("Model", bound=nn.Module)


class Strategy(ABC):
    """A way to take some rows out of a trained model. A subclass implements `apply`.

    Examples
    --------
    >>> from refimpl_torch import LastKCertifiedRemoval, Strategy
    >>> isinstance(LastKCertifiedRemoval(removal_bound=1.0, epsilon=1.0), Strategy)
    True
    """

    @abstractmethod
    def apply(self, model: Model, forget_loader: Loader, retain_loader: Loader) -> Model:
        """Return `model` without the influence of the rows of `forget_loader`."""


@dataclass(eq=False, repr=False)  # a repr would show the seed
class LastKCertifiedRemoval(Strategy):
    """Solves a model's last k layers for the retained rows, adds noise, and certifies the result.

    The result is (epsilon, delta)-indistinguishable from `fit` on the retained rows, in the same
    batches and on the same device. The sensitivity of the noise is twice `radius`. The rest of the
    model must never have seen the rows. It, the head's shape and these arguments are public.
    `refimpl.algorithms.last_k_removal` has the algorithm, its sources and its proof.

    A loader yields (inputs, labels) or a mapping with "labels", which are class indices. The model
    is changed in place, or on an error not at all. The object keeps the ledger, and hashes with
    which it checks each request. Keep it, with `save`, for as long as the model.

    Parameters
    ----------
    removal_bound
        The largest move of the weights that `apply` should expect. A larger one warns, and is
        certified all the same.
    epsilon, delta
        The guarantee of each published model.
    l2_reg
        The penalty λ. At 0, for squared loss and k = 1, there is no noise and no certificate.
    loss
        "squared" or "logistic".
    k
        The head, and k − 1 blocks before it. Blocks are linearised, which keeps the problem convex.
    head
        The name of the final `nn.Linear`; by default the one whose output is the model's logits.
    strict
        Make a move beyond `removal_bound` an error.
    radius
        By default 1e-6, and more under an `l2_reg` below 0.01, as in `RemovableClassifier`.
    blocks
        The names of the k − 1 blocks, in place of those that would be found.
    random_state
        An integer repeats a run. Whoever knows or guesses it can subtract the noise.
    pad_id
        The value that pads rows which have no mask, or False if none does. By default it is the
        `padding_idx` or `pad_token_id` that the model declares.
    signing_key
        The file from `refimpl keygen`, or an `Ed25519PrivateKey`, to sign each certificate. No file
        or pickle holds it.

    Examples
    --------
    >>> import torch
    >>> from refimpl_torch import LastKCertifiedRemoval
    >>> model = torch.nn.Linear(3, 3)
    >>> x, y = torch.eye(3).repeat(4, 1) + torch.arange(12)[:, None] / 50, torch.arange(12) % 3
    >>> forget, retain = [(x[:2], y[:2])], [(x[2:], y[2:])]
    >>> removal = LastKCertifiedRemoval(removal_bound=1.0, epsilon=1.0)
    >>> model = removal.fit(model, forget + retain)
    >>> model = removal.apply(model, forget, retain, ids=[0, 1])
    >>> removal.certificate_.ids, removal.verify(model, retain)
    ((0, 1), True)
    """

    removal_bound: float
    epsilon: float
    l2_reg: float = 0.1
    _: KW_ONLY
    delta: float = 1e-5
    loss: str = "squared"
    k: int = 1
    head: str | None = None
    strict: bool = False
    radius: float | None = None
    blocks: Sequence[str] | None = None
    random_state: int | None = None
    pad_id: float | None = None
    signing_key: SigningKey | None = None

    def __post_init__(self) -> None:
        self.certificate_: Certificate | None = None
        """The certificate of the last `apply` or `add`, until the next `fit`."""
        self._history = History()
        self._check_settings()

    @property
    def ledger_(self) -> Ledger:
        """Every certificate, a fit's too. Each holds the hash of the one before."""
        return self._history.ledger

    def fit(self, model: Model, loader: Loader, *, overwrite: bool = False) -> Model:
        """Train the last k layers on `loader`, add the noise, and enter that in the ledger.

        A second fit takes only the same frozen layers and, after an erasure, retained rows.

        Parameters
        ----------
        model
            It is changed in place, and returned.
        loader
            Batches of all the rows. It is read once.
        overwrite
            Start a new ledger, and take the model and the rows as they are.
        """
        with self._computing(model, changes=True):
            history = History(publications=self._history.publications)
            if not overwrite:
                (loader,), history = old_pickles.verified(self, model, loader), self._history
            entry = self._entry("fit", history)
            reading = self._read(model, {"loader": loader}, trusting=overwrite)
            if not overwrite:
                history.require_model(reading, "fit")
            if history.erasures:
                history.left_out(reading.rows.hashes, "loader")
            additions = history.additions_after(reading.rows, (), Counter())
            self._update(replace(history, additions=additions), entry, reading)
        return model

    def apply(
        self,
        model: Model,
        forget_loader: Loader | None,
        retain_loader: Loader,
        *,
        ids: Any = (),
        keep_copies: bool = False,
        exact: bool = False,
        recover: bool = False,
    ) -> Model:
        """Move the last k layers to the optimum on `retain_loader`, and add the noise.

        The two loaders together must be the rows of this object's last call, if it has had one.

        Parameters
        ----------
        model
            It is changed in place, and returned. For k > 1 it must come from `fit`.
        forget_loader
            The rows to forget, on which the model never runs. None stands for all those that
            `retain_loader` lacks.
        retain_loader
            Every row that stays, with its label.
        ids
            Names for the forgotten rows, to be recorded in `certificate_`.
        keep_copies
            Let a retained row equal a forgotten one, because it is another person's.
        exact
            An id that only looks like a forgotten or an added one is another person's.
        recover
            Take last layers that are not those last certified, as after a crash between saving
            them and this object. You vouch that `retain_loader` has no row that they had forgotten.
        """
        with self._computing(model, changes=True):
            forget, retain = old_pickles.verified(self, model, forget_loader, retain_loader)
            entry = replace(self._entry("forget", history := self._history), ids=_named(ids))
            forgotten = None if forget is None else ForgottenRows(model, self.pad_id, forget)
            see = None if forgotten is None or keep_copies else forgotten.require_no_copy
            reading = self._read(model, {"retain_loader": retain}, see)
            history.require_model(reading, "forget", recover)
            gone = history.rows_that_go(forgotten, reading.rows, keep_copies)
            additions = history.additions_after(reading.rows, entry.ids, gone, exact)
            self._update(replace(history, additions=additions), entry, reading)
        return model

    def add(
        self,
        model: Model,
        new_loader: Loader,
        retain_loader: Loader,
        *,
        ids: Any,
        returning: Any = (),
        exact: bool = False,
        assume_new: bool = False,
    ) -> Model:
        """Move the last k layers to the optimum on both loaders, and add the noise.

        Nothing of a forgotten row is kept to know it by, so it is the ids that are checked.

        Parameters
        ----------
        model
            It is changed in place, and returned.
        new_loader, retain_loader
            The rows to add, and every row that the model holds, each with its label.
        ids
            Whose the new rows are, as `apply` would name them. They are kept until it does.
        returning
            The forgotten ids whose people have come back. Any other forgotten id is refused.
        exact
            An id that only looks like a forgotten one is another person's.
        assume_new
            You vouch that no new row was forgotten, after an erasure whose ids are not known.
        """
        with self._computing(model, changes=True):
            (retain_loader,) = old_pickles.verified(self, model, retain_loader)
            if (history := self._history).rows is None:
                raise ValueError("add needs an earlier fit or apply; give all the rows to fit")
            if not (names := _named(ids)):
                raise ValueError("add needs the new rows' ids, to tell that none was forgotten")
            if history.lacks_ids and not assume_new:
                raise ValueError(
                    "the ledger lacks the ids of an erasure, so these may be the rows that it "
                    "forgot; if none of them is, pass assume_new=True"
                )
            back = admission.returned_ids(names, request_ids(returning), history.ledger, exact)
            entry = replace(self._entry("add", history), returned_ids=back)
            reading = self._read(model, {"retain_loader": retain_loader, "new_loader": new_loader})
            history.require_model(reading, "add")
            hashes, held = reading.rows.hashes, reading.rows.ends["retain_loader"]
            if lacking := history.left_out(hashes[:held], "retain_loader").total():
                raise ValueError(f"retain_loader lacks {lacking} of the model's rows")
            added = Addition(list(names), sorted(map(bytes.hex, hashes[held:])))
            self._update(replace(history, additions=(*history.additions, added)), entry, reading)
        return model

    def verify(self, model: nn.Module, retain_loader: Loader) -> bool:
        """Check the last certificate against the model and the rows, and solve again from zero.

        Returns True or raises `VerificationError`, as `RemovableClassifier.verify` does.
        """
        with self._computing(model):
            if not (history := self._history).ledger:
                raise VerificationError("there is no certificate to verify; fit or apply gives one")
            ledger.check_links(history.ledger)
            certificate = self.certificate_ or history.ledger[-1]
            old = old_pickles.OldHashes(model, self.pad_id, history)
            reading = self._read(model, {"retain_loader": retain_loader}, lambda b, *_: old.add(b))
            last = reading.last
            matches = {
                "weights": certificate.weights_sha256 == last.sha256(history.salt),
                "frozen layers": not reading.changed and last.came_from_fit,
                "inputs or labels": old.are_certified(reading.labels())
                or certificate.rows_sha256 == reading.rows_sha256(history.secret),
            }
            check_certificate(certificate, matches)
            if certificate.radius is None:
                raise VerificationError("the certificate has no radius, so it is another model's")
            problem = reading.problem(certificate.loss, certificate.l2_reg)
            noise, slack = last_k_removal.noise_in(last.weights(), problem, certificate.radius)
            eps = torch.finfo(last.head.weight.dtype).eps
            slack += publication.rounding_bound(last.parameters.values(), eps)
            what = "the weights' distance from the optimum"
            publication.require_noise(what, noise, certificate.sigma, slack)
            if history.rows is None and len(reading.rows.forms) == 1:  # an old pickle learns them
                self._history = history.having_read(reading)
        return True

    def verify_certificate(
        self, model: nn.Module, certificate: Certificate, public_key: PublicKey
    ) -> bool:
        """Check the signature, and that the model is this certificate's or a later one's.

        It needs no rows. Returns True or raises `VerificationError`.
        """
        with self._computing(model):
            last = self._remembered(model)
            proof = ledger.proof_of(self.ledger_) if self.ledger_ else None
            audit.check_follows(proof, last.sha256(self._history.salt), certificate, public_key)
            if hash_frozen(last, self._history.frozen, None)[1]:
                raise VerificationError("the frozen layers are not those last certified")
        return True

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write the arguments, the ledger and the hashes, but not the model, the seed or the key.

        Parameters
        ----------
        path
            This object's own earlier state there is replaced, and so is an unsigned record of one
            fit on the same rows. Any other file is refused.
        overwrite
            Replace it all the same.
        """
        config = {name: getattr(self, name) for name in _SAVED}
        config |= {n: x.item() for n, x in config.items() if hasattr(x, "item")}
        config["blocks"] = self.blocks and list(self.blocks)
        if self.removal_bound == math.inf:
            config["removal_bound"] = None
        self._history.save(path, config, overwrite)

    @classmethod
    def load(cls, path: str | os.PathLike[str], *, signing_key: SigningKey | None = None) -> Self:
        """Open a file from `save`. Nothing in it is unpickled or run."""
        contents = container.read(path)
        with container.reading(contents, KIND):
            config = {name: contents.sections["config"][name] for name in _SAVED}
            if config["removal_bound"] is None:
                config["removal_bound"] = math.inf
            removal = cls(**config)
            removal._adopt(History.from_contents(contents))
        removal.signing_key = signing_key
        return removal

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"signing_key": None}

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        vars(self).update(old_pickles.upgraded(attributes), signing_key=None)

    def linearise(self, model: Model, loader: Loader | None = None) -> Model:
        """For k > 1, ready a new model for the `state_dict` of one that `fit` or `apply` left.

        The layers are found on the first batch of `loader`. Without one they are those that this
        object last solved for, or else the last that the model declares.
        """
        with self._computing(model):
            last = self._remembered(model) if loader is None else find(model, loader, self._wanted)
            with last.undone_on_error():
                last.linearise()
        return model

    def _check_settings(self) -> None:
        if self.removal_bound != math.inf:
            checks.non_negative("removal_bound", self.removal_bound)
        checks.integer("k", self.k, minimum=1)
        if self.random_state is not None:
            checks.integer("random_state", self.random_state, minimum=0)
        if self.blocks is not None and (
            isinstance(self.blocks, str) or len(set(self.blocks)) != self.k - 1
        ):
            raise ValueError(f"blocks must list k − 1 = {self.k - 1} names, not {self.blocks!r}")
        if self.pad_id is True or not isinstance(self.pad_id, numbers.Real | None):
            raise TypeError(f"pad_id must be a number, or False for none, not {self.pad_id!r}")
        ledger.signer((), self.signing_key)
        l2_reg = checks.non_negative("l2_reg", self.l2_reg)
        measured_guarantee(self.loss, l2_reg or 1.0, self.epsilon, self.delta, self.radius, "")
        if not l2_reg and (self.loss, self.k) != ("squared", 1):
            raise ValueError("l2_reg=0 needs squared loss and k=1; give a positive l2_reg")

    @contextmanager
    def _computing(self, model: nn.Module, changes: bool = False) -> Iterator[None]:
        require_eager()
        self._check_settings()
        check_model(model)
        for module in model.modules() if changes else ():
            if isinstance(module, DistributedDataParallel) and module.process_group.size() > 1:
                raise ValueError(
                    "the other ranks' replicas would keep their weights; on one rank, pass the "
                    "inner module and all the rows, then load its state_dict on the others"
                )
        with torch.inference_mode(False), torch.no_grad(), full_precision():
            yield

    def _entry(self, action: str, history: History) -> PendingEntry:
        """It is dated before the work, whose length depends on the rows."""
        return PendingEntry(action, now(), ledger.signer(history.ledger, self.signing_key))

    def _read(
        self, model: nn.Module, loaders: dict[str, Loader], see: Any = None, trusting: bool = False
    ) -> Reading:
        frozen_before = (lambda _: ()) if trusting else self._history.frozen_before
        return read(model, loaders, self._wanted, self.pad_id, frozen_before, see)

    @property
    def _wanted(self) -> WantedLayers:
        return WantedLayers(self.head, self.k, self.blocks)

    def _remembered(self, model: nn.Module) -> LastLayers:
        """The layers of the last call, if the model has them, without running it."""
        head, blocks, solved = self.head, self.blocks, self._history.layers
        names = [solved.head, *solved.blocks] if solved else []
        if len(names) == self.k and all(resolve(model, name) is not None for name in names):
            head, blocks = head or names[0], blocks or names[1:]
        others = (resolve(model, name) for name in (solved.other_heads if solved else ()))
        found = find_layers(model, None, WantedLayers(head, self.k, blocks))
        return LastLayers(model, found._replace(other_heads=list(filter(None, others))))

    def _guarantee(self, last: LastLayers) -> Guarantee:
        head, blocks, _, others = last.names
        covers = f"the head {head!r}"
        if blocks:
            covers += f" and {', '.join(map(repr, blocks))}"
            covers += ", linearised at weights that never saw the rows"
        if others:
            covers += f", but no other head ({', '.join(map(repr, others))})"
        covers += ", compared with a fit on the same batches and device"
        settings = (self.loss, self.l2_reg, self.epsilon, self.delta, self.radius)
        return measured_guarantee(*settings, covers)

    def _update(self, history: History, entry: PendingEntry, reading: Reading) -> None:
        """Solve, and put the result into the model and the history. On an error neither changes."""
        last, before = reading.last, reading.last.weights()
        history = replace(history.having_read(reading), old_hashes=())
        with last.undone_on_error():
            if self.l2_reg:
                history = self._publish(history, entry, reading)
            else:
                warnings.warn("l2_reg=0 takes a pseudo-inverse, with no certificate", stacklevel=3)
                last.assign(last_k_removal.shortest_optimum(reading.problem("squared", 0)))
                history = replace(history, secret=b"", salt=b"")
            move = float((last.weights() - before).norm())
            if entry.action == "forget" and move > self.removal_bound:
                message = f"the weights move beyond removal_bound={self.removal_bound:g}"
                if self.strict:
                    raise ValueError(f"{message}; the model was not changed")
                warnings.warn(f"{message}, by {move:.3g} in all; the erasure holds", stacklevel=3)
            history.leave_mark(last.head)
        self._adopt(replace(history, publications=history.publications + 1))

    def _publish(self, history: History, entry: PendingEntry, reading: Reading) -> History:
        last, terms = reading.last, self._guarantee(reading.last)
        assert terms.radius is not None
        # Any start but the last certified weights may hold rows that were forgotten before.
        problem, start = reading.problem(terms.loss, terms.l2_reg), last.weights()
        if entry.action == "fit" or not history.is_certified(last):
            start = torch.zeros_like(start)
        key = key_on_stream(self.random_state, history.publications)
        w = last_k_removal.publish(problem, start, terms.radius, terms.epsilon, terms.delta, key)
        _, certificate, secret, salt = publication.certify(
            terms,
            w,
            key,
            finfo=torch.finfo(last.head.weight.dtype),
            names=last.labels(),
            to_weights=last.assign,
            hash_rows=reading.rows_sha256,
        )
        entries = ledger.entered(history.ledger, certificate, entry)
        return replace(history, ledger=entries, secret=secret, salt=salt)

    def _adopt(self, history: History) -> None:
        is_current = history.secret and history.ledger[-1].action != "fit"
        self._history, self.certificate_ = history, history.ledger[-1] if is_current else None


_SECRET = ("random_state", "signing_key")
_SAVED = [each.name for each in fields(LastKCertifiedRemoval) if each.name not in _SECRET]


def _named(ids: Any) -> tuple[Id, ...]:
    for name in (names := request_ids(ids)):
        if why := fault(name):
            raise InvalidId(f"the id {name!r} {why}")
    return names
