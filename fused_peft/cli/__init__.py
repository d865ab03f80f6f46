"""The `fused-peft` command."""

from fused_peft.cli.main import main

__all__ = ["main"]
