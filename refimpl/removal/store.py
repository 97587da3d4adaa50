"""A removable model on disk: what its file holds, and what may replace or leave that file.

A store is a folder with one such file. Weights, rows and ledger share it, so one rename changes
them all or none, and a reader needs no lock. Two rules keep an erasure from being undone:

1. Without `overwrite=True`, a file loses no row and no certificate.
2. An erasure may arrive at any of a model's homes, the files that it was loaded from or saved to.
   Neither weights nor rows leave the model while one of them has erased someone whom it holds.
"""

import json
import os
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from refimpl import container, disk, protected
from refimpl.container import STORE_FILE, Contents
from refimpl.inputs.encoding import Encoding
from refimpl.inputs.ids import row_ids
from refimpl.removal import matrix
from refimpl.removal.certificate import (
    Certificate,
    Guarantee,
    class_weight_in,
    fields_of,
    guarantee_of,
)
from refimpl.removal.ledger import Ledger, Proof, forgotten, from_lines, proof_of, to_lines
from refimpl.removal.retained import RemovalReport, RemovalState, Retained

KIND = "RemovableClassifier"
SETTINGS = ("loss", "l2_reg", "epsilon", "delta", "radius", "mechanism", "perturbation")
_FLAGS = ("index_ignored", "numbered")
_UNITS = ("row", "group")

Homes = tuple[str, ...]
"""Absolute names of files and of stores' folders. As text, a pickle opens on any system."""


def add_report(contents: Contents, report: RemovalReport) -> None:
    contents.sections["report"] = {
        "terms": fields_of(report.guarantee),
        "classes_public": report.classes_public,
        "certificate_sha256": report.certificate_sha256,
        **({"salt": report.salt.hex()} if report.salt else {}),
        **({"class_weight": report.class_weight} if report.class_weight else {}),
    }
    if report.proof is not None:
        contents.sections["certificate"] = fields_of(report.proof.certificate)
        history = bytes.fromhex("".join(report.proof.history))
        contents.tensors["history"] = np.frombuffer(history, np.uint8).reshape(-1, 32)


def read_report(contents: Contents) -> RemovalReport:
    report = contents.sections["report"]
    guarantee, salt = Guarantee(**report["terms"]), bytes.fromhex(report.get("salt", ""))
    proof = None
    if "certificate" in contents.sections:
        history = tuple(row.tobytes().hex() for row in contents.tensors["history"])
        proof = Proof(Certificate.from_json(json.dumps(contents.sections["certificate"])), history)
    is_public, last = report["classes_public"], report["certificate_sha256"]
    read = RemovalReport(guarantee, is_public, last, salt, class_weight_in(report), proof)
    if proof is not None:
        _require_report_of(proof.certificate, read)
    return read


def add_state(contents: Contents, state: RemovalState) -> None:
    rows = state.rows if state.rows.live.all() else state.rows.compact()
    contents.sections["dtype_eps"] = state.dtype_eps
    contents.sections.update({name: True for name in _FLAGS if getattr(state, name)})
    # As tensors, since safetensors refuses to read a header of over 100 MB.
    blobs = {
        "ids": json.dumps(rows.ids).encode(),
        "ledger": to_lines(state.ledger),
        "secret": state.secret,
        **({"groups": json.dumps(rows.groups).encode()} if rows.groups else {}),
    }
    contents.tensors.update(matrix.tensors_of(rows.given), labels=rows.labels)
    contents.tensors.update({name: np.frombuffer(blob, np.uint8) for name, blob in blobs.items()})


