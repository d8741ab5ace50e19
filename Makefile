# `make conformance` and `make test` install what is missing, and need root or sudo for the daemons.

CARGO ?= cargo
TARGET = $(or $(CARGO_TARGET_DIR),target)
SANDBOXCTL = $(TARGET)/debug/sandboxctl
RELEASE = $(TARGET)/release
RUNTIMES = $(TARGET)/runtimes
AS_ROOT = scripts/as-root
CLIENTS = clients/python clients/typescript
# Runs a command beside a server, from this folder's sandboxctl and on this private daemon.
SERVED = $(AS_ROOT) env PATH="$$PATH" CARGO_TARGET_DIR=$(abspath $(TARGET)) $(1)/sandboxctl testbed --backend $(2) -- scripts/with-server
# The last release.
BASELINE = bb14fa0
# Options for the command behind conformance, kubernetes, matrix, vm-test, soak or bench, such as
# ARGS="--backend podman --filter oom".
ARGS ?=

.PHONY: conformance test setup setup-kubernetes kubernetes kubernetes-lifecycle build lint features semver install-test upgrade-test unit live suite old-kernel client-tools clients api-test schemas histories trees first-packet fuzz release matrix vm-test soak bench bench-python
.NOTPARALLEL:

## The Lifecycle scenarios on Docker, Podman and containerd.
conformance: setup build
	$(AS_ROOT) $(SANDBOXCTL) conformance $(or $(ARGS),--filter lifecycle)

## Everything. `unit` builds sandboxctl too, and `features` uses the CPU that the live tests leave idle.
test: setup setup-kubernetes lint unit
	printf '%s\n' 'kubernetes-lifecycle features' 'live suite old-kernel clients api-test' | \
		xargs -P 2 -L 1 $(MAKE) --no-print-directory --assume-old=build --assume-old=client-tools

setup:
	@scripts/setup

setup-kubernetes: setup
	@scripts/setup-kubernetes

build:
	$(CARGO) build --locked --workspace --all-features

client-tools:
	for client in $(CLIENTS); do $$client/check install || exit; done

