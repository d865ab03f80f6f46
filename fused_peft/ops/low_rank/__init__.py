"""The low-rank path that ORFLEX, LoRA and the gated MLP share."""
