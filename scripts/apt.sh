# shellcheck shell=bash disable=SC2154 # env.sh is sourced first
# Debian packages for scripts/setup: installed where we may, otherwise unpacked in the cache.

can_install() {
    ((EUID == 0)) && return
    have sudo || return
    sudo -n true 2>/dev/null || { [[ -t 0 && $(id -nG) =~ (^| )(sudo|admin|wheel)( |$) ]] && sudo -v; }
}

as_root() { if ((EUID == 0)); then "$@"; else sudo "$@"; fi; }

need_apt() { have apt-get || die "this is not Debian or Ubuntu, so please install the equivalent of: $*"; }

install_packages() {
    need_apt "$@"
    can_install || die "some packages are missing. Ask an administrator to run: apt-get install $*"
    say "installing $*"
    as_root apt-get -qq update || say "going on with the package lists that could be fetched"
    # Installing or upgrading a server package would create or restart a cluster.
    if apt-get --simulate install --no-install-recommends "$@" | grep -E '^Inst postgresql-[0-9]+ '; then
        die "this would change the machine's PostgreSQL. When that suits you, run: apt-get install $*"
    fi
    as_root env DEBIAN_FRONTEND=noninteractive NEEDRESTART_SUSPEND=1 \
        apt-get -qq -o DPkg::Lock::Timeout=300 install --no-install-recommends "$@" >/dev/null
}

# Runs apt-get or apt-cache on package lists of our own, which anyone can refresh.
private_apt() {
    "$1" -o Dir::State::Lists="$cache/apt/lists" -o Dir::Cache="$cache/apt" -o APT::Sandbox::User="$(id -un)" \
        -o Debug::NoLocking=true "${@:2}"
}

refresh_private_lists() {
    [[ -z ${refreshed:-} ]] || return 0
    mkdir -p "$cache"/apt/{lists,archives}/partial
    private_apt apt-get -qq update 2>/dev/null || say "going on with the package lists that could be fetched"
    refreshed=1
}

is_packaged() {
    have apt-get && refresh_private_lists && private_apt apt-get --simulate install "$1" >/dev/null 2>&1
}

# The packages that these need and the machine lacks, themselves included.
missing_closure() {
    private_apt apt-get --simulate install --no-install-recommends "$@" | awk '$1 == "Inst" && $3 !~ /^\[/ { print $2 }'
}

# Runs none of the packages' scripts, so it starts no service and creates no cluster.
unpack_packages() {
    local downloads deb
    say "unpacking in $unpacked: $*"
    downloads=$(mktemp -d "$cache/apt/downloads.XXXXXX")
    (cd "$downloads" && private_apt apt-get -qq download "$@")
    mkdir -p "$unpacked"
    for deb in "$downloads"/*.deb; do dpkg-deb --extract "$deb" "$unpacked"; done
    rm -r "$downloads"
    use_installed_tools
}

provide_packages() {
    local closure
    need_apt "$@"
    if can_install; then
        install_packages "$@"
    else
        refresh_private_lists
        mapfile -t closure < <(missing_closure "$@")
        ((${#closure[@]})) || die "apt cannot supply: $*"
        unpack_packages "${closure[@]}"
    fi
}

# Downloads a source package into the current directory, from the repositories that the machine has for binaries.
download_source() {
    local file list parts version versions apt=$PWD/apt options
    eval "$(apt-config shell list Dir::Etc::SourceList/f parts Dir::Etc::SourceParts/d)"
    mkdir -p "$apt"/{sources,lists/partial,archives/partial}
    for file in "$list" "$parts"/*.list "$parts"/*.sources; do
        [[ -r $file ]] || continue
        sed -E 's/^\s*deb\s/deb-src /; s/^Types:.*/Types: deb-src/' "$file" >"$apt/sources/${file##*/}"
    done
    options=(-o Dir::Etc::SourceList=/dev/null -o Dir::Etc::SourceParts="$apt/sources"
        -o Dir::State::Lists="$apt/lists" -o Dir::Cache="$apt")
    private_apt apt-get -qq "${options[@]}" update 2>/dev/null || say "going on with the package lists that could be fetched"
    # A mirror may list a release whose files it lacks.
    versions=$(private_apt apt-cache "${options[@]}" showsrc --only-source "$1" | sed -n 's/^Version: //p' | sort -ruV)
    for version in $versions; do
        ! private_apt apt-get -qq "${options[@]}" source --download-only --only-source "$1=$version" || return 0
    done
    return 1
}
