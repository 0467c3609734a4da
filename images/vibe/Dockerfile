# Adds Mistral Vibe, with a Python of its own. It needs glibc.
ARG PYTHON
ARG BASE

# The host's index and certificates are used in this stage alone, which is removed by its label.
FROM ${PYTHON} AS fetch
LABEL agentnode.stage={stage}
USER root
COPY . /recipe
RUN sh /recipe/fetch.sh --python /opt/vibe vibe vibe-app-server

FROM ${BASE}
COPY --from=fetch /opt/vibe /opt/vibe
ENV PATH=/opt/vibe/exported:${PATH}
