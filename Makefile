# `make conformance` and `make test` install what is missing, and need root or sudo for the daemons.

CARGO ?= cargo
SANDBOXCTL = $(or $(CARGO_TARGET_DIR),target)/debug/sandboxctl
AS_ROOT = scripts/as-root
# Options for `sandboxctl conformance`, such as ARGS="--backend podman --filter oom".
ARGS ?= --filter lifecycle

.PHONY: conformance test setup build lint unit live suite histories
.NOTPARALLEL:

## The Lifecycle scenarios on Docker, Podman and containerd.
conformance: setup build
	$(AS_ROOT) $(SANDBOXCTL) conformance $(ARGS)

## Everything.
test: setup lint unit live suite

setup:
	@scripts/setup

build:
	$(CARGO) build --locked --workspace --all-features

lint:
	$(CARGO) fmt --all --check
	$(CARGO) clippy --locked --workspace --all-targets --all-features -- -D warnings
	RUSTDOCFLAGS="-D warnings" $(CARGO) doc --locked --workspace --all-features --no-deps
	shellcheck .ci/run scripts/* crates/*/src/*.sh

## What needs no daemon.
unit:
	$(CARGO) test --locked --workspace --all-features

## The command line and the example gateway on real runtimes. Only the tests run as root.
live:
	$(CARGO) test --locked --workspace --all-features --test live \
		--config "target.'cfg(all())'.runner = '$(CURDIR)/$(AS_ROOT)'" -- --ignored

## Every scenario on real runtimes, with the kernel witness on and off.
suite: build
	$(AS_ROOT) $(SANDBOXCTL) conformance --witness both

## A long run of the property tests.
histories:
	HISTORIES=100000 $(CARGO) test --locked --release -p sandbox-driver-core --all-features \
		--test histories -- --nocapture
