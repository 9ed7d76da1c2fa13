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

# Downloads the newest release of a source package that the lists in DIRECTORY/sources offer.
download_source_from() { # DIRECTORY PACKAGE
    local version versions options=(-o Dir::Etc::SourceList=/dev/null -o Dir::Etc::SourceParts="$1/sources"
        -o Dir::State::Lists="$1/lists" -o Dir::Cache="$1")
    mkdir -p "$1"/{lists,archives}/partial
    private_apt apt-get -qq "${options[@]}" update 2>/dev/null || say "going on with the package lists that could be fetched"
    # A mirror may list a release whose files it lacks.
    versions=$(private_apt apt-cache "${options[@]}" showsrc --only-source "$2" 2>/dev/null |
        sed -n 's/^Version: //p' | sort -ruV)
    for version in $versions; do
        ! private_apt apt-get -qq "${options[@]}" source --download-only --only-source "$2=$version" || return 0
    done
    return 1
}

# Downloads a source package into the current directory, from the repositories that the machine has for binaries,
# or else from the later releases on its Debian mirror.
download_source() {
    local file list parts own=$PWD/apt/own later=$PWD/apt/later
    eval "$(apt-config shell list Dir::Etc::SourceList/f parts Dir::Etc::SourceParts/d)"
    mkdir -p "$own/sources" "$later/sources"
    for file in "$list" "$parts"/*.list "$parts"/*.sources; do
        [[ -r $file ]] || continue
        sed -E 's/^\s*deb\s/deb-src /; s/^Types:.*/Types: deb-src/' "$file" >"$own/sources/${file##*/}"
    done
    ! download_source_from "$own" "$1" || return 0

    debian_sources deb-src "stable unstable" >"$later/sources/debian.list" && download_source_from "$later" "$1"
}

# Prints apt's lines for other releases on the machine's Debian mirror. Fails if it has none.
debian_sources() { # TYPE SUITES
    local mirror suite
    refresh_private_lists
    # shellcheck disable=SC2016 # apt expands it
    mirror=$(private_apt apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' | sed -n 1p)
    [[ -n $mirror ]] || return 1
    for suite in $2; do echo "$1 [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror $suite main"; done
}

# Unpacks PostgreSQL $PG of another release or architecture, with all the libraries that it needs.
unpack_debian_server() { # DIRECTORY ARCHITECTURE SUITES [PACKAGE...]
    local apt=$1/apt options packages deb link
    need_apt "PostgreSQL $PG"
    say "unpacking PostgreSQL $PG for $2 from Debian's $3"
    rm -rf "$1"
    mkdir -p "$apt"/{lists,archives}/partial
    debian_sources deb "$3" >"$apt/sources.list" ||
        die "found no PostgreSQL $PG for $2, and this is not Debian: install it, and set PG_CONFIG"
    # The clients need the libpq of their own version, which apt would not take from experimental by itself.
    printf 'Package: libpq5\nPin: version *\nPin-Priority: 990\n' >"$apt/preferences"
    options=(-o Dir::Etc::SourceList="$apt/sources.list" -o Dir::Etc::SourceParts=/dev/null -o Dir::Cache="$apt"
        -o Dir::Etc::Preferences="$apt/preferences" -o Dir::State::Lists="$apt/lists" -o Dir::State::status=/dev/null
        -o APT::Architecture="$2" -o APT::Architectures="$2" -o Acquire::Languages=none
        -o Acquire::IndexTargets::deb::DEP-11::DefaultEnabled=false)
    private_apt apt-get -qq "${options[@]}" update
    mapfile -t packages < <(missing_closure "${options[@]}" "postgresql-$PG" "${@:4}" |
        grep -E '^(lib|zlib|linux-libc|comerr|krb5-multi)' | grep -vE 'perl|llvm|z3|san[0-9]')
    ((${#packages[@]})) || die "Debian's $3 has no PostgreSQL $PG for $2: install it, and set PG_CONFIG"
    (cd "$apt" && private_apt apt-get -qq "${options[@]}" download postgresql{,-client,-server-dev}-"$PG" "${packages[@]}")
    for deb in "$apt"/*.deb; do dpkg-deb --extract "$deb" "$1"; done
    rm -r "$apt"
    find "$1" -lname '/*' | while read -r link; do ln -sfnr "$1$(readlink "$link")" "$link"; done
}
