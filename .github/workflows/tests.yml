# Runs the README's tests on the hardware that .ci/run can only imitate.
name: tests

on:
  push:
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    name: ${{ matrix.name }}
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        include:
          - { name: x86 Linux, runner: ubuntu-24.04, simd: avx2, features: "" }
          - { name: Arm Linux, runner: ubuntu-24.04-arm, simd: neon, features: "" }
          - { name: Apple silicon, runner: macos-15, simd: neon, features: metal }
    env:
      # A CPU without this instruction set is then an error, and not a test of scalar code.
      CANDLE_ROPE_SIMD: ${{ matrix.simd }}
      FEATURES: ${{ matrix.features }}
    steps:
      - uses: actions/checkout@v4
      - run: rustup toolchain install stable --profile minimal && rustup default stable

      # The tests would fail too, but with an index out of bounds from inside Candle.
      - name: Require a Metal device
        if: matrix.features == 'metal'
        run: |
          cat >"$RUNNER_TEMP/device.swift" <<'SWIFT'
          import Foundation
          import Metal
          guard let device = MTLCopyAllDevices().first else {
            print("::error::This runner has no Metal device, so the Metal back end was not tested.")
            exit(1)
          }
          print("::notice::The Metal tests run on \(device.name).")
          SWIFT
          swift "$RUNNER_TEMP/device.swift"

      - run: cargo test --locked --no-fail-fast --features "$FEATURES"

      - name: Run the tests that need Candle's own Metal kernels
        if: matrix.features == 'metal'
        run: cargo test --locked --features metal --test rotation -- --ignored gradients
