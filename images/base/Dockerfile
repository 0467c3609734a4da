# Python, git and curl, on Debian or on the image given with --base.
ARG BASE=debian:bookworm-slim
FROM ${BASE}
USER root
RUN if ! { git --version && curl --version && python3 -m pip --version; } >/dev/null 2>&1; then \
      apt-get update \
      && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
        ca-certificates curl git less openssh-client procps python3 python3-pip python3-venv \
      && rm -rf /var/lib/apt/lists/*; \
    fi
RUN if ! command -v python >/dev/null; then ln -s "$(command -v python3)" /usr/local/bin/python; fi
# A turn starts sooner when its writable directories are already there, empty and its own.
RUN mkdir -p /workspace /home/agent && chown 1000:1000 /workspace /home/agent
