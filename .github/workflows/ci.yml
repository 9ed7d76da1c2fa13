name: CI
on:
  push:
    branches: [main]
  pull_request:
  workflow_call:
permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0 # the upgrade test builds released commits
      - uses: mamba-org/setup-micromamba@v2
      - uses: actions/cache@v4
        with:
          path: |
            ~/.cache/synapse_prune/target
            ~/.cargo/registry
          key: build-${{ hashFiles('Cargo.lock') }}
      - name: Offer PostgreSQL 19, which neither Ubuntu nor conda-forge has
        run: sudo /usr/share/postgresql-common/pgdg/apt.postgresql.org.sh -y -v 19
      - run: .ci/run
      - run: make smoke PG=15 RELEASE=1
