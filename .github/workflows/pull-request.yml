name: pull request

on:
  pull_request:
  push:
    branches: [main]

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

env:
  # The CPU build of torch, for pip and for the environments that distrepro builds.
  PIP_FIND_LINKS: https://download.pytorch.org/whl/cpu/torch/

jobs:
  ci:
    runs-on: ubuntu-latest
    timeout-minutes: 40
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          # The last is the default. MaxText needs 3.12.
          python-version: |
            3.12
            3.11
      - run: .ci/run
