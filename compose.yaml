# The local stack of `make test`, which builds its image.
# Each service gets a free port on loopback: ask with `scripts/compose.sh port registry 5000`.
services:
  registry:
    image: agentnode-stack
    init: true
    command: [docker-registry, serve, /stack/registry.yml]
    network_mode: bridge
    ports: ["127.0.0.1::5000"]

  # `sandbox serve`. Its sandboxes are containers beside it, so it has Docker's socket, and they don't.
  server:
    image: agentnode-stack
    init: true
    # Its pins and templates are yours, and all that it writes is its own.
    command:
      - sh
      - -c
      - >-
        for name in images.json policies policy.toml; do
        rm -rf /state/$$name; [ ! -e /yours/$$name ] || cp -RL /yours/$$name /state; done;
        exec agentnode sandbox serve --engine docker --listen 0.0.0.0:49980 --plain-http --allow-host server
    environment:
      AGENTNODE_CONFIG: /state
      AGENTNODE_SERVE_KEY: ${AGENTNODE_SERVE_KEY:-}
    volumes:
      - ${AGENTNODE:-./target/debug/agentnode}:/usr/local/bin/agentnode:ro
      - ${AGENTNODE_CONFIG:-./target/state}:/yours:ro
      - /var/run/docker.sock:/var/run/docker.sock
      - server-state:/state
    healthcheck:
      test: [CMD, curl, -fs, "http://localhost:49980/healthz"]
    stop_grace_period: 40s
    network_mode: bridge
    ports: ["127.0.0.1::49980"]

volumes:
  server-state:
