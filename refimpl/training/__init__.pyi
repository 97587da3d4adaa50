from .estimator import PrivateClassifier
from .public import WithNames
from .regression_score import RegressionScore
from .regressor import PrivateRegressor
from .report import Estimate, PrivacyReport, PrivateScore, Release

__all__ = [
    "Estimate",
    "PrivacyReport",
    "PrivateClassifier",
    "PrivateRegressor",
    "PrivateScore",
    "RegressionScore",
    "Release",
    "WithNames",
]
