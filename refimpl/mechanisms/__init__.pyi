from .clipping import clip, clip_rows, clipped_sum
from .keys import NoiseKey
from .noise import noisy
from .sampling import poisson_batches
from .sanitizer import Sanitizer, project_psd

__all__ = [
    "NoiseKey",
    "Sanitizer",
    "clip",
    "clip_rows",
    "clipped_sum",
    "noisy",
    "poisson_batches",
    "project_psd",
]
