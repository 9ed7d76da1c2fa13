name: Release
on:
  push:
    tags: ["v*"]
permissions:
  contents: read

jobs:
  test:
    uses: ./.github/workflows/ci.yml

  version:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
      - name: The tag names the extension's version
        run: grep -Fx "default_version = '${GITHUB_REF_NAME#v}'" synapse_prune.control

  build:
    needs: [test, version]
    strategy:
      fail-fast: false
      matrix:
        pg: [14, 15, 16, 17, 18, 19]
        os: [bookworm, trixie, alpine]
        arch: [amd64, arm64]
    runs-on: ${{ matrix.arch == 'arm64' && 'ubuntu-24.04-arm' || 'ubuntu-24.04' }}
    permissions:
      contents: read
      packages: write
    env:
      RECIPE: packaging/${{ matrix.os == 'alpine' && 'alpine' || 'debian' }}.Dockerfile
      PG: ${{ matrix.pg }}
      DEBIAN: ${{ matrix.os }}
      ARCH: ${{ matrix.arch }}
    steps:
      - uses: actions/checkout@v4
      - uses: docker/login-action@v3
        with:
          registry: ghcr.io
          username: ${{ github.actor }}
          password: ${{ github.token }}
      - name: Build, try and push
        run: |
          build() { docker build --file "$RECIPE" --build-arg PG --build-arg DEBIAN "$@" .; }
          image=ghcr.io/${GITHUB_REPOSITORY,,} tag=${GITHUB_REF_NAME#v}-$PG-$DEBIAN-$ARCH
          build --target packages --output dist
          build --tag "$image:$tag"
          packaging/try-image "$image:$tag"
          docker push "$image:$tag"
          if [[ $PG == 18 && $DEBIAN != alpine ]]; then
            build --target cloudnativepg --tag "$image-cloudnativepg:$tag"
            docker push "$image-cloudnativepg:$tag"
          fi
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.pg }}-${{ matrix.os }}-${{ matrix.arch }}
          path: dist

  publish:
    needs: build
    runs-on: ubuntu-24.04
    permissions:
      contents: write
      packages: write
    steps:
      - uses: docker/login-action@v3
        with:
          registry: ghcr.io
          username: ${{ github.actor }}
          password: ${{ github.token }}
      - name: Join the architectures under one tag
        run: |
          join() { docker buildx imagetools create --tag "$1" "$1-amd64" "$1-arm64"; }
          image=ghcr.io/${GITHUB_REPOSITORY,,} version=${GITHUB_REF_NAME#v}
          for flavour in {14..19}-{bookworm,trixie,alpine}; do join "$image:$version-$flavour"; done
          for flavour in 18-{bookworm,trixie}; do join "$image-cloudnativepg:$version-$flavour"; done
      - uses: actions/download-artifact@v4
        with:
          path: dist
          merge-multiple: true
      - name: Draft the release
        working-directory: dist
        env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
        run: |
          sha256sum -- *.deb *.tar.gz >SHA256SUMS
          gh release create "$GITHUB_REF_NAME" --draft --generate-notes -- *
