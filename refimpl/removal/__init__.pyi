from .audit import Lookup
from .certificate import Certificate, VerificationError
from .estimator import RemovableClassifier
from .signatures import keygen

__all__ = [
    "Certificate",
    "Lookup",
    "RemovableClassifier",
    "VerificationError",
    "keygen",
]
