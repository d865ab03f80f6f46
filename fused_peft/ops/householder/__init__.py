"""The Householder product and its backends."""
