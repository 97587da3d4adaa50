"""The half of `RemovableClassifier` that issues no certificate: checking it, and its files.

The commands that only read a store use it alone, since scikit-learn takes a second to import.
"""

import os
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, ClassVar, Self, TypeVar

import numpy as np

from refimpl import container, disk, protected
from refimpl.dispatch import Array, to_host
from refimpl.inputs.ids import Id, request_ids
from refimpl.linear.head import Head
from refimpl.removal import audit, erasure, ledger, store
from refimpl.removal.certificate import (
    Certificate,
    VerificationError,
    check_certificate,
    head_hash,
    require_certificate,
)
from refimpl.removal.ledger import Ledger
from refimpl.removal.retained import RemovalReport, RemovalState
from refimpl.removal.signatures import PublicKey, SigningKey

Model = TypeVar("Model", bound="CertifiedModel")


class CertifiedModel:
    """Weights under a certificate and, unless they were exported, the rows and the ledger."""

    signing_key: SigningKey | None
    removal_report_: RemovalReport
    _kind: ClassVar[str] = store.KIND
    _state: RemovalState | None = None
    """None in an exported model."""
    _homes: store.Homes = ()
    """Where the rows were loaded from and saved to. A copy or a pickle has them too."""
    _loaded_sha256: str | None = None
    """Of an export's weights. An unsigned export has no other record of them."""

    def __init__(self, backend: str | None = None) -> None:
        self.backend = backend

    def lookup(
        self, id: Any = None, *, group: Any = None, row_numbers: bool = False
    ) -> audit.Lookup:
        """Return what the model holds of one id, and what has been published about it.

        Parameters
        ----------
        id, group
            A row's id, or else a person's. It must be kept or forgotten.
        row_numbers
            As in `forget`.
        """
        with self._lock:
            state = self._require_rows()
            asked, unit = erasure.asked_for(id, group, state)
            if len(names := request_ids(asked)) != 1:
                raise ValueError(f"lookup takes one id, not {len(names)}")
            protected.refuse_key_text(*names)
            erasure.require_row_numbers(state, row_numbers)
            self._check_hashes(hash_again=False)
            return audit.look_up(names[0], unit, state.rows, state.ledger)

    def verify(self) -> bool:
        """Check the ledger and the hashes, then solve again from the retained rows alone.

        Returns True or raises `VerificationError`; a sound model fails with probability below
        1e-9. It detects mistakes and tampering. It cannot prove that the noise was random.
        """
        from refimpl.removal.updates import solve_again  # the solver is slow to import

        with self._lock:
            state, head = self._require_rows(), self._head()
            self.check_records()  # before the certificate's class weights are trusted
            solve_again(state, head.classes, self._weights(), head.coef, self.backend)
        return True

    def verify_certificate(
        self, certificate: Certificate, public_key: PublicKey | None = None
    ) -> bool:
        """Check that the weights are this certificate's or a later one's.

        Returns True or raises `VerificationError`. A signature shows who said it. Only `verify`,
        on the rows, shows that it is true.

        Parameters
        ----------
        certificate
            One in which ids may be hidden. If the model has its ledger, that must hold it.
        public_key
            The `.pub` file from `keygen`, or an `Ed25519PublicKey`, whose signature it must have.
            An export has no ledger, and so needs this.
        """
        require_certificate(certificate)
        with self._lock:
            sha256 = self.weights_sha256()
            if public_key is not None:
                proof = self.removal_report_.proof
                audit.check_follows(proof, sha256, certificate, public_key)
            elif self._state is None:
                raise ValueError("this model was exported, so it has no ledger; give public_key")
            else:
                self._check_weights()
            if self._state is not None and ledger.place_of(certificate, self.ledger_) is None:
                raise VerificationError("the certificate is not in the ledger")
        return True

    def check_records(self, public_key: PublicKey | None = None) -> None:
        """The quick part of `verify`: check the ledger and the hashes, without solving.

        An export has no ledger and no rows, so there it checks the weights alone.

        Parameters
        ----------
        public_key
            Check also that the holder of this key has signed these weights.
        """
        with self._lock:
            self._check_hashes(hash_again=True)
            if public_key is not None:
                audit.check_model(self.removal_report_.proof, self.weights_sha256(), public_key)

    def weights_sha256(self) -> str:
        """The hash of the weights as they are now, which their certificate should hold."""
        return head_hash(self._head(), self.removal_report_.salt)

    @property
    def ledger_(self) -> Ledger:
        """Every certificate, from the fit's on. Each holds the hash of the one before."""
        return self._require_rows(AttributeError).ledger

    @property
    def certificate_(self) -> Certificate:
        """The certificate of the current weights."""
        return self.ledger_[-1]

    @property
    def ids_(self) -> list[Id]:
        """The id of each retained row."""
        return self._require_rows(AttributeError).rows.live_ids()

    @property
    def groups_(self) -> list[Id] | None:
        """The group of each retained row, or None if the model has no groups."""
        return self._require_rows(AttributeError).rows.live_groups()

    @property
    def next_row_number_(self) -> int | None:
        """The id that `add` gives its first row, or None if the ids are not row numbers."""
        state = self._require_rows(AttributeError)
        return state.next_number() if state.numbered else None

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write the weights, the ledger and **the retained rows** to one file. See `export`.

        Parameters
        ----------
        path
            A file, or the folder of a store. It is locked meanwhile, and refused if it has a row or
            a certificate that this model lacks and has not forgotten.
        overwrite
            Write even so, and even if `export` would refuse the model for an erasure elsewhere.
        """
        with self._lock:
            if self._state is None:
                self.export(path)
                return
            self._check_weights()
            file, contents = container.model_file(path), self._contents(self._state)
            store.save(file, contents, self._state, self._homes, overwrite)
            self._homes = store.with_home(self._homes, path)

    def create_store(self, folder: str | os.PathLike[str]) -> None:
        """`save` the model in a new or empty folder, as `refimpl train --removable` does."""
        with self._lock:
            self._require_rows()
            homes = self._homes
            with store.creating(Path(folder)) as file:
                self.save(file)
            self._homes = store.with_home(homes, folder)  # so that no export goes inside it

    def export(self, path: str | os.PathLike[str]) -> None:
        """Write a file that only predicts: it holds no row and no id.

        Weights that are not the certified ones are refused. So is a model that holds someone whom
        a file that it was loaded from or saved to has erased since.
        """
        with exporting(self, path) as stores:
            container.require_writable(path, *stores)
            container.write(path, self._contents(None))

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        *,
        backend: str | None = None,
        signing_key: SigningKey | None = None,
        embedder: Any = None,
    ) -> Self:
        """Open a file from `save` or `export`, as `refimpl.load` does."""
        model = cls(backend=backend)
        model.signing_key = signing_key
        fill_removable(model, container.read(container.model_file(path)), path)
        model._use_embedder(embedder)
        return model

    @classmethod
    @contextmanager
    def editing(
        cls,
        path: str | os.PathLike[str],
        *,
        backend: str | None = None,
        signing_key: SigningKey | None = None,
        embedder: Any = None,
    ) -> Iterator[Self]:
        """Load a store under its lock, and save it if the block ends with a new certificate.

        Processes that edit one store take turns, and one that has to wait warns. A store whose
        hashes do not hold is refused. The arguments are those of `load`.

        Examples
        --------
        >>> from refimpl import RemovableClassifier
        >>> RemovableClassifier("squared").fit([[1, 0], [0, 1], [1, 1]], [0, 1, 1]).save("rows")
        >>> with RemovableClassifier.editing("rows") as model:
        ...     certificate = model.forget(2)
        >>> RemovableClassifier.load("rows").ids_
        [0, 1]
        """

        def on_wait() -> None:
            warnings.warn(f"waiting for another process to finish with {path}", stacklevel=1)

        with disk.locked(file := container.model_file(path), on_wait):
            # A killed `add` may have left rows that the store lacks, and no request would reach.
            disk.sweep(Path(os.path.realpath(file)).parent)
            model = cls.load(path, backend=backend, embedder=embedder)
            model._require_rows()
            model._check_hashes(hash_again=False)
            model.signing_key = ledger.signer(model.ledger_, signing_key)
            yield model
            if not store.is_saved(file, model.ledger_):
                model.save(path)

    @property
    def _lock(self) -> threading.RLock:
        """Two threads that forgot at once would each keep the other's rows."""
        lock: threading.RLock = self.__dict__.setdefault("_mutex", threading.RLock())
        return lock

    def _require_rows(self, error: type[Exception] = ValueError) -> RemovalState:
        if self._state is None:
            self._head()  # which refuses a model that is not fitted
            raise error("this model was exported, so it has no rows and no ledger; use its store")
        return self._state

    def _check_weights(self) -> None:
        sha256, last = self.weights_sha256(), last_certificate(self)
        if sha256 != (last.weights_sha256 if last else self._loaded_sha256 or sha256):
            raise VerificationError("the weights or the classes are not those last certified")

    def _check_hashes(self, hash_again: bool) -> None:
        """The rows were hashed as they were read. To `hash_again` finds a change in memory."""
        if self._state is not None:
            self._state.check(hash_again)
        self._check_weights()
        if last := last_certificate(self):
            check_certificate(last, {})

    def _has_empty_class(self) -> bool:
        """A file of format 1 or 2 may have kept a class whose last row was forgotten."""
        if self._state is None or self.removal_report_.classes_public:
            return False
        classes: Array = self._head().classes
        return len(self._state.rows.occurring(classes)) < len(classes)

    def _contents(self, state: RemovalState | None) -> container.Contents:
        contents = self._head_contents()
        store.add_report(contents, self.removal_report_)
        if state is not None:
            store.add_state(contents, state)
        return contents

    def _weights(self) -> Array:
        head = self._head()
        return np.column_stack([to_host(head.coef), to_host(head.intercept)]).astype(np.float64)

    # The estimator replaces the rest, since it keeps the head in scikit-learn's attributes.

    def _head(self) -> Head:
        return self._saved

    def _head_contents(self) -> container.Contents:
        return self._saved.contents(self._settings)

    def _fill_head(self, contents: container.Contents) -> None:
        self._saved, config = Head.read(contents), contents.sections["config"]
        declared = {"declared": config["declared"]} if "declared" in config else {}
        self._settings = {name: config[name] for name in store.SETTINGS} | declared

    def _use_embedder(self, embedder: Any) -> None:
        """Only the estimator embeds."""


