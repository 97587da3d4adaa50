"""The compiled kernels, under their reference's names. Each takes and returns what that does."""

from refimpl_cpu.compiler import INSTRUCTIONS
from refimpl_cpu.products import integer_gram, integer_product, pair_products, square_norms
from refimpl_cpu.residuals import digits, overconfidence, residuals
from refimpl_cpu.rounding import rescaled, round_rows

__all__ = [
    "INSTRUCTIONS",
    "digits",
    "integer_gram",
    "integer_product",
    "overconfidence",
    "pair_products",
    "rescaled",
    "residuals",
    "round_rows",
    "square_norms",
]
