"""Going on from an earlier private model. Its weights are public, so using them costs nothing.

A fit's strength s is its noisy number of people times μ: the signal in its weights, over their
noise. Strengths add in squares. With kept = s_old/√(s_old² + s_new²), the descent begins at kept
times the old logits, and its steps are √(1 − kept²) times as long. Their noise then adds up to that
of one fit, and each fit counts by the inverse of its variance.

A table's weights are carried to a new encoding, which loses some of them. Once today's signal is
strong, that loss is more than the noise that they would save, so their strength fades with it.

The old model may be useless, or the data may have drifted. So a class's old strength holds only if
the class's hits on today's rows bear it out. The symbols are those of `private_descent.py`:

| release       | a row adds                               | sensitivity | share      | made     |
|---------------|------------------------------------------|-------------|------------|----------|
| count         | 1                                        | 1           | 0.002      | T        |
| hits          | the shares of its labels hit, and missed | 1           | up to 0.02 | unless B |
| hits by class | y/‖y‖, among the hits or the misses      | 1           | up to 0.02 | B, or M  |

T is a table, whose encoding may stay. M is a model that is kept, and classes large enough to count.
A label is hit if its logit is the largest or, with several labels a row, positive. The logits are
taken without their intercepts and from weights of one norm, so that chance favours no class.
"""

import math
from typing import NamedTuple

import numpy as np

from refimpl.algorithms.rows import Rows, RowSums
from refimpl.dispatch import Array, constant
from refimpl.linear.algebra import solve_psd
from refimpl.mechanisms.releases import Accountant

# fmt: off
OWN_SHARE  = 0.002
HIT_SHARES = 0.001, 0.02
HIT_NOISE  = 0.02, 0.1   # wanted in the share of hits: of all the rows, and of an average class
TELLING    = 0.4         # the noise in a class's share of hits, from which it is not worth asking
DOUBT      = 2.0         # the standard deviations of evidence that it takes to distrust a strength
WORTH      = 0.7         # the signal that hits at even odds bear out, or as many times today's
CARRIED    = 15          # the signal at which a table's earlier model counts for half its strength
MOST       = 1e4         # times today's strength. With far more, the steps would round to nothing
CALIBRATED = 200         # the strength at which a fit's own calibration counts for half
# fmt: on


class Earlier(NamedTuple):
    """On the host, for today's classes and encoding. Logits are those before calibration."""

    coef: Array
    intercept: Array
    strength: Array
    """For each class, and 0 for a new one. Only μ, if the fit left no count."""
    is_counted: bool
    """If not, its people are taken to be today's, and its logits have no known scale."""
    scale: float
    odds: Array
    """Its calibration: the factor on the logits, and what it added. See `Handover`."""
    link: Array | None = None

    def strength_with(self, people: float) -> Array:
        return self.strength * (1 if self.is_counted else people)


def in_frame(earlier: Earlier, sums: RowSums, spread: float, usual_size: float) -> Array:
    """Its weights for the rows as `sums` sees them. The inverse of the last step of a fit."""
    middle = (earlier.intercept + np.sum(earlier.coef * sums.centre, axis=1)) / sums.feature
    w = np.column_stack([earlier.coef, middle * earlier.is_counted]) * spread
    if sums.whitener is not None:
        w = solve_psd(sums.whitener[None], w[None], 0.0)[0]
    size = math.sqrt(np.mean(w[earlier.strength > 0] ** 2)) if earlier.strength.any() else 0
    return w if earlier.is_counted or not size else w * (usual_size / size)


def steadied(
    earlier: Earlier, kept: Array, strength: float, scale: float, odds: Array
) -> tuple[float, Array]:
    """A fit's calibration, which gives way to the earlier one if the fit is of little strength."""
    old = kept**2 * earlier.is_counted / (1 + (strength / CALIBRATED) ** 2)
    return scale * (earlier.scale / scale) ** float(old.mean()), odds + old * (earlier.odds - odds)


def release_own_strength(rows: Rows, accountant: Accountant) -> float:
    """A lower bound on this fit's, before a table is encoded. A lucky count must not make a few
    rows replace a good encoding with one of noise.
    """
    count = float(accountant.release("count", rows.count(), 1.0, OWN_SHARE))
    noise = accountant.scale(1.0, OWN_SHARE)
    return max(count - 3 * noise, noise) * accountant.mu


def release_strength(
    rows: Rows,
    sums: RowSums,
    accountant: Accountant,
    earlier: Earlier,
    people: float,
    signal: float,
    is_binary: bool,
) -> Array:
    """The earlier model's in each class, as far as today's rows, of this `signal`, bear it out."""
    w = np.pad(earlier.coef, ((0, 0), (0, 1)))
    w = constant(w / (np.sqrt(np.sum(w * w, axis=1, keepdims=True)) + 1e-30), rows.like)
    own, fading = people * accountant.mu, 1 + rows.tabular * (signal / CARRIED) ** 2
    strength = np.clip(earlier.strength_with(people) / fading, 0, MOST * own)
    chance, worth = 1 / (2 if rows.multilabel else rows.classes), WORTH * own / min(signal, 1)

    def release_rates(name: str, count: int) -> tuple[Array, Array]:
        """The shares of hits, and their standard deviations."""
        share = float(np.clip((count / own / HIT_NOISE[count > 1]) ** 2, *HIT_SHARES))
        counts = accountant.release(name, sums.hits(w, by_class=count > 1), 1.0, share)
        hits, misses = np.maximum(counts.reshape(2, count), 0) + 1e-9
        return hits / (hits + misses), np.minimum(accountant.scale(1.0, share) / (hits + misses), 9)

    def borne_out(strength: Array, rate: Array, doubt: Array) -> Array:
        """All of it, unless even a lucky rate is too low. Then what the rate itself is worth."""
        gains = np.clip((np.stack([rate, rate + doubt]) - chance) / (1 - chance), 0, 1 - 1e-9)
        likely, most = worth * gains / (1 - gains)
        return np.where(strength > most, likely, strength)

    if is_binary:  # the two classes have one boundary
        rates, noise = release_rates("hits by class", 2)
        return borne_out(strength, rates.mean(), DOUBT * math.hypot(*noise) / 2)
    rate, noise = release_rates("hits", 1)
    strength = borne_out(strength, rate, DOUBT * noise)
    can_tell = 1 < rows.classes < TELLING * own * math.sqrt(HIT_SHARES[1])
    if can_tell and strength.max() > own / 2:
        rates, noise = release_rates("hits by class", rows.classes)
        strength = borne_out(strength, rates, DOUBT * noise)
    return strength
