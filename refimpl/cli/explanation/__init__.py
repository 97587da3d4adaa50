"""A saved file's guarantee in plain words: one file for each kind of guarantee."""
