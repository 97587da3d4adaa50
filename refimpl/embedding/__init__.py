"""Turning texts and images into vectors, with a public model."""

from refimpl.embedding.embedder import DEFAULT_EMBEDDER, Embedder, Record, checked_record, name_of
from refimpl.embedding.models import loading
from refimpl.embedding.texts import checked_texts

__all__ = [
    "DEFAULT_EMBEDDER",
    "Embedder",
    "Record",
    "checked_record",
    "checked_texts",
    "loading",
    "name_of",
]
