"""Finds targets, heads, towers and fusable blocks. Never modifies a model."""
