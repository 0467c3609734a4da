# Adds aider, in a virtual environment on the image's own Python, which must be 3.10 to 3.12 and have venv.
ARG BASE

# The host's index and certificates are used in this stage alone, which is removed by its label.
FROM ${BASE} AS fetch
LABEL agentnode.stage={stage}
USER root
COPY . /recipe
RUN sh /recipe/fetch.sh /opt/aider && mkdir /opt/aider/exported && ln -s ../bin/aider /opt/aider/exported/

FROM ${BASE}
COPY --from=fetch /opt/aider /opt/aider
ENV PATH=/opt/aider/exported:${PATH}
