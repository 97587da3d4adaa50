"""Audits of whole fits. `python -m benchmarks --only oracle-fits` prints their bounds."""

import pytest

from tests.testing.whole_fits import FITS
from tests.testing.worst_case import noise_times


@pytest.mark.thorough
@pytest.mark.parametrize("name", FITS)
def test_a_fit_keeps_its_claim_and_with_a_quarter_of_its_noise_is_convicted(name):
    fit = FITS[name]()
    claim, found = fit.claim(), fit.audit(confidence=0.999)
    assert found.epsilon <= claim.epsilon
    assert found.mu <= claim.mu
    with noise_times(0.25):
        assert fit.audit().mu > claim.mu
