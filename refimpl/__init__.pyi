from . import accounting as accounting
from . import dp_transfer as dp_transfer
from .accounting import Budget, BudgetExceededError
from .accounting.charges import PrivacyLeakWarning
from .algorithms.descent_to_delete import ConvergenceError
from .dispatch import show_backends, use_backend
from .embedding import Embedder
from .encoder import CodebookNoise, NoiseLayer, PrivacyEncoder, Shares
from .explanation import explain
from .io.onnx import export_onnx
from .io.saved import load
from .io.text_codebook import TextCodebook
from .io.text_files import read_sent, write_sent
from .mechanisms import (
    NoiseKey,
    Sanitizer,
    clip,
    clip_rows,
    clipped_sum,
    noisy,
    poisson_batches,
    project_psd,
)
from .removal import (
    Certificate,
    Exposure,
    Lookup,
    RemovableClassifier,
    VerificationError,
    keygen,
)
from .training import (
    Estimate,
    PrivateClassifier,
    PrivateRegressor,
    PrivateScore,
    RegressionScore,
    WithNames,
)

__version__: str

__all__ = [
    "Budget",
    "BudgetExceededError",
    "Certificate",
    "CodebookNoise",
    "ConvergenceError",
    "Embedder",
    "Estimate",
    "Exposure",
    "Lookup",
    "NoiseKey",
    "NoiseLayer",
    "PrivacyEncoder",
    "PrivacyLeakWarning",
    "PrivateClassifier",
    "PrivateRegressor",
    "PrivateScore",
    "RegressionScore",
    "RemovableClassifier",
    "Sanitizer",
    "Shares",
    "TextCodebook",
    "VerificationError",
    "WithNames",
    "clip",
    "clip_rows",
    "clipped_sum",
    "explain",
    "export_onnx",
    "keygen",
    "load",
    "noisy",
    "poisson_batches",
    "project_psd",
    "read_sent",
    "show_backends",
    "use_backend",
    "write_sent",
]
