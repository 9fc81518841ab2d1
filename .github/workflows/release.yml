# For a tag such as v0.2.0: the static program for x86-64 and ARM, with checksums, and one image for both.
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
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
    runs-on: ${{ matrix.runner }}
    steps:
      - uses: actions/checkout@v4
      - name: Install the Rust that the project is tested with
        run: rustup default "$(sed -n 's/^rust-version = "\(.*\)"/\1/p' Cargo.toml)"
      - run: packaging/build
      - name: The image runs, and has the tag's version
        run: |
          docker build --tag didbot-meter target/dist/didbot-meter
          test "$(docker run --rm didbot-meter --version)" = "didbot-meter ${GITHUB_REF_NAME#v}"
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.runner }}
          path: target/dist/*.tar.gz

  publish:
    needs: build
    runs-on: ubuntu-24.04
    permissions:
      contents: write
      packages: write
    env:
      GH_TOKEN: ${{ github.token }}
    steps:
      - uses: actions/download-artifact@v4
        with:
          merge-multiple: true
      - name: Push the image
        run: |
          image=ghcr.io/${GITHUB_REPOSITORY,,}:${GITHUB_REF_NAME#v}
          docker login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$GH_TOKEN"
          for pair in x86_64:amd64 aarch64:arm64; do
            arch=${pair#*:}
            mkdir "$arch"
            tar -xzf "didbot-meter-${pair%:*}-linux.tar.gz" -C "$arch" --strip-components 1
            docker build --platform "linux/$arch" --tag "$image-$arch" "$arch"
            docker push "$image-$arch"
          done
          docker buildx imagetools create --tag "$image" "$image-amd64" "$image-arm64"
      - name: Publish the archives
        run: |
          sha256sum -- *.tar.gz >SHA256SUMS
          gh release create "$GITHUB_REF_NAME" --repo "$GITHUB_REPOSITORY" --verify-tag \
            --notes "CHANGELOG.md says what is new, and how to upgrade." ./*.tar.gz SHA256SUMS
