# Each Linux job is a script in .ci/, which installs what it needs and also runs on your own machine.
name: CI

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:
    inputs:
      gpu:
        description: Also run on a self-hosted runner with an NVIDIA GPU
        type: boolean
        default: false

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.event_name }}-${{ github.ref }}
  cancel-in-progress: true

env:
  ORT_DISABLE_TELEMETRY: "1"

jobs:
  linux:
    name: ${{ matrix.job }}
    runs-on: ubuntu-latest
    timeout-minutes: 35
    # The scripts are written for root on Debian 12, and the Ray job makes a network namespace.
    container:
      image: python:3.11-bookworm
      options: --cap-add SYS_ADMIN --cap-add NET_ADMIN --security-opt apparmor=unconfined --shm-size 2g
    strategy:
      fail-fast: false
      matrix:
        job: [cuda, directml, install, libraries, lint, models, openvino, qnn, ray, readme, report, service, versions, webgpu]
    steps:
      - uses: actions/checkout@v5
      - run: git config --global --add safe.directory '*'
      - if: matrix.job == 'directml' || matrix.job == 'webgpu'
        uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - run: bash ".ci/${{ matrix.job }}"

  default-tests:
    name: Default tests on ${{ matrix.os }}
    runs-on: ${{ matrix.os }}
    timeout-minutes: 20
    strategy:
      fail-fast: false
      matrix:
        os: [windows-latest, macos-latest]
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: pip install -e ".[cpu,test]"
      - run: pytest -n auto

  gpu:
    if: github.event_name == 'workflow_dispatch' && inputs.gpu
    runs-on: [self-hosted, linux, gpu]
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v5
      - run: bash benchmarks/cuda.sh
