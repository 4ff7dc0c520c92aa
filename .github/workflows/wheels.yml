name: wheels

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
  cancel-in-progress: true

env:
  ORT_DISABLE_TELEMETRY: "1"
  MACOSX_DEPLOYMENT_TARGET: "14.0"

jobs:
  wheel:
    strategy:
      fail-fast: false
      matrix:
        # Ubuntu 22.04 has glibc 2.35, the oldest that MLX runs on.
        os: [ubuntu-22.04, macos-15]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"

      - name: Build the wheel
        run: |
          python -m pip install build wheel
          python -m build --wheel
      - name: Tag it for the glibc that it needs
        if: runner.os == 'Linux'
        run: python -m wheel tags --remove --platform-tag manylinux_2_35_x86_64 dist/*.whl
      - uses: actions/upload-artifact@v4
        with:
          name: wheel-${{ matrix.os }}
          path: dist/*.whl
          if-no-files-found: error

      - name: Install it
        run: |
          python -m pip install "$(echo dist/*.whl)[test]"
          ort-mlx doctor
      - name: Test it on Linux
        if: runner.os == 'Linux'
        run: python -m pytest -q -n auto -m 'not download'
      # The other tests stand in for CUDA's driver, or read /proc.
      - name: Test it on macOS, on the CPU and on Metal
        if: runner.os == 'macOS'
        run: |
          status=0
          ort-mlx doctor --self-test | tee -a "$GITHUB_STEP_SUMMARY" || status=1
          for device in cpu gpu; do
            ONNXRUNTIME_EP_MLX_DEVICE=$device python -m pytest -q -n 2 -m 'not download and not gpu' \
              tests/ops tests/pitfalls tests/test_{conformance,control_flow,fusion,metal}.py || status=1
          done
          exit "$status"
        shell: bash
