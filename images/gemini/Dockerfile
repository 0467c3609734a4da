# UNTESTED. Adds Gemini CLI, with a Node.js of its own. It needs glibc and bash.
ARG PYTHON
ARG BASE

# The host's index and certificates are used in this stage alone, which is removed by its label.
FROM ${PYTHON} AS fetch
LABEL agentnode.stage={stage}
USER root
COPY . /recipe
RUN sh /recipe/fetch.sh --node /opt/gemini @google/gemini-cli@0.56.0 gemini

FROM ${BASE}
COPY --from=fetch /opt/gemini /opt/gemini
ENV PATH=/opt/gemini/exported:${PATH}
