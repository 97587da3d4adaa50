from .budget import Budget
from .charges import BudgetExceededError, Charge
from .gaussian import calibrate_mu, gaussian_delta, gaussian_epsilon
from .sampled import calibrate_noise, sampled_epsilon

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
