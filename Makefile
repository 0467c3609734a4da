TARGET := $(abspath $(or $(CARGO_TARGET_DIR),target))
AGENTNODE := $(TARGET)/debug/agentnode
# The demo and the tests pin their images here, and leave your own state directory alone.
LOCAL_STATE := AGENTNODE_CONFIG="$(TARGET)/state"

.PHONY: bench bench-kubernetes build demo differential dist docs fuzz images lint setup soak test test-current test-kubernetes test-local-model test-release

build:
	@scripts/setup.sh --no-tests
	cargo build --locked

setup:
	@scripts/setup.sh

# The main job, with no key. On Linux it needs no Docker.
demo: build
	@$(LOCAL_STATE) scripts/images.sh "$(AGENTNODE)" claude
	@$(LOCAL_STATE) scripts/demo.sh "$(AGENTNODE)"

# SLOW=no leaves out the largest images and these tests, to keep CI under 30 minutes on two cores.
ifeq ($(SLOW),no)
LEFT_OUT := clients:: more_agents:: each_step_of_aider over_ssh ordinary_turns_fit an_agent_is_added conformance::rootless_podman
else
SLOW_IMAGES := aider clients mini openhands vibe
endif

# Turns run on the native engine, unless a test is about another. ENGINE=docker runs them there.
test: setup
	cargo build --locked --all-targets
	@$(LOCAL_STATE) scripts/images.sh "$(AGENTNODE)" claude codex stack awkward $(SLOW_IMAGES)
	@$(LOCAL_STATE) scripts/import-images.sh "$(AGENTNODE)"
	@scripts/sdks.sh
	TEST_ENGINE=$(ENGINE) cargo test --locked -- --test-threads=3 $(addprefix --skip=,$(LEFT_OUT))
	TEST_ENGINE=$(ENGINE) scripts/test-python.sh "$(AGENTNODE)"

# The conformance suite and the cluster's own tests, on a cluster that it sets up and takes down. It needs root.
test-kubernetes: setup
	cargo build --locked --all-targets
	@$(LOCAL_STATE) scripts/images.sh "$(AGENTNODE)" claude awkward
	$(LOCAL_STATE) scripts/cluster.sh cargo test --locked --test e2e -- --ignored --test-threads=3 kubernetes

# Under cgroup v2, in an emulated machine: the conformance suite on today's Docker and rootless Podman, and real
# agents on the native engine. ENGINE=native chooses the last. It needs root.
test-current: setup build
	@$(LOCAL_STATE) scripts/images.sh "$(AGENTNODE)" claude codex awkward
	$(LOCAL_STATE) ENGINE=$(ENGINE) scripts/machine.sh cargo test --locked --test e2e -- --ignored --test-threads=2 current_$(ENGINE)

# 1,000 turns under faults, on the native engine and then on a Docker of its own. ENGINE chooses one. It needs root.
soak: setup build
	@$(LOCAL_STATE) scripts/images.sh "$(AGENTNODE)" awkward
	@$(LOCAL_STATE) scripts/import-images.sh "$(AGENTNODE)"
	SOAK_TURNS=$(or $(TURNS),1000) unshare --mount cargo test --locked --test e2e -- --ignored --nocapture --test-threads=1 overspent_on_$(ENGINE)

# A turn against a plain copy, on 2,000 random repositories and scripts. `make test` runs a few.
differential: setup build
	@$(LOCAL_STATE) scripts/images.sh "$(AGENTNODE)"
	@$(LOCAL_STATE) scripts/import-images.sh "$(AGENTNODE)"
	DIFFERENTIAL_SEEDS=$(or $(SEEDS),0..2000) cargo test --locked --test e2e -- differential::

# Rewrites the pages of the manual that are generated from the code.
docs:
	@scripts/setup.sh --no-tests
	REWRITE_DOCS=1 cargo test --locked --lib cli::reference::the_page

# Five minutes for each target, or for those in ONLY.
fuzz: setup
	@scripts/fuzz.sh $(ONLY)

# The release, in target/dist: an archive and a wheel for each of Rust's targets in FOR, and their checksums.
dist:
	@scripts/setup.sh --no-tests
	@scripts/dist.sh $(FOR)

test-release: setup build
	@$(LOCAL_STATE) scripts/images.sh "$(AGENTNODE)" claude
	@$(LOCAL_STATE) scripts/test-release.sh

# ONLY names parts, as in `make bench ONLY="start_up tool"`.
bench: setup
	cargo build --locked --release --bins --example first_command
	@$(LOCAL_STATE) scripts/images.sh "$(TARGET)/release/agentnode"
	@$(LOCAL_STATE) scripts/import-images.sh "$(TARGET)/release/agentnode"
	@scripts/bench.sh "$(TARGET)/release/agentnode" $(ONLY)

bench-kubernetes: setup
	cargo build --locked --release
	@$(LOCAL_STATE) scripts/images.sh "$(TARGET)/release/agentnode" claude awkward
	@$(LOCAL_STATE) scripts/cluster.sh scripts/bench.sh "$(TARGET)/release/agentnode" cluster

# A real model on llama-server, through the broker.
test-local-model: setup build
	@$(LOCAL_STATE) scripts/images.sh "$(AGENTNODE)"
	@$(LOCAL_STATE) scripts/local-model.sh "$(AGENTNODE)"

# Pins base and the agents in your own state directory. With apt, it needs no container registry.
images: build
	@scripts/images.sh "$(AGENTNODE)" $(or $(RECIPES),claude codex aider)

lint: setup
	scripts/lint.sh
