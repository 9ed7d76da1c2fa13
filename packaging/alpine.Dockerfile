# docker build -f packaging/alpine.Dockerfile --build-arg PG=17 -t postgres-synapse-prune:17-alpine .
ARG PG=18
# The base image's version, where that is more than the major one, as in 19rc1.
ARG BASE=${PG}

FROM rust:1.96-alpine AS rust

FROM postgres:${BASE}-alpine AS build
ENV RUSTUP_HOME=/usr/local/rustup CARGO_HOME=/usr/local/cargo PATH=/usr/local/cargo/bin:$PATH
COPY --from=rust /usr/local/rustup /usr/local/rustup
COPY --from=rust /usr/local/cargo /usr/local/cargo
# The server's headers include those of ICU, Kerberos and OpenSSL.
RUN apk add --no-cache bash build-base clang clang-dev coreutils findutils flock icu-dev krb5-dev openssl-dev tar
WORKDIR /source
COPY . .
RUN scripts/package /dist && mkdir /files && tar --extract --file /dist/*.tar.gz --strip-components 1 --directory /files

# --target packages --output dist: the tarball.
FROM scratch AS packages
COPY --from=build /dist/ /

# The default: the official image, with the extension installed and preloaded.
FROM postgres:${BASE}-alpine AS server
RUN apk add --no-cache libgcc
COPY --from=build /files/lib/ /usr/local/lib/postgresql/
COPY --from=build /files/share/extension/ /usr/local/share/postgresql/extension/
COPY --from=build /files/doc/ /usr/local/share/doc/synapse_prune/
COPY packaging/postgres-with-preload /opt/synapse_prune/bin/postgres
ENV PATH=/opt/synapse_prune/bin:$PATH
