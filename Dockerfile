# Both stages are the same Debian release, because the binary links the system's OpenSSL and zlib.
FROM rust:1.95-bookworm AS build
WORKDIR /source
COPY Cargo.toml Cargo.lock ./
COPY src src
RUN --mount=type=cache,target=/usr/local/cargo/registry \
    --mount=type=cache,target=/source/target \
    cargo build --release --locked --bin viewkeeper \
    && cp target/release/viewkeeper /viewkeeper

FROM debian:bookworm-slim
# All that the binary needs, whether or not the base has it: the tests run it with these packages' files alone.
ARG PACKAGES="ca-certificates libc6 libgcc-s1 libssl3 zlib1g"
RUN apt-get update \
    && apt-get install --yes --no-install-recommends $PACKAGES \
    && rm -rf /var/lib/apt/lists/*
COPY LICENSE /usr/share/doc/viewkeeper/LICENSE
COPY --from=build /viewkeeper /usr/local/bin/viewkeeper
# A number, so that the kubelet can check runAsNonRoot.
USER 65532:65532
EXPOSE 3000
ENTRYPOINT ["viewkeeper"]
