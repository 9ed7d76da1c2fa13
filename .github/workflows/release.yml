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
      - name: And so does PGXN's description
        run: jq --exit-status --arg tag "${GITHUB_REF_NAME#v}" '[.version, .provides[].version] | all(. == $tag)' META.json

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
          export BASE=$PG
          [[ $PG != 19 ]] || docker manifest inspect "postgres:19-$DEBIAN" >/dev/null || BASE=19rc1
          build() { docker build --file "$RECIPE" --build-arg PG --build-arg BASE --build-arg DEBIAN "$@" .; }
          image=ghcr.io/${GITHUB_REPOSITORY,,} tag=${GITHUB_REF_NAME#v}-$PG-$DEBIAN-$ARCH
          build --target packages --output dist
          folder=$(mktemp -d) && chmod 755 "$folder"
          tar -xf dist/*.tar.gz --strip-components 1 -C "$folder"
          packaging/try-image "postgres:$BASE-$DEBIAN" "$folder"
          build --tag "$image:$tag"
          packaging/try-image "$image:$tag"
          docker push "$image:$tag"
          if [[ $PG -ge 18 && $DEBIAN != alpine ]]; then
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
      - uses: actions/download-artifact@v4
        with:
          path: dist
          merge-multiple: true
      - name: Join the architectures under one tag, and note its digest
        run: |
          join() {
            docker buildx imagetools create --tag "$1" "$1-amd64" "$1-arm64"
            digest=$(docker buildx imagetools inspect --format '{{json .Manifest}}' "$1" | jq --exit-status --raw-output .digest)
            echo "$1@$digest" >>dist/IMAGES
          }
          image=ghcr.io/${GITHUB_REPOSITORY,,} version=${GITHUB_REF_NAME#v}
          for flavour in {14..19}-{bookworm,trixie,alpine}; do join "$image:$version-$flavour"; done
          for flavour in {18,19}-{bookworm,trixie}; do join "$image-cloudnativepg:$version-$flavour"; done
      - name: Draft the release
        working-directory: dist
        env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
        run: |
          sha256sum -- *.deb *.tar.gz IMAGES >SHA256SUMS
          gh release create "$GITHUB_REF_NAME" --draft --generate-notes -- *