def read_state(contents: Contents, report: RemovalReport) -> RemovalState | None:
    """None for an export."""
    if "rows" not in (tensors := contents.tensors):
        return None
    x, labels = matrix.from_tensors(tensors), np.require(tensors["labels"], requirements="W")
    ids, lines, secret = (tensors[name].tobytes() for name in ("ids", "ledger", "secret"))
    (classes, width), cells = tensors["coef"].shape, None
    if record := contents.sections["config"].get("encoding"):
        encoding, cells = Encoding.from_json(record), x
        x = encoding.rows(matrix.table_of(cells, encoding.schema))
    if x.shape != (len(labels), width):
        raise ValueError("the rows, the labels and the weights differ in size")
    if not 0 <= labels.min() <= labels.max() < classes:
        raise ValueError("a label is not in the class list")
    certificates = from_lines(lines)
    _require_report_of(certificates[-1], report)
    if report.proof != proof_of(certificates):
        raise ValueError("the signed certificate and its history do not match the ledger")
    groups = row_ids(json.loads(tensors["groups"].tobytes()), x) if "groups" in tensors else None
    rows = Retained.of(x, labels, row_ids(json.loads(ids), x), groups, cells)
    flags = {name: name in contents.sections for name in _FLAGS}
    # Version 1 has no such flag, but its command line named the column of ids if there was one.
    if (columns := contents.sections["config"]["columns"]) and not {"id", "images"} & {*columns}:
        flags["numbered"] = True
    return RemovalState(rows, secret, certificates, float(contents.sections["dtype_eps"]), **flags)


def require_vacant(folder: Path) -> None:
    """An existing store is never replaced: its ledger would go, and forgotten rows come back."""
    if not os.path.lexists(folder):
        container.require_writable(folder)
        return
    ours = [disk.lock_file(file := folder / STORE_FILE), *disk.leftovers(file)]
    if not folder.is_dir() or set(os.listdir(folder)) - {path.name for path in ours}:
        raise ValueError(f"cannot make a store at {folder}: it exists, and is not an empty folder")
    container.refuse_onnx_name(folder)
    container.require_writable(file, successor=protected.ROWS)


@contextmanager
def creating(folder: Path) -> Iterator[Path]:
    """The file of a new store, for the block to write. On an error no new folder is left."""
    require_vacant(folder)
    with ExitStack() as undo:
        with suppress(FileExistsError):
            folder.mkdir(mode=0o700)
            undo.callback(_remove_if_empty, folder)
        with disk.locked(file := folder / STORE_FILE):
            require_vacant(folder)
            yield file
    disk.sync_folder(folder.resolve().parent)


def save(
    file: Path, contents: Contents, state: RemovalState, homes: Homes, overwrite: bool
) -> None:
    """Check both rules, and write `contents`, which holds `state`, under the file's lock."""
    with disk.noting(file, main_files(homes)), disk.locked(file):
        if not overwrite:
            _require_no_loss(file, contents, state.ledger)
            _require_no_erasure(homes, state)
        container.write(file, contents, private=True)


def _require_no_loss(file: Path, contents: Contents, ledger: Ledger) -> None:
    if loss := _loss(file, contents, ledger):
        raise ValueError(
            f"cannot write {file}: {loss}; load that file and go on from there, save to another "
            "name, or save with overwrite=True"
        )


def with_home(homes: Homes, path: str | os.PathLike[str]) -> Homes:
    name = os.path.realpath(path)
    return *homes[:1], *(home for home in homes[1:] if home != name), name


def main_files(homes: Homes) -> list[Path]:
    """The first and the latest, since either may be the store. All processes lock in this order."""
    found = _files(homes)
    return sorted({*found[:1], *found[-1:]})


@contextmanager
def publishing(homes: Homes, state: RemovalState, only_reads: bool) -> Iterator[list[Path]]:
    """Locks the main files, and gives those that hold a ledger."""
    with ExitStack() as stack:
        for file in (main := main_files(homes)):
            stack.enter_context(disk.locked(file, only_reads=only_reads))
        _require_no_erasure(homes, state)
        yield [file for file in main if protected.ledger_metadata(file) is not None]


def is_saved(file: Path, ledger: Ledger) -> bool:
    return _place(protected.ledger_metadata(file) or {}, ledger) == len(ledger) - 1


def require_own(file: Path, contents: Contents, ledger: Ledger) -> None:
    """Before a private model is paid for: that the file will take its entry."""
    if _starts_anew(_unseen(file, ledger)):
        raise ValueError(f"{file} holds another fit's ledger; save this one there first")
    _require_no_loss(file, contents, ledger)
    container.require_writable(file, successor=protected.ROWS)


def _starts_anew(entries: Ledger) -> bool:
    return bool(entries) and entries[0].previous_sha256 is None


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


