# What agents reach for, on Debian or on the image given with --base.
ARG BASE=debian:bookworm-slim
FROM ${BASE} AS tools
USER root
# An image without apt is taken as it is, if it has git, curl and pip.
RUN has() { for program; do command -v "$program" || return 1; done; }; \
    if ! { has git curl && python3 -m pip --version && { has g++ gcc jq make nano patch rg || ! has apt-get; }; } >/dev/null 2>&1; then \
      apt-get update \
      && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
        ca-certificates curl git less openssh-client procps python3 python3-pip python3-venv \
        g++ gcc jq libc6-dev make nano patch python3-dev ripgrep \
      && rm -rf /var/lib/apt/lists/*; \
    fi
RUN if ! command -v python >/dev/null; then ln -s "$(command -v python3)" /usr/local/bin/python; fi
# A turn starts sooner when its writable directories are already there, empty and its own.
RUN mkdir -p /workspace /home/agent && chown 1000:1000 /workspace /home/agent

# The host's index and certificates are used in this stage alone, which is removed by its label.
FROM tools AS fetch
LABEL agentnode.stage={stage}
COPY . /recipe
RUN sh /recipe/fetch.sh

FROM tools
COPY --from=fetch /fetched/bin/uv /fetched/bin/uvx /usr/local/bin/
