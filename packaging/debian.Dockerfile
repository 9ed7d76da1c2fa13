# docker build -f packaging/debian.Dockerfile --build-arg PG=17 -t postgres-synapse-prune:17 .
#
# DEBIAN must be the release that your data directory was made on: another C library may sort text differently.
ARG PG=18
# The base image's version, where that is more than the major one, as in 19rc1.
ARG BASE=${PG}
ARG DEBIAN=trixie

FROM rust:1.96-slim-bookworm AS rust

FROM postgres:${BASE}-${DEBIAN} AS build
ARG PG
ENV RUSTUP_HOME=/usr/local/rustup CARGO_HOME=/usr/local/cargo PATH=/usr/local/cargo/bin:$PATH
COPY --from=rust /usr/local/rustup /usr/local/rustup
COPY --from=rust /usr/local/cargo /usr/local/cargo
RUN apt-get update && apt-get install --yes --no-install-recommends \
    ca-certificates clang dpkg-dev gcc libc6-dev libclang-dev "postgresql-server-dev-${PG}"
WORKDIR /source
COPY . .
RUN scripts/package /dist && mkdir /files && tar --extract --file /dist/*.tar.gz --strip-components 1 --directory /files

# --target packages --output dist: the .deb and the tarball.
FROM scratch AS packages
COPY --from=build /dist/ /

# --target cloudnativepg: an image volume for CloudNativePG, with PostgreSQL 18.
FROM scratch AS cloudnativepg
COPY --from=build /files/ /

# The default: the official image, with the extension installed and preloaded.
FROM postgres:${BASE}-${DEBIAN} AS server
RUN --mount=from=build,source=/dist,target=/dist dpkg --install /dist/*.deb
COPY packaging/postgres-with-preload /opt/synapse_prune/bin/postgres
ENV PATH=/opt/synapse_prune/bin:$PATH