def last_certificate(model: CertifiedModel) -> Certificate | None:
    """An unsigned export has none."""
    proof = model.removal_report_.proof
    return model.certificate_ if model._state else proof.certificate if proof else None


@contextmanager
def exporting(model: CertifiedModel, path: str | os.PathLike[str]) -> Iterator[list[str]]:
    """For writing the weights out, with no erasure in between. Gives the folders to stay out of."""
    with model._lock:
        state, homes = model._state, model._homes
        with store.publishing(homes, state, only_reads=True) if state else nullcontext():
            model.check_records()
            if model._has_empty_class():
                raise ValueError(
                    "the export would name a class that only forgotten rows had; take that out "
                    "with a request that has no ids: `refimpl forget STORE`, or forget([])"
                )
            with disk.noting(path, store.main_files(homes)):
                yield [home for home in homes if os.path.isdir(home)]


def fill_removable(
    model: Model, contents: container.Contents, path: str | os.PathLike[str]
) -> Model:
    """Give an unfitted model what the file or the store at `path` holds."""
    with container.reading(contents, store.KIND):
        model.removal_report_ = store.read_report(contents)
        model._fill_head(contents)
        model._state = store.read_state(contents, model.removal_report_)
    if model._state is None:
        model._loaded_sha256 = model.weights_sha256()
    else:
        model._homes = store.with_home((), path)
    return model
