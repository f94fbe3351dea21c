# Not yet run on GitHub.
name: test
on: [push, pull_request]
permissions:
  contents: read

jobs:
  everything:
    runs-on: ubuntu-latest
    timeout-minutes: 75
    env:
      PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v2
      - run: .ci/run

  # The template's own tests fork and signal as only Linux does; a generated project's do not.
  generated-project:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, macos-latest, windows-latest]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: pip install cookiecutter
      - run: cookiecutter . --no-input --output-dir build
      - shell: bash
        working-directory: build/my_experiment
        run: |
          pip install -e ".[dev,rl]"
          python runs.py doctor device=cpu
          python train.py -m seed=0,1 epochs=2 device=cpu
          python eval.py latest
          pytest
