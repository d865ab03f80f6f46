"""ORFLEX's token side and weight side."""
