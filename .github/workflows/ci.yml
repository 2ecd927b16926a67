name: CI
on:
  push:
    branches: [main]
  pull_request:
permissions:
  contents: read
jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 40
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
          cache: pip
          cache-dependency-path: setup.cfg
      # Each entry is named by a digest of its code, so an older cache is always safe to start from.
      - uses: actions/cache@v4
        with:
          path: ~/.cache/numba_rnn
          key: kernels-${{ github.sha }}
          restore-keys: kernels-
      - run: .ci/run
        env:
          PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
