"""The adapter file: reading, writing, saving and loading."""
