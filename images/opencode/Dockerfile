# UNTESTED. Adds OpenCode, which is one program and needs glibc.
ARG PYTHON
ARG BASE

# The host's index and certificates are used in this stage alone, which is removed by its label.
FROM ${PYTHON} AS fetch
LABEL agentnode.stage={stage}
USER root
COPY . /recipe
# Its package `opencode-ai` only chooses among those that hold the program, one for each processor.
RUN package=opencode-linux-$(uname -m | sed 's/x86_64/x64/; s/aarch64/arm64/') \
    && sh /recipe/fetch.sh --node /node "$package@1.18.18" \
    && install -m 755 "/node/lib/node_modules/$package/bin/opencode" /opencode

FROM ${BASE}
COPY --from=fetch /opencode /usr/local/bin/opencode
