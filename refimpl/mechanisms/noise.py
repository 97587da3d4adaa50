"""Gaussian noise on floats, with no trace of the input in the result's last bits.

A float x is released as g·round(x/g + Z·s/g). Z is a true Gaussian, and the grid g is the power of
two in (s/2³³, s/2³²]. That is the Gaussian release x + s·Z, post-processed, so it costs the same.
The integer is sampled exactly, and only then meets a float, so every input has the same outputs.

Z comes from Marsaglia and Tsang's ziggurat ("The Ziggurat Method for Generating Random Variables",
2000), with rational corners. A stack of boxes of one area covers the bell f(z) = exp(−z²/2). A
uniform point in a uniform box is kept if it is under the bell, and then its abscissa is Gaussian.

The point's coordinates are real numbers, whose bits are drawn only as they are needed. As in
Kalinin and Pagh (arXiv 2607.06320), floats decide what is further from an edge than their error.
`settle` decides the rare rest, and the tails, in exact arithmetic. It is the definition.

Departure: they invert Φ with `ndtri`. A box needs one product, which is quicker and has an error
that can be bounded by eye. The one thing assumed of floats is that `exp` has 31 correct bits.
"""

import decimal
import math
from collections.abc import Callable
from fractions import Fraction
from functools import cache
from typing import NamedTuple

import numpy as np

from refimpl import checks
from refimpl.dispatch import Array, is_traced, keep_layout, to_host, uncompiled
from refimpl.dispatch.transforms import in_place_of
from refimpl.mechanisms.arguments import Tree, flatten, require_finite, unrounded
from refimpl.mechanisms.keys import NoiseKey, in_each_run, next_secret, require_key

Words = Callable[[int], Array]
"""So many uniform int64s."""

BOXES = 2**12
"""A word's last 12 bits choose the box, and its first 52 begin the abscissa."""
TAIL = 4.3975
"""The lowest box stands for the tails beyond this. With a larger one the stack is too low."""
AT_A_TIME, _BLOCK = 2**15, 2**17
_MARGIN = 2.0**-30
_ERROR = 10 * 2.0**-53  # of s·z, over s times the box's width: 4 for unread bits, 5 for roundings


@uncompiled
def noisy(x: Tree, s: float, key: NoiseKey) -> Tree:
    """Add independent N(0, s²) noise to every entry of `x`; `s=0` adds none.

    If one person moves `x` by at most Δ in L2 norm, over all its leaves, this is a Gaussian
    release with μ = Δ/s. The scale, the structure and the shapes are public. The noise is
    sampled exactly, and the sum is rounded to a grid of about s/2³² and then to the leaf's dtype.

    Under a transform of JAX or torch, each run, iteration and mapped element is a release with
    noise of its own, and a value that is replicated over devices is one release. A NaN or an
    infinity then passes through. The derivative with respect to `x` is the identity.

    Parameters
    ----------
    x
        A finite array of any supported library, or dicts, lists and tuples of them. A sparse
        one comes back dense, with noise on every coordinate: its zeros are private too.
    s
        The noise's standard deviation. It may be traced; a bad value then gives NaN.
    key
        The source of the noise, which this call advances.

    Returns
    -------
    array or tree
        With the structure, shapes, library and devices of `x`.

    Examples
    --------
    >>> import numpy as np, refimpl
    >>> noise = refimpl.noisy({"w": np.zeros(100_000)}, 2.0, refimpl.NoiseKey())
    >>> round(float(noise["w"].std()), 1)
    2.0
    """
    if not is_traced(s):
        s = checks.non_negative("the noise scale s", s)
    elif np.shape(s) != ():
        raise TypeError(f"the noise scale s must be a number, not of shape {tuple(np.shape(s))}")
    require_key(key)
    leaves, rebuild = flatten("x", x, unrounded)
    for name, leaf in leaves.items():
        require_finite(name, leaf)
    if not leaves or (not is_traced(s) and s == 0):
        return rebuild(list(leaves.values()))
    return rebuild(in_each_run(add_noise, list(leaves.values()), s, key))


