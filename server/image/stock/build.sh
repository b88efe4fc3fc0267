#!/bin/sh
# Makes root.tar in the current folder, by running the script $1 of the folder recipe inside a Debian tree: the
# tarball $2, or else a minimal one. The server shows every line printed here, and reports the first that starts
# with "E: ". It gives this script mount and PID namespaces of its own, and names the host's certificates.
set -eu

fail() {
    echo "E: $*"
    exit 1
}

# Prints the host's Debian mirrors, if it has any. The list stays in the image, so it carries no passwords.
# shellcheck disable=SC2016 # apt expands these fields
list_mirrors() {
    apt-get indextargets --format '$(CODENAME) $(REPO_URI)' \
        'Origin: Debian' 'Identifier: Packages' 'Component: main' 2>/dev/null |
        awk -v release="$release" '
            sub(/^[a-z]+/, release, $1) && $1 ~ "^" release "(-updates|-security)?$" && !seen[$1]++ {
                sub("://[^/]*@", "://", $2)
                print "deb", $2, $1, "main"
            }'
}

# Gathers, for use inside the tree too, the host's settings that say how to reach the mirrors.
copy_network_settings() {
    mkdir -p host/netrc.d
    cp -L "$SSL_CERT_FILE" host/certificates.pem || fail "this host has no certificates in $SSL_CERT_FILE"
    : >host/apt.conf
    command -v apt-config >/dev/null || return 0
    apt-config dump | grep -iE '^Acquire::(https?::|Retries |Check-Valid-Until |Check-Date |ForceIPv)' >host/apt.conf || true
    netrc='' netrc_parts=''
    eval "$(apt-config shell netrc Dir::Etc::netrc/f netrc_parts Dir::Etc::netrcparts/d)"
    cp -L "$netrc" "$netrc_parts"*.conf host/netrc.d 2>/dev/null || true
}

# Fedora has debootstrap alone, which takes three times as long. Neither makes device nodes in these modes, so
# they also suit root of a user namespace.
make_minimal_tree() {
    release=$(cat recipe/release)
    list_mirrors >sources.list
    if command -v mmdebstrap >/dev/null; then
        set --
        while read -r mirror; do set -- "$@" "$mirror"; done <sources.list
        TMPDIR=$PWD mmdebstrap --mode=unshare --variant=minbase --aptopt="$PWD/host/apt.conf" \
            --keyring=/usr/share/keyrings/debian-archive-keyring.gpg \
            --aptopt="Dir::Etc::netrcparts \"$PWD/host/netrc.d\"" "$release" root "$@" </dev/null
        rm root/etc/apt/apt.conf.d/99mmdebstrap
    elif command -v debootstrap >/dev/null; then
        # shellcheck disable=SC2046 # no mirror is no argument
        container=lxc debootstrap --force-check-gpg --variant=minbase "$release" root \
            $(awk -v release="$release" '$3 == release { print $2 }' sources.list)
        [ ! -s sources.list ] || cp sources.list root/etc/apt
    else
        fail "mmdebstrap is missing: run 'apt-get install mmdebstrap', or 'dnf install debootstrap'"
    fi
}

# The mounts end with the shell that makes them.
# shellcheck disable=SC2016 # that shell expands it
enter='mount -t tmpfs -o mode=755 none root/dev && mount -t tmpfs none root/tmp && mount -t proc none root/proc
    for device in null zero full random urandom; do
        : >root/dev/$device && mount --bind /dev/$device root/dev/$device
    done
    ln -s /proc/self/fd root/dev/fd && mkdir -m 1777 root/dev/shm && cp -r host recipe root/tmp
    chroot root /bin/sh /tmp/recipe/layer.sh "$1"'

copy_network_settings
if [ $# = 2 ]; then
    echo "unpacking the image below it"
    mkdir root && tar -x -p --numeric-owner -f "$2" -C root
else
    make_minimal_tree
fi
cp -L --remove-destination /etc/hosts /etc/resolv.conf root/etc || true
unshare --mount --pid --fork --kill-child sh -euc "$enter" enter "$1" || fail "$1 failed; the server's log has its output"

# Replace what came from the host. sudo complains unless the hostname resolves.
rm -f root/etc/hostname root/etc/hosts root/etc/resolv.conf
: >root/etc/resolv.conf
echo coppice >root/etc/hostname
printf '127.0.0.1\tlocalhost\n127.0.1.1\tcoppice\n::1\tlocalhost ip6-localhost ip6-loopback\n' >root/etc/hosts
echo "packing the image"
tar -c --numeric-owner --exclude='./dev/*' -f root.tar -C root .
# Before the server syncs the disk, which would write it all out.
rm -rf --one-file-system root
