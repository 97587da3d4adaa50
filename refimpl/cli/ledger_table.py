"""A store's ledger as a table, with a line for each certificate."""

from refimpl.cli import output
from refimpl.cli.explanation import removal
from refimpl.cli.explanation.wording import count, number
from refimpl.io.data import listing
from refimpl.removal import Certificate
from refimpl.removal.ledger import Ledger


def print_ledger(ledger: Ledger) -> None:
    row = "{:<13}{:22}{:14}{:8}{:8}{:9}{}".format
    print("\n" + row("certificate", "time", "sha256", "seeded", "signed", "action", "").rstrip())
    for place, entry in enumerate(ledger):
        action = removal.action(entry)
        # Such an entry repeats the store's last noise, but it is the private model's that is new.
        noised = entry.private_models if action == "publish" else (entry,)
        flags = any(part.seeded for part in noised), entry.signature
        words = *("yes" if flag else "no" for flag in flags), action, _details(entry)
        output.say(row(place, entry.time or "unknown", entry.sha256[:12], *words).rstrip())


def _details(entry: Certificate) -> str:
    if entry.action == "publish":
        return "; ".join(
            f"private model {model.weights_sha256[:12]}, epsilon {number(model.epsilon)}"
            for model in entry.private_models
        )
    ids = listing([str(name) for name in entry.ids or entry.returned_ids])
    if entry.returned_ids:
        return f"came back: {ids}"
    if entry.private_models and entry.private_epsilon is not None:
        earlier = count(len(entry.private_models), "private model")
        return f"{ids}, after {earlier} with epsilon {number(entry.private_epsilon)} in all"
    return ids
