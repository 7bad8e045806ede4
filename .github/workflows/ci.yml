# Each job calls a script in ci/, so that a failure can be repeated on any machine. See docs/building.md.
name: CI

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  # A hosted runner has no nvcc, so this job and the next also cover the CPU-only build.
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: ./.github/actions/toolchain
      - run: ci/test

  engines:
    runs-on: ubuntu-24.04
    timeout-minutes: 150
    steps:
      - uses: actions/checkout@v4
      - uses: ./.github/actions/toolchain
      - run: ci/test tests/cli/test_info.py # builds and installs into .venv
      - run: ci/engines
      - run: ci/test-install

  matrix:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        cuda: ["12.6", "12.9", "13.0", "13.5"]
    steps:
      - uses: actions/checkout@v4
      - uses: ./.github/actions/toolchain
      - run: ci/matrix ${{ matrix.cuda }}

  wheels:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: ./.github/actions/toolchain
      - run: ci/wheels
      - uses: actions/upload-artifact@v4
        with:
          name: wheelhouse
          path: wheelhouse
          if-no-files-found: error

  test-wheel:
    needs: wheels
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        python: [cp310, cp311, cp312, cp313, cp314]
        torch: ["2.10.0", "2.13.0"]
    steps:
      - uses: actions/checkout@v4
      - uses: ./.github/actions/toolchain
      - uses: actions/download-artifact@v4
        with:
          name: wheelhouse
          path: wheelhouse
      - run: ci/test-wheel wheelhouse/*-${{ matrix.python }}-*.whl
        env:
          TORCH: ${{ matrix.torch }}

  aarch64:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: ./.github/actions/toolchain
      - run: ci/test-aarch64
      - run: ARCH=aarch64 ci/wheels
      - run: ci/test-aarch64 wheelhouse/*-cp314-*.whl
      - uses: actions/upload-artifact@v4
        with:
          name: wheelhouse-aarch64
          path: wheelhouse/*.whl
          if-no-files-found: error

  # Needs a driver, nvcc and compute-sanitizer on the runner. Without the variable, the job would wait for a
  # runner that may not exist. Pull requests do not start it: they could bring anyone's code.
  gpu:
    if: vars.GPU_RUNNER == 'true' && github.event_name != 'pull_request'
    runs-on: [self-hosted, linux, gpu]
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - run: nvidia-smi
      - run: ci/test
      - run: ci/sanitize
