"""Every correct implementation, by subject."""

from refimpl.testing import reference
from tests.testing import encoders, functions, sanitizers

CORRECT = {
    "clip_rows": [functions.clip_by_division, functions.clip_by_squares],
    "project_psd": [functions.psd_by_svd, functions.psd_by_subtraction],
    "epsilon": [
        functions.epsilon_by_root,
        functions.epsilon_by_integral,
        functions.epsilon_by_renyi,
    ],
    "sampled_epsilon": [functions.sampled_by_loss_distribution, functions.sampled_by_ignoring_it],
    "calibration": [functions.calibration_by_renyi],
    "sampler": [functions.sampler_by_coins, functions.sampler_by_sizes],
    "laplace": [functions.laplace_by_difference, reference.laplace],
    "noise": [functions.noise_by_inversion, functions.noise_by_box_muller],
    "low_bits": [functions.snapping],
    "integer_noise": [
        functions.rounded_gaussian,
        functions.discrete_gaussian,
        functions.diffprivlibs_discrete_gaussian,
    ],
    "integer_laplace": [
        functions.rounded_laplace,
        reference.integer_laplace,
        functions.diffprivlibs_geometric,
    ],
    "exponential": [
        functions.exponential_by_inversion,
        reference.exponential,
        functions.diffprivlibs_exponential,
    ],
    "clipped_gradient_sum": [functions.gradients_row_by_row, functions.gradients_in_batches],
    "sanitizer": [sanitizers.Stacked, sanitizers.Counter],
    "fc_sanitizer": [sanitizers.Covariance],
    "linear_regression_sanitizer": [sanitizers.Regression],
    "removal": [functions.removal_by_qr, functions.removal_by_guos_step],
    "softmax_removal": [functions.softmax_descent],
    "certificate_noise": [functions.certificate_by_renyi],
    "encoder": [encoders.OnHost, encoders.Sequential],
    "noise_layer": [functions.Layer],
}
PAIRS = [
    (subject, each) for subject, implementations in CORRECT.items() for each in implementations
]


def home_backend(implementation):
    return "torch" if implementation is encoders.Sequential else "numpy"
