"""The subjects: each has its definition in float64, its tolerance, and its properties."""

from refimpl.testing.subjects import encoder
from refimpl.testing.subjects.accounting import CALIBRATION, EPSILON, SAMPLED_EPSILON
from refimpl.testing.subjects.clipping import CLIP_ROWS, GRADIENT_SUM
from refimpl.testing.subjects.discrete import EXPONENTIAL, INTEGER_LAPLACE, INTEGER_NOISE
from refimpl.testing.subjects.low_bits import LOW_BITS
from refimpl.testing.subjects.noise import LAPLACE_NOISE, NOISE
from refimpl.testing.subjects.noise_layer import NOISE_LAYER
from refimpl.testing.subjects.project_psd import PROJECT_PSD
from refimpl.testing.subjects.removal import CERTIFICATE_NOISE, REMOVAL, SOFTMAX_REMOVAL
from refimpl.testing.subjects.sampler import SAMPLER
from refimpl.testing.subjects.sanitizer import SANITIZERS

SUBJECTS = {
    "clip_rows": CLIP_ROWS,
    "project_psd": PROJECT_PSD,
    "epsilon": EPSILON,
    "sampled_epsilon": SAMPLED_EPSILON,
    "calibration": CALIBRATION,
    "sampler": SAMPLER,
    "noise": NOISE,
    "laplace": LAPLACE_NOISE,
    "low_bits": LOW_BITS,
    "integer_noise": INTEGER_NOISE,
    "integer_laplace": INTEGER_LAPLACE,
    "exponential": EXPONENTIAL,
    "clipped_gradient_sum": GRADIENT_SUM,
    **SANITIZERS,
    "removal": REMOVAL,
    "softmax_removal": SOFTMAX_REMOVAL,
    "certificate_noise": CERTIFICATE_NOISE,
    "encoder": encoder.SUBJECT,
    "noise_layer": NOISE_LAYER,
}
