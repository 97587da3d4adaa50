from .estimator import PrivateClassifier
from .public import WithNames
from .regressor import PrivateRegressor
from .report import Estimate, PrivacyReport, PrivateScore, Release

__all__ = [
    "Estimate",
    "PrivacyReport",
    "PrivateClassifier",
    "PrivateRegressor",
    "PrivateScore",
    "Release",
    "WithNames",
]
