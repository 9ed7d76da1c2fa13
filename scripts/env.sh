# shellcheck shell=bash
# Sourced by the other scripts: finds the tools that are installed. It installs nothing.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
cache=${XDG_CACHE_HOME:-$HOME/.cache}/synapse_prune
# Named after its contents, so that checkouts with different pins do not disturb each other.
tools=$cache/tools-$(sha256sum <"$root/pg_test/requirements.txt" | cut -c1-12)
# Root runs servers as another user, who must be able to read their libraries and time zone files.
if ((EUID == 0)); then servers=/var/cache/synapse_prune; else servers=$cache; fi
unpacked=$servers/debs # Debian packages that are unpacked, not installed

say() { echo "==> $*" >&2; }
die() { echo "error: $*" >&2; exit 1; }
have() { command -v "$1" >/dev/null; }

# The pg_config of a server with headers: PG_CONFIG, or major version PG, or the machine's own, or one of ours.
find_pg_config() {
    local candidate major candidates=("${PG_CONFIG:-pg_config}")
    if [[ -z ${PG_CONFIG:-} ]]; then
        for major in ${PG:-19 18 17 16 15 14}; do candidates+=("/usr/lib/postgresql/$major/bin/pg_config"); done
        for major in ${PG:-19 18 17 16 15 14}; do candidates+=("$unpacked/usr/lib/postgresql/$major/bin/pg_config"); done
        # Only on request, or testing another version once would change the default.
        [[ -z ${PG:-} ]] || candidates+=("$servers/postgresql-$PG"{,"-debian/usr/lib/postgresql/$PG"}/bin/pg_config)
    fi
    for candidate in "${candidates[@]}"; do
        have "$candidate" && [[ -f $("$candidate" --includedir-server 2>/dev/null)/postgres.h ]] || continue
        if [[ -z ${PG_CONFIG:-} ]]; then
            [[ $(major_of "$candidate") =~ ^(${PG:-1[4-9]})$ && -x $("$candidate" --bindir)/postgres ]] || continue
        fi
        # One spelling for each server: cargo rebuilds pgrx when the path changes.
        command -v "$("$candidate" --bindir)/pg_config" || command -v "$candidate"
        return
    done
    return 1
}

# The pg_config of the server that the user runs, with or without headers. Never one of ours, and never a guess.
own_pg_config() {
    local pg_config=${PG_CONFIG:-pg_config} own
    mapfile -t own < <(compgen -G "/usr/lib/postgresql/${PG:-1[4-9]}/bin/postgres")
    if [[ -z ${PG_CONFIG:-} ]] && ((${#own[@]})); then
        ((${#own[@]} == 1)) || die "this machine has several versions of PostgreSQL: choose with PG or PG_CONFIG"
        pg_config=${own[0]%/*}/pg_config
    fi
    have "$pg_config" || die "found no PostgreSQL on this machine: name its pg_config with PG_CONFIG=..."
    [[ -n ${PG_CONFIG:-} || -z ${PG:-} || $(major_of "$pg_config") == "$PG" ]] ||
        die "found no PostgreSQL $PG on this machine: name its pg_config with PG_CONFIG=..."
    echo "$pg_config"
}

major_of() { "$1" --version | sed -E 's/^PostgreSQL ([0-9]+).*/\1/'; }

extension_version() { sed -nE "s/^default_version *= *'(.*)'/\1/p" "$root/synapse_prune.control"; }

# Sets PG_CONFIG, PG, and a target directory for each major version, so that switching rebuilds nothing.
use_server() { # PG_CONFIG
    PG=$(major_of "$1")
    export PG PG_CONFIG=$1 PGRX_PG_CONFIG_PATH=$1 CARGO_TARGET_DIR=${SYNAPSE_PRUNE_BUILD_DIR:-$root/target}
    [[ $PG == 15 ]] || CARGO_TARGET_DIR+=/pg$PG
}

choose_server() {
    local found
    found=$(find_pg_config) || die "found no PostgreSQL ${PG_CONFIG:-${PG:-}} with its headers: run make setup"
    use_server "$found"
}

# Debian keeps ensurepip in a package that may be missing; scripts/setup then unpacks pip's wheel.
new_virtualenv() {
    if python3 -c 'import ensurepip' 2>/dev/null; then
        python3 -m venv --clear "$1"
    else
        local wheels=("$unpacked"/usr/share/python-wheels/pip-*.whl /usr/share/python-wheels/pip-*.whl) wheel
        for wheel in "${wheels[@]}"; do [[ ! -f $wheel ]] || break; done
        python3 -m venv --clear --without-pip "$1"
        "$1/bin/python" "$wheel/pip" install --quiet --no-index "$wheel"
    fi
}

conda_create() { # DIRECTORY PACKAGE [OPTION...]
    say "installing $2 from conda-forge in $1"
    micromamba create --yes --quiet --root-prefix "${MAMBA_ROOT_PREFIX:-$cache/conda}" --prefix "$1" \
        --override-channels --channel conda-forge "${@:2}"
}

prepend() { # VARIABLE DIRECTORY
    [[ ! -d $2 || :${!1:-}: == *:$2:* ]] || export "$1=$2${!1:+:${!1}}"
}

use_installed_tools() {
    local directory
    have cargo || prepend PATH "${CARGO_HOME:-$HOME/.cargo}/bin"
    prepend PATH "$cache/rust/bin"
    prepend PATH "$cache/bin"
    prepend PATH "$tools/bin"
    for directory in "$unpacked"/{usr/,}lib/*-linux-gnu*; do prepend LD_LIBRARY_PATH "$directory"; done
    [[ ! -d $unpacked/usr/include/unicode ]] || prepend C_INCLUDE_PATH "$unpacked/usr/include"
    for directory in "$unpacked"/usr/lib/llvm-*; do
        [[ -e $directory/lib/libclang.so ]] || continue
        export LIBCLANG_PATH=$directory/lib
        prepend PATH "$directory/bin"
    done
}

use_installed_tools
