# Every target installs the tools that it lacks (scripts/setup).
#
#   PG=18                     use that major version of PostgreSQL
#   PG_CONFIG=/path/pg_config use that server
#   ARGS='-k worker'          pass arguments on to pytest, the benchmarks or the soak test
#   UPGRADE_FROM=14           test pg_upgrade from that major version, not from the same one
#   RELEASE=1                 run the smoke test on the release profile
export PG PG_CONFIG DESTDIR UPGRADE_FROM RELEASE

MAJORS := 14 15 16 17 18 19
RUN := scripts/run
PLATFORM_TESTS := $(addprefix pg_test/test_,platform.py smoke.py races.py compress_races.py)
PACKAGE_TESTS := pg_test/test_package.py pg_test/test_containers.py

.PHONY: all help demo install installcheck uninstall test test-all test-cassert test-musl test-arm64 test-package
.PHONY: smoke lint bench soak package setup
.NOTPARALLEL:

all: ## build a release for the server of PG_CONFIG
	@scripts/setup --for-install
	@scripts/install-extension --build

help: ## list the targets
	@awk -F ':.*## ' '/^[a-z0-9-]+:.*## / { printf "make %-12s %s\n", $$1, $$2 }' Makefile

demo: setup ## prune a real Synapse's database while it runs, on a private server
	@$(RUN) python -u -m pg_test.demo

install: ## build a release and install it into the server of PG_CONFIG
	@scripts/install-extension --is-built 2>/dev/null || scripts/setup --for-install
	@scripts/install-extension --release

installcheck: ## try the installed extension on a running server, as a superuser
	@scripts/installcheck

uninstall: ## remove the files that make install put there
	@scripts/uninstall-extension

test: lint ## lint, then run every test but those of test-package
	scripts/cargo test --lib --features test_hooks
	$(RUN) pytest --numprocesses 4 $(addprefix --ignore ,$(PACKAGE_TESTS)) $(ARGS)

test-all: ## the same on every supported PostgreSQL
	set -e; for major in $(MAJORS); do $(MAKE) test PG=$$major PG_CONFIG=; done

test-cassert: setup ## run the same pytest tests on a PostgreSQL that is built with assertions
	pg_config=$$(scripts/build-postgres cassert --enable-cassert) && \
	PG_CONFIG=$$pg_config SYNAPSE_PRUNE_BUILD_DIR="$${SYNAPSE_PRUNE_BUILD_DIR:-$(CURDIR)/target}/cassert" \
	$(RUN) pytest --numprocesses 4 $(addprefix --ignore ,$(PACKAGE_TESTS)) $(ARGS)

test-musl: setup ## run the smoke and race tests on a PostgreSQL that is built against musl
	scripts/cross musl pytest $(PLATFORM_TESTS) $(ARGS)

test-arm64: setup ## run them on an emulated arm64
	scripts/cross arm64 pytest --numprocesses 2 $(PLATFORM_TESTS) $(ARGS)

test-package: setup ## install from the packages, with cargo-pgrx, from a clone and in containers, and prune with each
	$(RUN) pytest $(PACKAGE_TESTS) $(ARGS)

smoke: setup ## build, and try each task and call once
	$(RUN) pytest pg_test/test_smoke.py $(ARGS)

lint: setup ## check formatting, lints and types
	$(RUN) cargo fmt --check -- pg_test/fixtures/example_task/*.rs
	scripts/cargo clippy --all-targets -- -D warnings
	scripts/cargo clippy --all-targets --features test_hooks -- -D warnings
	$(RUN) ruff check
	$(RUN) ruff format --check
	$(RUN) mypy
	$(RUN) shellcheck --external-sources $$(grep -rlE '^#(!.*sh$$| shellcheck shell)' .ci monitoring packaging pg_test/fixtures scripts)
	$(RUN) "$$(scripts/install-tool cargo-deny)" --locked check --hide-inclusion-graph licenses bans sources

bench: setup ## measure against the peers in FINDER and COMPRESSOR
	@$(RUN) python -m pg_test.bench $(ARGS)

soak: setup ## prune for a long time beside a busy Synapse
	@$(RUN) python -m pg_test.soak $(ARGS)

package: ## build a .deb and a tarball in dist/
	@scripts/setup --build-only
	@$(RUN) scripts/package

setup: ## only install what the tests need
	@scripts/setup
