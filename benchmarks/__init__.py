"""Speed and accuracy benchmarks; run them from the checkout with ``python -m``."""