lint: client-tools
	for client in $(CLIENTS); do $$client/check lint || exit; done
	$(CARGO) fmt --all --check
	$(CARGO) clippy --locked --workspace --all-targets --all-features -- -D warnings
	RUSTDOCFLAGS="-D warnings" $(CARGO) doc --locked --workspace --all-features --no-deps
	shellcheck .ci/run scripts/* clients/*/check crates/*/src/*.sh crates/*/src/*/*.sh deploy/build-image

## Each cargo feature alone and none, the builds that need no protoc, and the smallest one's size.
## It builds in a folder of its own, so that it holds no lock that the tests wait for.
features:
	CARGO="$(CARGO)" CARGO_TARGET_DIR=$(abspath $(TARGET))/features CARGO_INCREMENTAL=0 nice -n 19 scripts/check-features

## The libraries' public API against the last release. It installs cargo-semver-checks if need be.
semver:
	CARGO="$(CARGO)" scripts/check-semver $(BASELINE) $(TARGET)/semver

## The last commit through `cargo install --git` and `cargo package`, each running a real sandbox.
install-test: setup
	CARGO="$(CARGO)" scripts/install-test $(TARGET)/install

## Takes over a state folder and live containers from the last release's own binary, which it builds.
upgrade-test: setup
	mkdir -p $(TARGET)/released/$(BASELINE)
	git archive $(BASELINE) | tar -x -C $(TARGET)/released/$(BASELINE)
	$(CARGO) build --locked -p sandboxctl --target-dir $(TARGET)/released/$(BASELINE)/target \
		--manifest-path $(TARGET)/released/$(BASELINE)/Cargo.toml
	$(CARGO) test --locked --workspace --all-features --test upgrade \
		--config "target.'cfg(all())'.runner = '$(CURDIR)/$(AS_ROOT) env RELEASED_SANDBOXCTL=$(abspath $(TARGET))/released/$(BASELINE)/target/debug/sandboxctl'" \
		-- --ignored

## What needs no daemon.
unit:
	$(CARGO) test --locked --workspace --all-features

## The command line and the examples on real runtimes. Only the tests run as root.
live:
	$(CARGO) test --locked --workspace --all-features --test live \
		--config "target.'cfg(all())'.runner = '$(CURDIR)/$(AS_ROOT)'" -- --ignored

## Every scenario on real runtimes, with the kernel witness on and off, and through the server.
suite: build
	$(AS_ROOT) $(SANDBOXCTL) conformance --witness both --jobs 4 --backend docker podman containerd remote

## Every scenario on a private cluster, under the Role of deploy/. Then the command line, and the server as two Pods.
kubernetes: setup-kubernetes build client-tools
	$(AS_ROOT) $(SANDBOXCTL) conformance --backend kubernetes $(ARGS)
	$(CARGO) test --locked --workspace --all-features --test cluster \
		--config "target.'cfg(all())'.runner = ['$(CURDIR)/$(AS_ROOT)', 'env', 'PATH=$$PATH', 'CARGO_TARGET_DIR=$(abspath $(TARGET))']" \
		-- --ignored --test-threads 1

kubernetes-lifecycle: setup-kubernetes build
	$(AS_ROOT) $(SANDBOXCTL) conformance --backend kubernetes --filter lifecycle

## The Provenance scenarios as on a kernel before 6.15.
old-kernel: build
	$(AS_ROOT) $(SANDBOXCTL) conformance --witness-without pidfd_info --filter provenance

## The Python and TypeScript clients, and the examples in their docs from the wheel and the tarball.
clients: build client-tools
	for client in $(CLIENTS); do $(call SERVED,$(TARGET)/debug,containerd) $$client/check test || exit; done

## schemathesis, against a server on the simulation. ARGS="--max-examples 500" tries harder.
api-test: build client-tools
	SANDBOXCTL=$(abspath $(SANDBOXCTL)) SERVE=--simulation scripts/with-server \
		scripts/api-test $(abspath $(TARGET))/python/bin/schemathesis --max-examples 20 --phases coverage,fuzzing $(ARGS)

## Writes the schemas and the clients' types again.
schemas: build client-tools
	for name in spec status; do $(SANDBOXCTL) schema $$name >schema/$$name.schema.json || exit; done
	$(SANDBOXCTL) schema openapi >schema/openapi.json
	clients/python/check generate
	cd clients/typescript && node scripts/generate.js

## A long run of the property tests.
histories:
	HISTORIES=100000 $(CARGO) test --locked --release --workspace --all-features \
		--test histories -- --nocapture
	HISTORIES=100000 $(CARGO) test --locked --release -p sandbox-driver-kubernetes --lib model::

## 500 generated trees into each runtime and out again.
trees: setup
	$(CARGO) test --locked --workspace --all-features --test live \
		--config "target.'cfg(all())'.runner = '$(CURDIR)/$(AS_ROOT) env TREES=500'" \
		-- --ignored --nocapture generated_trees

## 100 workloads on each runtime that connect in their first instant.
first-packet: setup
	$(CARGO) test --locked --workspace --all-features --test live \
		--config "target.'cfg(all())'.runner = '$(CURDIR)/$(AS_ROOT) env STARTS=100'" \
		-- --ignored --nocapture a_first_packet

## The guest's frame decoder under cargo-fuzz, which it installs if need be. It needs nightly Rust.
fuzz:
	CARGO="$(CARGO)" scripts/fuzz-guest $(TARGET)/fuzz $(or $(ARGS),-max_total_time=300)

release:
	$(CARGO) build --locked --release --workspace --all-features

## Every scenario on the installed runtimes and on newer ones. It rewrites docs/matrix.md.
## The cluster takes longest, so it starts first.
matrix: setup-kubernetes release
	scripts/fetch-runtimes $(RUNTIMES)
	$(AS_ROOT) $(RELEASE)/sandboxctl conformance $(ARGS) --report $(TARGET)/matrix.md --backend \
		kubernetes docker docker=$(RUNTIMES)/debian/bin docker=$(RUNTIMES)/current/bin \
		docker-containerd-store=$(RUNTIMES)/current/bin docker-live-restore \
		podman podman=$(RUNTIMES)/conda/bin containerd containerd=$(RUNTIMES)/debian/bin \
		containerd=$(RUNTIMES)/current/bin containerd=$(RUNTIMES)/crun/bin \
		remote-docker remote-podman remote-containerd
	sed -i '/^| backend |/,$$d' docs/matrix.md
	grep -v 'does not declare cluster' $(TARGET)/matrix.md >>docs/matrix.md

## The Provenance and restart scenarios and a real reboot, in Debian 12 under QEMU.
vm-test: release
	$(AS_ROOT) env ACCEL=$(ACCEL) CONFORMANCE_TIME_SCALE=$(CONFORMANCE_TIME_SCALE) \
		scripts/vm-test $(RELEASE)/sandboxctl $(TARGET)/vm $(ARGS)

## Random operations and faults on 20 sandboxes of each runtime: 1,000 faults, or ARGS="--for 1h".
## ARGS=--load plays them on a busy host.
soak: setup release
	for backend in docker podman containerd; do \
		$(AS_ROOT) $(RELEASE)/sandboxctl soak --backend $$backend $(ARGS) || exit; \
	done

## Each figure of docs/performance.md beside its baseline.
bench: setup release
	$(AS_ROOT) $(RELEASE)/sandbox-driver-bench $(ARGS)

## A command from Python through the server, against docker-py.
bench-python: setup release client-tools
	$(call SERVED,$(RELEASE),docker) $(TARGET)/python/bin/python clients/python/bench.py $(ARGS)
