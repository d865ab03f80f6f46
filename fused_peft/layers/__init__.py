"""Drop-in replacements for ``nn.Linear``."""
