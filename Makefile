# The demo and the tests share one debug build.

.PHONY: build demo test lint soak

build:
	cargo build --locked

demo: build
	@scripts/demo

# Runs everything but the soak. ARGS goes to the test runner: make test ARGS=outage
test:
	@scripts/test $(ARGS)

lint:
	cargo fmt --check
	cargo clippy --locked --all-targets -- -D warnings
	grep -rlE '^#( shellcheck shell=|!.*[/ ](ba)?sh$$)' $(wildcard .ci scripts benches examples tests) \
		| xargs "$$(scripts/tool shellcheck)" --external-sources

soak:
	cargo test --locked --test it --no-run
	scripts/with-stack cargo test --locked --test it -- --ignored --nocapture faults::soak
