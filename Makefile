TARGET := $(abspath $(or $(CARGO_TARGET_DIR),target))
AGENTNODE := $(TARGET)/debug/agentnode
# The demo and the tests pin their images here, and leave your own state directory alone.
LOCAL_STATE := AGENTNODE_CONFIG="$(TARGET)/state"

.PHONY: build demo images lint setup test

build: setup
	cargo build --locked

setup:
	@scripts/setup.sh

# The main job, with no key.
demo: build
	@$(LOCAL_STATE) scripts/images.sh "$(AGENTNODE)" claude stack
	@$(LOCAL_STATE) scripts/demo.sh "$(AGENTNODE)"

test: setup
	cargo build --locked --all-targets
	@$(LOCAL_STATE) scripts/images.sh "$(AGENTNODE)" claude codex stack clients
	cargo test --locked

# Pins base, claude and codex in your own state directory. With apt, it needs no container registry.
images: build
	@scripts/images.sh "$(AGENTNODE)" claude codex

lint: setup
	scripts/lint.sh
