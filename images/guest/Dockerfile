# Compiles the guest on the engine, for hosts that can't build for its platform.
ARG BASE
FROM ${BASE}
COPY src /build/src
WORKDIR /build
RUN rustc @src/guest/rustc-flags src/guest/main.rs -o /guest
RUN rustc @src/guest/rustc-flags src/guest/assembler.rs -o /assembler
