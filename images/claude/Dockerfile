# Adds Claude Code, which needs glibc and bash.
ARG PYTHON
ARG BASE

# The host's index and certificates are used in this stage alone, which is removed by its label.
FROM ${PYTHON} AS fetch
LABEL agentnode.stage={stage}
USER root
COPY . /recipe
RUN sh /recipe/fetch.sh

FROM ${BASE}
COPY --from=fetch /fetched/claude_agent_sdk/_bundled/claude /usr/local/bin/claude
