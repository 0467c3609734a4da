# A tag such as v0.2.0 becomes a draft release, with an archive and a wheel for each platform.
name: release
on:
  push:
    tags: ["v*"]
permissions:
  contents: read

jobs:
  build:
    strategy:
      matrix:
        include:
          - { runner: ubuntu-24.04, triple: x86_64-unknown-linux-gnu }
          - { runner: ubuntu-24.04-arm, triple: aarch64-unknown-linux-gnu }
          - { runner: macos-15, triple: aarch64-apple-darwin }
          - { runner: macos-15-intel, triple: x86_64-apple-darwin }
    runs-on: ${{ matrix.runner }}
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - name: The tag is the crate's version
        run: grep -Fx "version = \"${GITHUB_REF_NAME#v}\"" Cargo.toml
      - run: rustup default 1.95.0
      - run: scripts/dist.sh "$TRIPLE"
        env:
          TRIPLE: ${{ matrix.triple }}
      - name: The wheel installs, and its binary runs
        run: |
          python3 -m venv "$RUNNER_TEMP/new"
          "$RUNNER_TEMP/new/bin/pip" install --no-index target/dist/*.whl
          "$RUNNER_TEMP/new/bin/python" -m agentnode_sandbox --version
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.triple }}
          path: target/dist/agentnode*

  publish:
    needs: build
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v5
        with:
          merge-multiple: true
      - run: |
          sha256sum agentnode* >SHA256SUMS
          gh release create "$GITHUB_REF_NAME" --repo "$GITHUB_REPOSITORY" --draft --verify-tag agentnode* SHA256SUMS
        env:
          GH_TOKEN: ${{ github.token }}
