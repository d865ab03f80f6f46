"""Functions and constant tables about other libraries. None is imported at import time."""
