"""A trick that the backends share: two linear layers in a row are one.

The first block's input is proj_up(z), and the last block's output goes only to proj_down. Folding
those pairs turns two hidden × hidden products a row into hidden × dim ones.
"""

from typing import NamedTuple

from refimpl.encoder.network import Layer, Network


class FoldedEnds(NamedTuple):
    first: Layer
    """From z to the output of the first block's `linear1`."""
    last: Layer
    """From the last block's activations to its share of the output, with proj_down's bias."""


def folding_pays(network: Network, rows: int) -> bool:
    """It costs 2·hidden²·dim once, and saves 2·hidden·(hidden − dim) a row."""
    hidden, dim = network.proj_up.weight.shape
    return bool(network.blocks) and bool(rows * (hidden - dim) > 2 * hidden * dim)


def fold_ends(network: Network) -> FoldedEnds:
    return FoldedEnds(
        _compose(network.blocks[0].linear1, network.proj_up),
        _compose(network.proj_down, network.blocks[-1].linear2),
    )


def _compose(outer: Layer, inner: Layer) -> Layer:
    return Layer(outer.weight @ inner.weight, outer.weight @ inner.bias + outer.bias)
