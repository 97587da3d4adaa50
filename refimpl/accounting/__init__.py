"""Accounting for Gaussian releases, sampled or not, and a budget that several fits share."""

from refimpl.accounting.budget import Budget
from refimpl.accounting.charges import BudgetExceededError, Charge
from refimpl.accounting.gaussian import calibrate_mu, gaussian_delta, gaussian_epsilon
from refimpl.accounting.sampled import calibrate_noise, sampled_epsilon

__all__ = [
    "Budget",
    "BudgetExceededError",
    "Charge",
    "calibrate_mu",
    "calibrate_noise",
    "gaussian_delta",
    "gaussian_epsilon",
    "sampled_epsilon",
]
