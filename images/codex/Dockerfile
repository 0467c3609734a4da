# Adds Codex, which is static and needs only a shell.
ARG PYTHON
ARG BASE

# The host's index and certificates are used in this stage alone, which is removed by its label.
FROM ${PYTHON} AS fetch
LABEL agentnode.stage={stage}
USER root
COPY . /recipe
RUN sh /recipe/fetch.sh

FROM ${BASE}
# It finds its helper programs beside itself.
COPY --from=fetch /fetched/codex_cli_bin /opt/codex
ENV PATH=/opt/codex/bin:${PATH}
