"""refimpl against its own oracle, with the advisory properties required."""

import pytest
from hypothesis import settings

import refimpl
from refimpl.dp_transfer import fc_sanitizer, linear_regression_sanitizer
from refimpl.testing import assert_conforms, reference
from refimpl.testing.subjects import SUBJECTS

OURS = {
    "sanitizer": refimpl.Sanitizer,
    "fc_sanitizer": fc_sanitizer.Sanitizer,
    "linear_regression_sanitizer": linear_regression_sanitizer.Sanitizer,
    "encoder": refimpl.PrivacyEncoder,
    "noise_layer": refimpl.NoiseLayer,
}
# These are handed no arrays, so one run covers every backend.
SCALAR = ["sampled_epsilon", "calibration", "sampler"]
# refimpl has no code to hold to the next three, and `noise` has the property of `low_bits`.
UNUSED = ["laplace", "integer_laplace", "exponential", "low_bits"]
ON_ARRAYS = [subject for subject in SUBJECTS if subject not in (*SCALAR, *UNUSED)]
# These differ little from another subject, so the quick tier takes them in one dtype.
VARIANTS = ["fc_sanitizer", "linear_regression_sanitizer", "certificate_noise", "integer_noise"]
# A backend shares the reference's code for the rest, or is compared with it in another test.
TUNED = ["clip_rows", "project_psd", "encoder"]
BACKENDS = ["array_api_strict cpu", "torch cpu", "jax cpu"]
EXAMPLES = settings.default.max_examples // 2


def conforms(library, subject, dtypes, implementation=None):
    implementation = implementation or OURS.get(subject) or getattr(reference, subject)
    # In the quick tier, that leaves the other libraries the fixed cases alone.
    examples = EXAMPLES if library.name == "numpy" else max(EXAMPLES - 20, 0)
    place = {"backend": library.name, "device": library.device_name}
    for dtype in (name for name in dtypes if name in SUBJECTS[subject].dtypes):
        assert_conforms(
            subject, implementation, dtype=dtype, examples=examples, strict=True, **place
        )


@pytest.mark.parametrize("subject", SCALAR)
def test_refimpls_sampling_conforms(subject):
    assert_conforms(subject, getattr(reference, subject), examples=EXAMPLES, strict=True)


@pytest.mark.thorough(
    library=BACKENDS, subject=[*VARIANTS, "noise", "softmax_removal", "sanitizer", "noise_layer"]
)
@pytest.mark.thorough(library=BACKENDS[1:], subject=SUBJECTS.keys() - TUNED)
@pytest.mark.parametrize("subject", ON_ARRAYS)
def test_refimpl_conforms(library, subject):
    conforms(library, subject, library.floats[:1])


@pytest.mark.thorough(subject=[*VARIANTS, "sanitizer", "noise", "noise_layer"])
@pytest.mark.thorough(library=["torch cpu"], subject=SUBJECTS.keys() - TUNED)
@pytest.mark.thorough(library=["array_api_strict cpu", "jax cpu"])
@pytest.mark.parametrize("subject", ON_ARRAYS)
def test_refimpl_conforms_in_the_other_dtypes(library, subject):
    conforms(library, subject, library.floats[1:])


@pytest.mark.thorough(others=[True])
@pytest.mark.parametrize("others", [False, True], ids=["float32", "the other dtypes"])
def test_the_torch_module_conforms(library, others):
    if library.name != "torch":
        pytest.skip("modules take tensors")
    import refimpl_torch

    dtypes = library.floats[1:] if others else library.floats[:1]
    conforms(library, "encoder", dtypes, refimpl_torch.PrivacyEncoder)
    conforms(library, "noise_layer", dtypes, refimpl_torch.NoiseLayer)
