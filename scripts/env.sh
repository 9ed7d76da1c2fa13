# shellcheck shell=bash
# Sourced by the other scripts: finds the tools that are installed. It installs nothing.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
cache=${XDG_CACHE_HOME:-$HOME/.cache}/synapse_prune
# Named after its contents, so that checkouts with different pins do not disturb each other.
tools=$cache/tools-$(sha256sum <"$root/pg_test/requirements.txt" | cut -c1-12)
# Root runs servers as another user, who must be able to read their time zone files.
if ((EUID == 0)); then servers=/var/cache/synapse_prune; else servers=$cache; fi

say() { echo "==> $*" >&2; }
die() { echo "error: $*" >&2; exit 1; }
have() { command -v "$1" >/dev/null; }

# The pg_config of a server with headers: PG_CONFIG, or major version PG, or the machine's own.
find_pg_config() {
    local candidate candidates=("${PG_CONFIG:-}")
    if [[ -z ${PG_CONFIG:-} ]]; then
        candidates=(pg_config)
        for major in ${PG:-18 17 16 15 14}; do candidates+=("/usr/lib/postgresql/$major/bin/pg_config"); done
        for major in ${PG:-15 18 17 16 14}; do candidates+=("$servers/postgresql-$major/bin/pg_config"); done
    fi
    for candidate in "${candidates[@]}"; do
        have "$candidate" || continue
        [[ -n ${PG_CONFIG:-} || $(major_of "$candidate") =~ ^(${PG:-1[4-8]})$ ]] || continue
        [[ -f $("$candidate" --includedir-server)/postgres.h ]] || continue
        [[ -x $("$candidate" --bindir)/postgres ]] || continue
        # One spelling for each server: cargo rebuilds pgrx when the path changes.
        command -v "$("$candidate" --bindir)/pg_config" || command -v "$candidate"
        return
    done
    return 1
}

major_of() { "$1" --version | sed -E 's/^PostgreSQL ([0-9]+).*/\1/'; }

# Sets PG_CONFIG, PG, and a target directory for each major version, so that switching rebuilds nothing.
choose_server() {
    local found
    found=$(find_pg_config) || die "found no PostgreSQL ${PG_CONFIG:-${PG:-}} with its headers: run make setup"
    PG=$(major_of "$found")
    export PG PG_CONFIG=$found PGRX_PG_CONFIG_PATH=$found CARGO_TARGET_DIR=$root/target
    [[ $PG == 15 ]] || CARGO_TARGET_DIR+=/pg$PG
}

export PATH=$tools/bin:$PATH:${CARGO_HOME:-$HOME/.cargo}/bin
