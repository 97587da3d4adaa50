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
}
# These are handed no arrays, so one run covers every backend.
SCALAR = ["sampled_epsilon", "calibration", "sampler"]
ON_ARRAYS = [subject for subject in SUBJECTS if subject not in SCALAR]
# These spend their time in kernels and mechanisms that other tests run on every backend.
SHARED = [
    "laplace",
    "fc_sanitizer",
    "linear_regression_sanitizer",
    "softmax_removal",
    "certificate_noise",
]


def conforms(library, subject, dtypes, implementation=None):
    implementation = implementation or OURS.get(subject) or getattr(reference, subject)
    for dtype in (name for name in dtypes if name in SUBJECTS[subject].dtypes):
        assert_conforms(
            subject,
            implementation,
            backend=library.name,
            dtype=dtype,
            device=library.device_name,
            examples=settings.default.max_examples // 2,
            strict=True,
        )


@pytest.mark.parametrize("subject", SCALAR)
def test_refimpls_sampling_conforms(subject):
    examples = settings.default.max_examples // 2
    assert_conforms(subject, getattr(reference, subject), examples=examples, strict=True)


@pytest.mark.thorough(library=["array_api_strict cpu", "torch cpu", "jax cpu"], subject=SHARED)
@pytest.mark.parametrize("subject", ON_ARRAYS)
def test_refimpl_conforms(library, subject):
    conforms(library, subject, library.floats[:1])


@pytest.mark.thorough(subject=SHARED)
# NumPy runs the same code in these dtypes.
@pytest.mark.thorough(library=["array_api_strict cpu"], subject=SUBJECTS.keys() - {"clip_rows"})
# JAX would compile everything twice more.
@pytest.mark.thorough(library=["jax cpu"], subject=SUBJECTS.keys() - {"clip_rows"})
@pytest.mark.parametrize("subject", ON_ARRAYS)
def test_refimpl_conforms_in_the_other_dtypes(library, subject):
    conforms(library, subject, library.floats[1:])


def test_the_torch_module_conforms(library):
    if library.name != "torch":
        pytest.skip("modules take tensors")
    import refimpl_torch

    conforms(library, "encoder", library.floats, refimpl_torch.PrivacyEncoder)
