"""Whole models: finding the layers to adapt, adapting, merging, saving and loading."""
