"""The snapshot of the base model, the adapter state, the manifest and the fingerprints."""
