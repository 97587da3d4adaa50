name: CI

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0  # .ci/run installs from a clone of this checkout
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          # The first is for the `newest` stage, and the last is the default.
          python-version: |
            3.15
            3.11
          cache: pip
          cache-dependency-path: constraints.txt
      - run: .ci/run
