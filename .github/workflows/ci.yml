name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  stages:
    name: ${{ matrix.stage }}
    runs-on: ubuntu-24.04
    # The stages install Debian's packages, and make network namespaces.
    container:
      image: python:3.11-bookworm
      options: --privileged --init
    timeout-minutes: 50
    strategy:
      fail-fast: false
      matrix:
        stage: [
          lint, portable, docs, install, suite, torch, torch-2.14, engines,
          conda, oldest, free-threaded, windows, arm, perfetto
        ]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-node@v4
        with:
          node-version: 20
      - uses: mamba-org/setup-micromamba@v2
        with:
          micromamba-binary-path: /usr/local/bin/micromamba
          init-shell: none
      - run: git config --global --add safe.directory "$PWD"
      - run: .ci/run ${{ matrix.stage }}

  in-process:
    name: In-process tests on ${{ matrix.os }}
    runs-on: ${{ matrix.os }}
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        os: [macos-latest, windows-latest, ubuntu-24.04-arm]
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.13"
      - run: python -m pip install -e . --requirement tests/platforms/requirements.txt tzdata "uvloop; os_name == 'posix'"
      - run: python -m pytest -m "not long" @tests/platforms/in-process.txt
