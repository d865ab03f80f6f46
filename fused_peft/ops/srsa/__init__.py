"""SRSA's ops, plans and torch backend."""
