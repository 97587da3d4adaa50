from .summary import explain, explanation_of

__all__ = ["explain", "explanation_of"]
