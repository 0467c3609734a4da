# Adds the OpenHands CLI, with a Python of its own. It needs glibc and bash.
ARG PYTHON
ARG BASE

# The host's index and certificates are used in this stage alone, which is removed by its label.
FROM ${PYTHON} AS fetch
LABEL agentnode.stage={stage}
USER root
COPY . /recipe
RUN sh /recipe/fetch.sh --python /opt/openhands openhands

FROM ${BASE}
COPY --from=fetch /opt/openhands /opt/openhands
ENV PATH=/opt/openhands/exported:${PATH}
