# Builds each system's archive and wheel and the Debian package,
# and drafts a release for a tag such as v0.1.0.
# This has not been run yet, and nightload has never been built on macOS or Windows.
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

jobs:
  build:
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        include:
          # On Linux the system's OpenSSL is used, so that it gets the system's security updates.
          - { system: linux-x86_64, runner: ubuntu-22.04, features: "" }
          - { system: linux-aarch64, runner: ubuntu-22.04-arm, features: "" }
          - { system: macos-aarch64, runner: macos-latest, features: vendored-openssl }
          - { system: windows-x86_64, runner: windows-latest, features: vendored-openssl }
    env:
      FEATURES: ${{ matrix.features }}
      SYSTEM: ${{ matrix.system }}
    steps:
      - uses: actions/checkout@v4
      - run: rustup toolchain install 1.100 --profile minimal && rustup default 1.100
      - name: Prefer a Perl that can build OpenSSL to Git's
        if: runner.os == 'Windows'
        run: echo 'OPENSSL_SRC_PERL=C:/Strawberry/perl/bin/perl.exe' >> "$GITHUB_ENV"
      - run: cargo build --release --locked --features "$FEATURES"
      - run: target/release/nightload demo
      - name: Check that the tag is the version
        if: github.ref_type == 'tag'
        run: test "$(target/release/nightload --version)" = "nightload ${GITHUB_REF_NAME#v}"
      - name: Make the archive
        run: |
          name=nightload-$SYSTEM
          mkdir "$name" dist
          cp -r README.md ARCHITECTURE.md CHANGELOG.md LICENSE-* docs examples "$name"
          packaging/notices.sh --features "$FEATURES" > "$name/THIRD-PARTY-LICENSES"
          if [[ $RUNNER_OS == Windows ]]; then
            cp target/release/nightload.exe "$name" && 7z a "dist/$name.zip" "$name"
          else
            cp target/release/nightload "$name" && tar czf "dist/$name.tar.gz" "$name"
          fi
      - if: runner.os == 'Linux'
        run: packaging/deb.sh target/release/nightload dist
      - name: Make the wheel
        # A wheel may depend on no library but the C runtime, so it always contains OpenSSL.
        run: |
          python3 -m venv "$RUNNER_TEMP/python"
          export PATH=$RUNNER_TEMP/python/bin:$RUNNER_TEMP/python/Scripts:$PATH
          pip install --requirement packaging/requirements.txt
          packaging/notices.sh --features vendored-openssl > LICENSE-THIRD-PARTY
          maturin build --release --features vendored-openssl --out dist
          pip install --no-index --find-links dist nightload
          nightload demo
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.system }}
          path: dist

  draft:
    if: github.ref_type == 'tag'
    needs: build
    runs-on: ubuntu-latest
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          merge-multiple: true
      - run: sha256sum nightload* > SHA256SUMS
      - run: gh release create "$GITHUB_REF_NAME" --repo "$GITHUB_REPOSITORY" --draft --generate-notes nightload* SHA256SUMS
        env:
          GH_TOKEN: ${{ github.token }}
