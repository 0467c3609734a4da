# Real clients for the egress tests, and the two servers that the lab can't play itself.
ARG BASE
FROM ${BASE}
RUN mkdir -p /usr/share/man/man1 && apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
      default-jdk-headless gradle maven nodejs openssh-server postgresql socat \
    && rm -rf /var/lib/apt/lists/*
RUN useradd --uid 1001 --create-home --password '' git && mkdir /run/sshd \
    && echo 'PermitEmptyPasswords yes' > /etc/ssh/sshd_config.d/open.conf \
    && su git -c 'cd && git init -q repo && git -C repo -c user.name=t -c user.email=t@t commit -q --allow-empty -m over-ssh' \
    && echo 'local all all trust' > /etc/postgresql/15/main/pg_hba.conf
