name: nightly

on:
  schedule:
    - cron: "17 3 * * *"
  workflow_dispatch:
    inputs:
      gpu:
        description: Also run on a self-hosted runner with two GPUs
        type: boolean
        default: false

permissions:
  contents: read

concurrency: nightly

jobs:
  plan:
    runs-on: ubuntu-latest
    outputs:
      jobs: ${{ steps.plan.outputs.jobs }}
      gpu-parts: ${{ steps.plan.outputs.gpu-parts }}
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: actions/setup-python@v7
        with:
          python-version: "3.11"
      - run: pip install .
      - id: plan
        run: python tools/nightly_jobs.py >> "$GITHUB_OUTPUT"

  run:
    needs: plan
    runs-on: ubuntu-latest
    timeout-minutes: 180
    strategy:
      fail-fast: false
      matrix:
        include: ${{ fromJSON(needs.plan.outputs.jobs) }}
    env:
      PART: ${{ matrix.part }}
      SHARD: ${{ matrix.shard }}
      NAME: cpu-${{ strategy.job-index }}
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: actions/setup-python@v7
        with:
          # The last is the default. MaxText and recent JAX need 3.12.
          python-version: |
            3.12
            3.11
      - name: Use torch's CPU releases
        # The setting would also send the request for a nightly torch to the index of releases.
        if: matrix.part != 'torch'
        run: echo UV_TORCH_BACKEND=cpu >> "$GITHUB_ENV"
      - run: pip install nox
      - run: nox -s nightly -- "$PART" --shard "$SHARD" --json "results/$NAME.json" --summary "$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v7
        if: ${{ !cancelled() }}
        with:
          name: results-${{ env.NAME }}
          path: results

  runner-on-newest-torch:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: actions/setup-python@v7
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v3
        with:
          init-shell: none
      - run: pip install nox
      - run: sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0 # for vet's sandbox
      - run: nox -s "torches(newest)"

  tests-on-newest-dependencies:
    runs-on: ubuntu-latest
    timeout-minutes: 90
    env:
      PIP_FIND_LINKS: https://download.pytorch.org/whl/cpu/torch/
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: actions/setup-python@v7
        with:
          python-version: |
            3.12
            3.11
      - run: pip install nox
      - run: nox -s lock
      - run: git diff constraints.txt
      - run: sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0 # for vet's sandbox
      - run: nox -s lint tests slow

  sweeps:
    runs-on: ubuntu-latest
    timeout-minutes: 180
    env:
      PIP_FIND_LINKS: https://download.pytorch.org/whl/cpu/torch/
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: actions/setup-python@v7
        with:
          python-version: |
            3.12
            3.11
      - run: pip install nox
      - run: nox -s sweeps

  gpu:
    needs: plan
    if: inputs.gpu || vars.NIGHTLY_GPU == 'true'
    runs-on: [self-hosted, linux]
    timeout-minutes: 180
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: actions/setup-python@v7
        with:
          python-version: "3.11"
      - run: pip install nox
      - env:
          PARTS: ${{ join(fromJSON(needs.plan.outputs.gpu-parts), ' ') }}
        run: |
          read -ra parts <<< "$PARTS"
          nox -s nightly -- "${parts[@]}" --backend nccl --json results/gpu.json --summary "$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v7
        if: ${{ !cancelled() }}
        with:
          name: results-gpu
          path: results

  report:
    needs: [run, gpu]
    if: ${{ !cancelled() }}
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: actions/setup-python@v7
        with:
          python-version: "3.11"
      - uses: actions/download-artifact@v8
        with:
          pattern: results-*
          merge-multiple: true
          path: results
      - run: pip install .
      - run: distrepro report results/*.json --format markdown >> "$GITHUB_STEP_SUMMARY"
      - run: distrepro report results/*.json --format html --output site/index.html
      - uses: actions/upload-pages-artifact@v5
        with:
          path: site

  publish:
    needs: report
    if: ${{ !cancelled() && needs.report.result == 'success' }}
    runs-on: ubuntu-latest
    permissions:
      pages: write
      id-token: write
    environment:
      name: github-pages
      url: ${{ steps.deploy.outputs.page_url }}
    steps:
      - id: deploy
        uses: actions/deploy-pages@v5
