from .estimator import PrivateClassifier
from .public import WithNames
from .report import Estimate, PrivacyReport, PrivateScore, Release

__all__ = [
    "Estimate",
    "PrivacyReport",
    "PrivateClassifier",
    "PrivateScore",
    "Release",
    "WithNames",
]