def _files(homes: Homes) -> list[Path]:
    """Those that are still there, in order, and perhaps with the first one last again."""
    found = (Path(home, STORE_FILE) if os.path.isdir(home) else Path(home) for home in homes)
    return [file.resolve() for file in found if os.path.isfile(file)]


def _require_no_erasure(homes: Homes, state: RemovalState) -> None:
    for file in dict.fromkeys(_files(homes)):
        lacked = _unseen(file, state.ledger)
        held = {unit: set(map(str, state.rows.live_ids(unit))) for unit in _UNITS if lacked}
        is_unsure = state.numbered and _starts_anew(lacked)  # whose ids say nothing of our numbers
        for entry in lacked:
            units, names = [entry.unit] if entry.unit else _UNITS, set(map(str, entry.ids))
            if names and (is_unsure or any(names & held[unit] for unit in units)):
                raise ValueError(
                    f"{file} has forgotten rows, by certificate {entry.number}, that these weights "
                    "still hold; load it again, and go on from there"
                )


def _unseen(file: Path, ledger: Ledger) -> Ledger:
    """The file's certificates that `ledger` lacks."""
    if (metadata := protected.ledger_metadata(file)) is None or _place(
        metadata, ledger
    ) is not None:
        return ()
    return _lacked(container.read(file), ledger)


def _lacked(theirs: Contents, ledger: Ledger) -> Ledger:
    known = {entry.sha256 for entry in ledger}
    entries = from_lines(theirs.tensors["ledger"].tobytes())
    return tuple(entry for entry in entries if entry.sha256 not in known)


def _loss(file: Path, contents: Contents, ledger: Ledger) -> str | None:
    """What the file would lose, in words."""
    if (metadata := protected.ledger_metadata(file)) is None:
        return None
    place = _place(metadata, ledger)
    if place is not None and all(entry.action != "fit" for entry in ledger[place + 1 :]):
        return None  # only a fit drops rows without a certificate, so the header has sufficed
    try:
        lost = _lacked(old := container.read(file), ledger)
    except (KeyError, ValueError):
        return "it holds a ledger, but is damaged or from a later release"
    # A ledger's first certificate, if it is not signed, promises nobody anything.
    if any(entry.previous_sha256 or entry.signature for entry in lost):
        return "it has removals, added rows, private models or signatures that this model lacks"
    if not _rows(old, ledger) <= _rows(contents, ledger):
        return "it holds rows of another fit, which this model lacks"
    if "groups" in old.tensors and "groups" not in contents.tensors:
        return "it records whose each row is, which this model does not"
    if old.sections["config"].get("columns") and not contents.sections["config"]["columns"]:
        return "it records how its data files are read and embedded, which this model does not"
    return None


def _place(metadata: dict[str, str], ledger: Ledger) -> int | None:
    """Of the file's last certificate in `ledger`, by the header."""
    with suppress(KeyError, TypeError, ValueError):
        last = json.loads(metadata["report"])["certificate_sha256"]
        return [entry.sha256 for entry in ledger].index(last)
    return None


def _rows(contents: Contents, ledger: Ledger) -> Counter[tuple[Any, ...]]:
    """Each row's id, label and hash, but for those that `ledger` has forgotten."""
    if "rows" not in (tensors := contents.tensors):
        return Counter()
    ids, people = (json.loads(tensors.get(n, tensors["ids"]).tobytes()) for n in ("ids", "groups"))
    erased, left = forgotten(ledger), forgotten(ledger, "group")
    classes = contents.sections["config"]["classes"]
    hashes = matrix.loose_hashes(matrix.from_tensors(tensors))
    return Counter(
        (str(name), str(classes[label]), row)
        for name, owner, label, row in zip(ids, people, tensors["labels"], hashes, strict=True)
        if name not in erased and owner not in left
    )


def _require_report_of(last: Certificate, report: RemovalReport) -> None:
    reported = report.guarantee, report.class_weight, report.certificate_sha256
    if (guarantee_of(last), last.class_weight, last.sha256) != reported:
        raise ValueError("the report does not match the last certificate")
