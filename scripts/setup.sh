#!/bin/sh
# Installs the Debian packages that one kind of work needs, and does nothing if they are all there.
set -eu

group=${1:-}
case $group in
build)
    packages='gcc libc6-dev pkgconf ca-certificates mmdebstrap debian-archive-keyring skopeo uidmap
        libarchive-dev libcjson-dev libgit2-dev
        libseccomp-dev libslirp-dev libsqlite3-dev libssl-dev libuv1-dev libwebsockets-dev zlib1g-dev'
    # Node from elsewhere is welcome, and may conflict with Debian's.
    command -v npm >/dev/null || packages="$packages nodejs npm"
    ;;
python) packages='python3 python3-venv ca-certificates patch git iproute2' ;;
released) packages='libhttp-parser-dev' ;;
unit) packages='libcriterion-dev' ;;
fuzz) packages='clang libclang-rt-dev llvm' ;;
images) packages='busybox-static xfsprogs' ;;
microvm) packages='qemu-system-x86 e2fsprogs lz4 xz-utils zstd' ;;
browser) packages='chromium fonts-dejavu-core' ;;
package) packages='dpkg-dev' ;;
package-tests) packages='man-db systemd dbus curl' ;;
lint) packages='clang-format clang-tidy shellcheck' ;;
*)
    echo "usage: $0 build|python|released|unit|fuzz|images|microvm|browser|package|package-tests|lint" >&2
    exit 2
    ;;
esac

if ! command -v apt-get >/dev/null; then
    printf 'setup: this host has no apt; make sure that it has the likes of: %s\n' "$packages" >&2
    exit 0
fi

as_root() {
    if [ "$(id -u)" = 0 ]; then
        "$@"
    elif command -v sudo >/dev/null; then
        sudo --preserve-env=http_proxy,https_proxy,no_proxy "$@"
    else
        echo "setup: sudo is missing, so run this as root: $*" >&2
        exit 1
    fi
}

update_lists() {
    as_root apt-get -qq update || echo "setup: some package lists could not be updated" >&2
}

# make runs several groups at once, and apt takes one caller at a time.
exec 9<"$0"
flock 9

# The server finds its image's sources in apt's lists, which containers often lack.
if [ "$group" = build ]; then
    [ -n "$(apt-get indextargets)" ] || update_lists
    llhttp=$(apt-cache pkgnames libllhttp-dev)
    packages="$packages ${llhttp:-node-llhttp}"
fi

missing=''
for package in $packages; do
    status=$(dpkg-query --show --showformat='${db:Status-Status}\n' "$package" 2>/dev/null | sort -u)
    [ "$status" = installed ] || missing="$missing $package"
done

if [ -n "$missing" ]; then
    update_lists
    echo "setup: installing$missing"
    # shellcheck disable=SC2086 # one argument for each package
    as_root env DEBIAN_FRONTEND=noninteractive \
        apt-get -qq -o DPkg::Lock::Timeout=300 -o Dpkg::Use-Pty=0 install --no-install-recommends $missing
fi
