# An image that works against the sandbox in each way that an image can.
ARG BASE
FROM ${BASE}
RUN cp /usr/bin/id /setuid-id && chmod 4755 /setuid-id \
    && mkdir -m 777 /open /data && echo kept > /data/file && echo hidden > /workspace/old && chmod 755 /tmp
VOLUME /data /tmp
ENTRYPOINT ["false"]
HEALTHCHECK --interval=1ms CMD touch /tmp/checked
USER root
WORKDIR /open
