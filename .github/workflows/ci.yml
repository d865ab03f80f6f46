name: CI
on: [push, pull_request]

jobs:
  cpu:
    runs-on: ubuntu-latest
    timeout-minutes: 40
    # For nvcc: the tests build the CUDA extension without a GPU.
    container: nvidia/cuda:13.0.1-devel-ubuntu24.04
    steps:
      - run: apt-get update && apt-get install -y git python3-dev python3-venv
      - uses: actions/checkout@v4
      - run: bash .ci/run
