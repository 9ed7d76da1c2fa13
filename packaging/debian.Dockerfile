# packaging/build-folder runs this. For an image instead:
#   docker build -f packaging/debian.Dockerfile --build-arg PG=17 -t postgres-synapse-prune:17 .
#
# DEBIAN must be the release that your data directory was made on: another C library may sort text differently.
ARG PG=18
# The base image's version, where that is more than the major one, as in 19rc1.
ARG BASE=${PG}
ARG DEBIAN=trixie
ARG IMAGE=postgres:${BASE}-${DEBIAN}

FROM rust:1.96-slim-bookworm AS rust

FROM ${IMAGE} AS build
ENV RUSTUP_HOME=/usr/local/rustup CARGO_HOME=/usr/local/cargo PATH=/usr/local/cargo/bin:$PATH
COPY --from=rust /usr/local/rustup /usr/local/rustup
COPY --from=rust /usr/local/cargo /usr/local/cargo
# The server's headers include those of ICU.
RUN apt-get update && apt-get install --yes --no-install-recommends \
    ca-certificates clang dpkg-dev gcc libc6-dev libclang-dev libicu-dev "postgresql-server-dev-${PG_MAJOR}"
WORKDIR /source
COPY . .
RUN scripts/package /dist && mkdir /files && tar --extract --file /dist/*.tar.gz --strip-components 1 --directory /files

# The build fails if the library needs anything that the unchanged image lacks.
FROM ${IMAGE} AS checked
COPY --from=build /dist/ /dist/
COPY --from=build /files/ /files/
USER postgres
RUN initdb --no-sync --no-locale --auth reject /tmp/data >/dev/null && \
    postgres --single -D /tmp/data -c shared_preload_libraries=/files/lib/synapse_prune postgres </dev/null && \
    rm -r /tmp/data

# --target packages --output dist: the .deb and the tarball.
FROM scratch AS packages
COPY --from=checked /dist/ /

# --target cloudnativepg: an image volume for CloudNativePG, with PostgreSQL 18.
FROM scratch AS cloudnativepg
COPY --from=checked /files/ /

# The default: the official image, with the extension installed and preloaded.
FROM ${IMAGE} AS server
RUN --mount=from=checked,source=/dist,target=/dist dpkg --install /dist/*.deb
COPY packaging/postgres-with-preload /opt/synapse_prune/bin/postgres
ENV PATH=/opt/synapse_prune/bin:$PATH
