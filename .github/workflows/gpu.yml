name: GPU
# Not on pull requests: a self-hosted runner would run a stranger's code.
on:
  push:
    branches: [main]
  workflow_dispatch:

jobs:
  gpu:
    # Needs an Ampere or newer GPU, and the CUDA toolkit's nvcc and compute-sanitizer on PATH.
    runs-on: [self-hosted, linux, gpu]
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - run: make .venv/dev.installed
      - run: make gpu PYTHON=.venv/bin/python
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: gpu-results
          path: runs/gpu
