"""Replacing a vector by a public codeword, under a pure ε."""
