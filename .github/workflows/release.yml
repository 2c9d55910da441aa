# Builds and tests the wheels and the sdist. For a version tag, it also drafts a GitHub release.
name: Release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

defaults:
  run:
    shell: bash

env:
  RUST_VERSION: "1.100"

jobs:
  wheel:
    strategy:
      fail-fast: false
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm, macos-15, macos-15-intel, windows-2025]
        # Free-threaded Python cannot load the abi3 wheel, so it gets a cp314t wheel.
        python: ["3.14", "3.14t"]
    runs-on: ${{ matrix.runner }}
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: actions/setup-python@v7
        with:
          python-version: ${{ matrix.python }}
      - uses: PyO3/maturin-action@v1
        with:
          rust-toolchain: ${{ env.RUST_VERSION }}
          manylinux: "2014"
          args: >-
            --release --locked --out dist
            ${{ matrix.python == '3.14t' && '--interpreter python3.14t' || '' }}
      - name: Run the README's example
        run: |
          python -m pip install dist/*.whl
          python .ci/run_readme_example.py
      - name: Run all Python tests
        if: matrix.python == '3.14'
        run: |
          python -m pip install "$(echo dist/*.whl)[test]"
          python -m pytest
      # These tests need no compiled dependency other than NumPy and SciPy.
      - name: Run the engine tests
        if: matrix.python == '3.14t'
        run: |
          python -m pip install pytest
          python -m pytest tests/integration/test_engine.py
      - uses: actions/upload-artifact@v7
        with:
          name: dist-${{ matrix.runner }}-${{ matrix.python }}
          path: dist
      - uses: actions/setup-python@v7
        if: matrix.python == '3.14'
        with:
          python-version: "3.15"
      - name: Run the README's example with the abi3 wheel on a later Python
        if: matrix.python == '3.14'
        run: |
          python -m pip install dist/*.whl
          python .ci/run_readme_example.py

  sdist:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: actions/setup-python@v7
        with:
          python-version: "3.14"
      - run: rustup toolchain install "$RUST_VERSION" --profile minimal
      - run: rustup default "$RUST_VERSION"
      - run: python -m pip install build
      - run: python -m build --sdist
      - name: Check that the tag matches the package version
        if: github.ref_type == 'tag'
        run: test -f "dist/storm_fast-${GITHUB_REF_NAME#v}.tar.gz"
      - name: Install the sdist and run the README's example
        run: |
          python -m pip install dist/*.tar.gz
          python .ci/run_readme_example.py
      - uses: actions/upload-artifact@v7
        with:
          name: dist-source
          path: dist/*.tar.gz

  check-aarch64:
    runs-on: ubuntu-24.04
    env:
      TARGET_TRIPLE: aarch64-unknown-linux-gnu
      PYO3_NO_PYTHON: "1"
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - run: rustup toolchain install "$RUST_VERSION" --profile minimal --target "$TARGET_TRIPLE"
      - run: rustup default "$RUST_VERSION"
      - run: cargo check --workspace --all-targets --locked --target "$TARGET_TRIPLE"

  release:
    if: github.ref_type == 'tag'
    needs: [wheel, sdist, check-aarch64]
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v8
        with:
          pattern: dist-*
          merge-multiple: true
          path: dist
      - run: gh release create "$GITHUB_REF_NAME" dist/* --draft --verify-tag --generate-notes
        env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
