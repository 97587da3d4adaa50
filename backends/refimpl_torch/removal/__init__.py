"""Certified removal from the last layers of a torch model."""
