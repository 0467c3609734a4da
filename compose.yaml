# The local stack of `make test`, which builds its image.
# Each service gets a free port on loopback: ask with `scripts/compose.sh port registry 5000`.
services:
  registry:
    image: agentnode-stack
    init: true
    command: [docker-registry, serve, /stack/registry.yml]
    network_mode: bridge
    ports: ["127.0.0.1::5000"]
