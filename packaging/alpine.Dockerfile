# packaging/build-folder runs this. For an image instead:
#   docker build -f packaging/alpine.Dockerfile --build-arg PG=17 -t postgres-synapse-prune:17-alpine .
ARG PG=18
# The base image's version, where that is more than the major one, as in 19rc1.
ARG BASE=${PG}
ARG IMAGE=postgres:${BASE}-alpine

FROM rust:1.96-alpine AS rust

FROM ${IMAGE} AS build
ENV RUSTUP_HOME=/usr/local/rustup CARGO_HOME=/usr/local/cargo PATH=/usr/local/cargo/bin:$PATH
COPY --from=rust /usr/local/rustup /usr/local/rustup
COPY --from=rust /usr/local/cargo /usr/local/cargo
# The server's headers include those of ICU, Kerberos and OpenSSL.
RUN apk add --no-cache bash build-base clang clang-dev coreutils findutils flock icu-dev krb5-dev openssl-dev tar
WORKDIR /source
COPY . .
RUN scripts/package /dist && mkdir /files && tar --extract --file /dist/*.tar.gz --strip-components 1 --directory /files

# The build fails if the library needs anything that the unchanged image lacks. It needs libgcc, as ICU does.
FROM ${IMAGE} AS checked
COPY --from=build /dist/ /dist/
COPY --from=build /files/ /files/
USER postgres
RUN initdb --no-sync --no-locale --auth reject /tmp/data >/dev/null && \
    postgres --single -D /tmp/data -c shared_preload_libraries=/files/lib/synapse_prune postgres </dev/null && \
    rm -r /tmp/data

# --target packages --output dist: the tarball.
FROM scratch AS packages
COPY --from=checked /dist/ /

# The default: the official image, with the extension installed and preloaded.
FROM ${IMAGE} AS server
COPY --from=checked /files/lib/ /usr/local/lib/postgresql/
COPY --from=checked /files/share/extension/ /usr/local/share/postgresql/extension/
COPY --from=checked /files/doc/ /usr/local/share/doc/synapse_prune/
COPY packaging/postgres-with-preload /opt/synapse_prune/bin/postgres
ENV PATH=/opt/synapse_prune/bin:$PATH
