"""A gated MLP with its low-rank paths inside."""
