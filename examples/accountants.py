"""Check the ε of Opacus and of dp-accounting: `python examples/accountants.py`."""

import dp_accounting
from opacus.accountants import create_accountant

from refimpl.testing import check


def _opacus(kind: str, noise_multiplier: float, steps: int, delta: float) -> float:
    accountant = create_accountant(kind)
    accountant.history = [(noise_multiplier, 1.0, steps)]  # a sampling rate of 1
    return accountant.get_epsilon(delta)


def opacus_rdp(noise_multiplier: float, steps: int, delta: float) -> float:
    return _opacus("rdp", noise_multiplier, steps, delta)


def opacus_prv(noise_multiplier: float, steps: int, delta: float) -> float:
    return _opacus("prv", noise_multiplier, steps, delta)


def dp_accounting_rdp(noise_multiplier: float, steps: int, delta: float) -> float:
    event = dp_accounting.GaussianDpEvent(noise_multiplier)
    return dp_accounting.rdp.RdpAccountant().compose(event, steps).get_epsilon(delta)


def dp_accounting_pld(noise_multiplier: float, steps: int, delta: float) -> float:
    event = dp_accounting.GaussianDpEvent(noise_multiplier)
    accountant = dp_accounting.pld.PLDAccountant(value_discretization_interval=1e-2)
    return accountant.compose(event, steps).get_epsilon(delta)


def dp_accounting_gaussian(noise_multiplier: float, steps: int, delta: float) -> float:
    return dp_accounting.get_epsilon_gaussian(noise_multiplier / steps**0.5, delta)


ACCOUNTANTS = [opacus_rdp, opacus_prv, dp_accounting_rdp, dp_accounting_pld, dp_accounting_gaussian]

if __name__ == "__main__":
    for accountant in ACCOUNTANTS:
        print(accountant.__name__, check("epsilon", accountant, examples=20), end="\n\n")
