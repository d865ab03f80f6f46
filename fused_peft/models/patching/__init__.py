"""Every change to a module, each with its inverse."""