def add_noise(x: Array, scale: float | Array, key: NoiseKey) -> Array:
    """One eager draw, on the host. A NumPy scale broadcasts."""
    is_one = isinstance(scale, float) or not np.ndim(scale)
    if not (scale if is_one else np.any(scale)):
        return x
    values, words = np.asarray(to_host(x)), _keystream(next_secret(key))
    flat, noised = values.reshape(-1), np.empty(values.size, values.dtype)
    scales = None if is_one else np.broadcast_to(scale, values.shape).reshape(-1)
    with np.errstate(all="ignore"):  # a warning would depend on the input
        for start in range(0, values.size, _BLOCK):
            part = slice(start, start + _BLOCK)
            own = scale if scales is None else scales[part]
            noised[part] = _on_grid(flat[part].astype(np.float64), own, words)
    return in_place_of(noised.reshape(values.shape), x)


def add_symmetric_noise(x: Array, scale: float, key: NoiseKey) -> Array:
    """The symmetric part of `add_noise`, for a matrix or a stack of them."""

    def symmetric(half: Array) -> Array:
        return half + half.mT

    return keep_layout(symmetric, add_noise(x, scale, key) / 2)


def _on_grid(x: Array, scale: float | Array, words: Words) -> Array:
    """A NaN or an infinity passes through, as does x where the scale is 0."""
    if isinstance(scale, np.ndarray) and not (usable := scale > 0).all():
        return np.where(usable, _on_grid(x, np.where(usable, scale, 1.0), words), x + scale)
    grid = np.maximum(np.ldexp(1.0, np.frexp(scale)[1] - 33), math.ulp(0.0))
    cells = x / grid  # exact, but for bits below 2⁻¹⁰⁷⁴ of a cell
    whole = np.trunc(cells)
    cells -= whole
    # Where x/g overflows, the noise is far below the last bit of x.
    vast = np.isnan(cells).nonzero()[0]
    cells[vast] = 0.0
    whole += rounded_gaussian(len(x), scale / grid, words, cells)  # which is never −0
    whole *= grid
    whole[vast] = x[vast]
    return whole


class Ziggurat(NamedTuple):
    """Box j reaches from `floors[j]` to `floors[j + 1]`, and to ± `area` over that height."""

    area: float
    floors: Array
    widths: Array
    """Rounded, and over 2⁶³."""
    inner: Array
    """Nearer to 0 than this, all of a box is under the bell."""


@cache
def ziggurat() -> Ziggurat:
    def reach(height: float) -> float:
        return math.sqrt(max(0.0, -2 * math.log(height)))

    # Multiples of 2⁻⁵², so that each box's height is exact.
    floors = [0.0, math.ceil(math.exp(-TAIL * TAIL / 2) * (1 + _MARGIN) * 2**52) / 2**52]
    area = floors[1] * (TAIL + 2 / TAIL) * (1 + _MARGIN)
    while len(floors) <= BOXES:
        width = max(reach(floors[-1]), 0.01) * (1 + _MARGIN)
        floors.append(floors[-1] + math.floor(area / width * 2**52) / 2**52)
    inner = np.array(list(map(reach, floors[1:]))) * (1 - _MARGIN)
    return Ziggurat(area, np.array(floors), area / np.diff(floors) / 2.0**63, inner)


def cipher_words(generator: np.random.Generator) -> Words:
    """OpenSSL's ChaCha20 is several times as fast as the generator's, which keys it."""
    return _keystream(generator.bytes(32))


def _keystream(secret: bytes) -> Words:
    from cryptography.hazmat.primitives.ciphers import Cipher, algorithms

    stream = Cipher(algorithms.ChaCha20(secret, bytes(16)), None).encryptor()
    return lambda count: np.frombuffer(stream.update(bytes(8 * count)), "<i8")


def settle(word: int, height: int, centre: float, scale: float, words: Words) -> int | None:
    """The integer for the point that two words begin, or None if it is above the bell."""
    box, (shift, stretch) = word % BOXES, map(Fraction, (centre, -scale if word < 0 else scale))
    floor, ceiling, width, inner = _exact_box(box)
    across, up, bits = (~word if word < 0 else word) // BOXES, height % 2**64, 0
    while True:
        near, far = (width * Fraction(across + end, 2 ** (51 + bits)) for end in (0, 1))
        is_under = far < inner
        if not is_under:
            low, high = (
                floor + (ceiling - floor) * (up + end) / 2 ** (64 + bits) for end in (0, 1)
            )
            if box == 0 and (tail := Fraction(TAIL)) <= near and far < width:
                # The overhang, of width d, is stretched over the tail with its areas kept. As
                # d ≥ 2/TAIL, the ceiling times t² stays above the bell.
                d = width - tail
                t_near, t_far = (width - near) / d, (width - far) / d
                near, far = tail + d * (1 / t_near - 1), tail + d * (1 / t_far - 1)
                low, high = low * t_far**2, high * t_near**2
            elif box == 0 and far > TAIL:  # it is not yet known where the point goes
                low, high = Fraction(0), Fraction(1)
            if low > _bell(near, bits)[1]:
                return None
            is_under = high < _bell(far, bits)[0]
        if is_under:
            first, last = (round(shift + stretch * z) for z in (near, far))
            if first == last:
                return first
        more = words(2).view(np.uint64).tolist()
        across, up, bits = across << 64 | more[0], up << 64 | more[1], bits + 64


