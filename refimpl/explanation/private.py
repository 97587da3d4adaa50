"""What a private model's guarantee means."""

from collections.abc import Mapping

from refimpl.explanation import wording
from refimpl.explanation.wording import Strength, when
from refimpl.removal.provenance import Provenance
from refimpl.training.report import PrivacyReport


def explain(
    report: PrivacyReport,
    columns: Mapping[str, str],
    is_table: bool = False,
    signed: Provenance | None = None,
) -> wording.Explanation:
    mu = (report.start_sha256 and report.total_mu) or report.mu
    strength, by_row = Strength(report.total_epsilon, report.delta, mu), report.unit == "row"
    is_regressor = report.method == "regression"
    kind = "regressor, which predicts a number. It" if is_regressor else "classifier that"
    held = "a curve from scores to the target's values" if is_regressor else "class names"
    what = (
        f"A {kind} was trained with differential privacy: random noise limits what it can "
        f"reveal about its training data. It holds weights and {held}, and no rows or ids."
    )
    encoding = (
        "What it learnt about the columns, such as their ranges and their common categories, is "
        f"inside the same guarantee, and took {wording.percent(report.encoding_share)} of it."
    )
    shared = f"a value in the column {columns['group']!r}" if "group" in columns else "a group id"
    who = (
        "Each single row of the training data. That protects a person in full only if they have "
        "one row. The more rows they have, the weaker it is."
        if by_row
        else f"Each group of training rows that share {shared}, however many rows it has. That "
        "protects a person in full if all their rows are in one group. With two ids, they get less."
    )
    data = "a given row was" if by_row else "a given group's rows were"
    how = [
        when(report.seeded, wording.SEEDED),
        when(not report.classes_public, wording.CLASSES),
        *strength.in_full(
            "Suppose that someone has this file, and already knows everybody's data. They try to "
            f"tell whether {data} used in training."
        ),
        when(
            report.start_sha256,
            "This model was built on earlier private ones, and the figures above are for someone "
            "who was in all of those fits. For someone who was only in the last, epsilon is "
            f"{wording.number(report.epsilon)}.",
        ),
        when(is_table, encoding),
        # Under μ-GDP, k rows together have kμ.
        when(by_row, f"For a person of 10 rows, {Strength.gaussian(10 * mu, report.delta)}"),
    ]
    examples = wording.count(report.public_examples, "public example")
    not_covered = [
        when(report.public_examples, f"The {examples} that training used, which it may reveal."),
        "Other models, test scores or statistics from the same people. Each reveals more, and "
        "the figures above are for this file alone.",
        "What is true of many people. The model learns such patterns, and they can say something "
        "about a person whether or not that person was in the data.",
        "Erasure. This model cannot forget anyone. To leave a person out, train a new one"
        f"{when(report.start_sha256, ', with no start that saw them')}.",
        "The training data wherever it is kept, and the rows that are sent for prediction.",
        *wording.around_a_classifier(columns.get("embedder"), report.backend is not None),
        f"Whose key signed it. It names the key {signed.public_key}. With a key that you trust and "
        "an erasure's certificate, `refimpl verify` says whether it never saw that person."
        if signed
        else wording.UNSIGNED,
    ]
    return wording.Explanation([what], [who], how, not_covered, strength.figures())
