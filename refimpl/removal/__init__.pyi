from .audit import Lookup
from .certificate import Certificate, VerificationError
from .estimator import RemovableClassifier
from .provenance import Exposure
from .signatures import keygen

__all__ = [
    "Certificate",
    "Exposure",
    "Lookup",
    "RemovableClassifier",
    "VerificationError",
    "keygen",
]
