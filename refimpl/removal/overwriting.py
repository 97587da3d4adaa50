"""What `save` may do to a file that already holds rows."""

import json
import os
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from refimpl import container, protected
from refimpl.removal.id_warnings import listed
from refimpl.removal.ledger import Ledger, forgotten, from_lines, private_models
from refimpl.removal.retained import Retained
from refimpl.removal.state import RemovalState

STORE_FILE = "model.safetensors"


def check(path: str | os.PathLike[str], state: RemovalState, earlier: Ledger) -> None:
    """Raise or warn if saving would lose rows or certificates.

    `earlier` holds the certificates that the model had before it was fitted again.
    """
    file = Path(os.path.realpath(path))
    if (metadata := protected.rows_metadata(file)) is None:
        return
    with suppress(KeyError, TypeError, ValueError):  # the usual case needs only the header
        last = json.loads(metadata["report"])["certificate_sha256"]
        if any(entry.sha256 == last for entry in state.ledger):
            return
    try:
        tensors = container.read(file).tensors
        theirs = from_lines(tensors["ledger"].tobytes())
    except (KeyError, ValueError):  # damaged, or from a later release
        tensors, theirs = {}, ()

    known = {*state.ledger, *earlier}
    is_own = bool(theirs) and theirs[0] in known
    remedy = "save to another name, or pass overwrite=True"
    if not is_own and file.name == STORE_FILE and _is_from_command_line(metadata):
        raise ValueError(f"cannot write {path}: it is another store's rows and ledger; {remedy}")
    erased = forgotten(theirs)
    is_stale = is_own and theirs[-1] not in known
    made = {name for entry in known for name in entry.ids}
    unseen = [entry for entry in theirs if entry not in known]
    if (is_stale and any(entry.ids for entry in unseen)) or not erased.keys() <= made:
        raise ValueError(
            f"cannot write {path}: its ledger has removals that this model lacks, and their rows "
            "could come back; load it and forget there, or pass overwrite=True"
        )
    if is_stale or private_models(theirs) or (theirs and theirs[-1].signature):
        raise ValueError(
            f"cannot write {path}: its ledger has added rows, private models or signatures that "
            "this model lacks; load it and go on from there, or pass overwrite=True"
        )
    if len(theirs) == 1 and (is_own or _same_rows(tensors, state.rows)):
        return
    back = [name for name in state.rows.live_ids() if name in erased]
    undone = f", and brings back ids that it had forgotten: {listed(back)}" if back else ""
    warnings.warn(
        f"saving to {path} replaces the rows and the ledger of another fit{undone}; {remedy}",
        stacklevel=3,
    )


def _is_from_command_line(metadata: dict[str, str]) -> bool:
    """Only `refimpl train` records a file's columns."""
    with suppress(KeyError, TypeError, ValueError):
        return bool(json.loads(metadata["config"])["columns"])
    return False


def _same_rows(tensors: dict[str, Any], rows: Retained) -> bool:
    return (
        np.array_equal(tensors["rows"], rows.x[rows.live])
        and np.array_equal(tensors["labels"], rows.labels[rows.live])
        and tensors["ids"].tobytes() == json.dumps(rows.live_ids()).encode()
    )
