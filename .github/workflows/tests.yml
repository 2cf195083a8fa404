# Runs the lints, and the README's tests on the systems that .ci/run can only imitate.
name: tests

on:
  push:
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

defaults:
  run:
    shell: bash

jobs:
  lint:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      # Each new clippy has new lints, so this is the version that the code was last held to.
      - run: rustup toolchain install 1.95 --profile minimal --component clippy,rustfmt && rustup default 1.95
      - run: .ci/lint

  test:
    name: ${{ matrix.name }}
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        include:
          - { name: x86 Linux, runner: ubuntu-24.04, rust: stable, simd: avx2, features: "" }
          - { name: Oldest Rust, runner: ubuntu-24.04, rust: "1.94.0", simd: avx2, features: "" }
          - { name: Arm Linux, runner: ubuntu-24.04-arm, rust: stable, simd: neon, features: "" }
          - { name: Windows, runner: windows-2025, rust: stable, simd: avx2, features: "" }
          - { name: Apple silicon, runner: macos-15, rust: stable, simd: neon, features: metal, threads: 1 }
    env:
      # A CPU without this instruction set is then an error, and not a test of scalar code.
      CANDLE_ROPE_SIMD: ${{ matrix.simd }}
      FEATURES: ${{ matrix.features }}
      RUST: ${{ matrix.rust }}
    steps:
      - uses: actions/checkout@v4
      - run: rustup toolchain install "$RUST" --profile minimal --no-self-update && rustup default "$RUST"

      # The tests would fail too, but with an index out of bounds from inside Candle.
      - name: Require a Metal device
        id: metal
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
          if device.supportsFamily(.apple7) {
            let outputs = ProcessInfo.processInfo.environment["GITHUB_OUTPUT"]!
            try "candle_kernels=true\n".write(toFile: outputs, atomically: false, encoding: .utf8)
          } else {
            print("::warning::This GPU is older than Apple7. The gradient tests, which need Candle's own kernels, and the norm that shuffles were not run.")
          }
          SWIFT
          swift "$RUNNER_TEMP/device.swift"

      # Candle's Metal back end races when two threads use one device.
      - if: matrix.threads
        run: echo "RUST_TEST_THREADS=${{ matrix.threads }}" >>"$GITHUB_ENV"

      - run: cargo test --locked --no-fail-fast --features "$FEATURES"

      - name: Run the tests that need Candle's own Metal kernels
        if: steps.metal.outputs.candle_kernels == 'true'
        run: cargo test --locked --features metal --test rotation -- --ignored gradients