@cache
def _exact_box(box: int) -> tuple[Fraction, Fraction, Fraction, Fraction]:
    table = ziggurat()
    floor, ceiling = map(Fraction, table.floors[box : box + 2])
    return floor, ceiling, Fraction(table.area) / (ceiling - floor), Fraction(table.inner[box])


def _bell(z: Fraction, bits: int) -> tuple[Fraction, Fraction]:
    """Bounds on f(z), finer with more bits. `decimal` rounds its `exp` correctly."""
    context = decimal.Context(prec=12 + bits // 3, Emin=-100 - 2 * bits, traps=[])
    power = context.divide(-(z.numerator**2), 2 * z.denominator**2)
    below, above = context.exp(context.next_minus(power)), context.exp(context.next_plus(power))
    return Fraction(context.next_minus(below)), Fraction(context.next_plus(above))


def rounded_gaussian(
    count: int,
    scale: float | Array,
    words: Words,
    centre: float | Array = 0.0,
    spare: Words | None = None,
) -> Array:
    """`count` int64s with exactly the distribution of round(centre + scale·Z).

    Scales reach 2⁵⁰, and centres lie between −1 and 1. There is one of each, or one for each entry.
    A near tie takes more bits. If they come from `spare`, an independent source, the other entries'
    Z are the same at every scale.
    """

    def some(values: float | Array, entries: slice | int | list[int]) -> float | Array:
        return values[entries] if isinstance(values, np.ndarray) else values

    found, again = np.empty(count, np.int64), []
    for start in range(0, count, AT_A_TIME):
        part = slice(start, start + AT_A_TIME)
        scales, centres, drawn = some(scale, part), some(centre, part), words(len(found[part]))
        found[part], rejected, in_doubt = _in_floats(drawn, scales, centres, words)
        for i, height in in_doubt.items():
            own = float(some(centres, i)), float(some(scales, i))
            if (value := settle(int(drawn[i]), height, *own, spare or words)) is None:
                rejected.append(i)
            else:
                found[start + i] = value
        again += [start + i for i in rejected]
    if again:
        scales, centres = some(scale, again), some(centre, again)
        found[again] = rounded_gaussian(len(again), scales, words, centres, spare)
    return found


def _in_floats(
    drawn: Array, scale: float | Array, centre: float | Array, words: Words
) -> tuple[Array, list[int], dict[int, int]]:
    """The integers, the places of points above the bell, and the heights of those in doubt."""
    table, boxes = ziggurat(), drawn & (BOXES - 1)
    z = table.widths.take(boxes, mode="clip")
    z *= drawn
    rejected, in_doubt, heights = [], [], {}
    if len(outer := (np.abs(z) >= table.inner.take(boxes, mode="clip")).nonzero()[0]):
        box, height = boxes[outer], words(len(outer))
        floor, ceiling = table.floors[box], table.floors[box + 1]
        y = floor + (ceiling - floor) * (height.view(np.uint64) * 2.0**-64)
        above = (y * np.exp(z[outer] ** 2 / 2) - 1) * (box > 0)
        rejected, in_doubt = outer[above > _MARGIN].tolist(), outer[abs(above) <= _MARGIN].tolist()
        heights = dict(zip(outer.tolist(), height.tolist(), strict=True))

    z *= scale
    z += centre
    nearest = np.rint(z)
    z -= nearest
    error = _ERROR * 2.0**63 * scale
    if len(close := (np.abs(z, out=z) >= 0.5 - _ERROR - error * table.widths[0]).nonzero()[0]):
        error = np.broadcast_to(error, z.shape)[close] * table.widths[boxes[close]]
        in_doubt += close[z[close] >= 0.5 - _ERROR - error].tolist()
    # Any height will do for a point in the inner part of its box.
    return nearest, rejected, {i: heights.get(i, 0) for i in sorted({*in_doubt} - {*rejected})}
