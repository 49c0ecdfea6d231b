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
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: actions/setup-python@v7
        with:
          # The last is the default. MaxText needs 3.12.
          python-version: |
            3.12
            3.11
      - name: Install micromamba, for the tests on torch 2.6
        uses: mamba-org/setup-micromamba@v3
        with:
          init-shell: none
      - name: Allow user namespaces, for vet's sandbox
        run: sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
      - run: .ci/run
