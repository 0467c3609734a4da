# The local stack of `make demo` and `make test`, which build its image.
# Each service gets a free port on loopback: ask with `scripts/compose.sh port provider 8000`.
services:
  provider:
    image: agentnode-stack
    init: true
    command:
      - python3
      - /stack/scripted_provider.py
      - --bind=0.0.0.0
      - --port=8000
      - --key-from=KEY
      - --run=sed -i 's/a - b/a + b/' calc.py && python3 -m unittest
      - --say=add() subtracted its arguments. I corrected it, and the test passes.
    environment:
      KEY: demo-key-that-stays-on-the-host
    network_mode: bridge
    ports: ["127.0.0.1::8000"]

  registry:
    image: agentnode-stack
    init: true
    command: [docker-registry, serve, /stack/registry.yml]
    network_mode: bridge
    ports: ["127.0.0.1::5000"]
