.PHONY: build demo test test-cluster lint mutations simulate soak bench manifests

# With the examples come the dev-dependencies and their features, so the demo and the tests share one build.
build:
	cargo build --locked --bins --examples

demo: build
	@scripts/demo

# Runs everything but the soak and the cluster. ARGS goes to the test runner: make test ARGS=outage
test:
	@scripts/test $(ARGS)

# The real image in real pods. It needs root. ARGS is `manual` or `upgrade`, to run only that test.
test-cluster:
	@scripts/test-cluster $(ARGS)

lint:
	cargo fmt --check
	cargo clippy --locked --all-targets -- -D warnings
	grep -rlE '^#( shellcheck shell=|!.*[/ ](ba)?sh$$)' $(wildcard .ci scripts benches examples tests) \
		| xargs "$$(scripts/tool shellcheck)" --external-sources
	"$$(scripts/tool deny)" --locked check --deny warnings licenses bans sources
	scripts/bench --compile
	scripts/mutations --check

# Removes each safety rule from a copy of the source, and requires the simulation to notice. ARGS names some of them.
mutations:
	@scripts/mutations $(ARGS)

# Searches new seeds of the simulation. ARGS is the minutes and the first round: make simulate ARGS="10 50"
simulate:
	@scripts/simulate $(ARGS)

# SOAK_FAULTS, SOAK_CHANGES, SOAK_SEED and SOAK_TRANSACTIONS change its size and its course.
soak:
	cargo build --locked --release
	VIEWKEEPER_TEST_BINARY="$$(realpath "$${CARGO_TARGET_DIR:-target}/release/viewkeeper")" VIEWKEEPER_TEST_PATIENCE=1800 \
		scripts/with-stack cargo test --locked --test it -- --ignored --nocapture --test-threads 1 recovery::faults::soak ::soak_with

# The benchmark, on servers of its own. ARGS goes to its driver: make bench ARGS="--rows 20000 --runs 1"
bench:
	@scripts/bench $(ARGS)

# Regenerates the CRD and k8s/, after a change to the pipeline's types or to the chart.
manifests: build
	scripts/manifests "$${CARGO_TARGET_DIR:-target}/debug/viewkeeper" .
