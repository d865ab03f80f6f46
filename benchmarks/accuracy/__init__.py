"""What the adapters learn, beside peft's methods: `python -m benchmarks.accuracy --help`."""
