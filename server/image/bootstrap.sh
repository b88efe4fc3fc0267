#!/bin/sh
# Makes root.tar in the current folder, from packages.txt and customize.sh beside it and the host's Debian
# package sources. The server shows every line printed here, and reports the first that starts with "E: ".
set -eu

fail() {
    echo "E: $*"
    exit 1
}

command -v apt-get >/dev/null ||
    fail "images are built with apt, which this host lacks: copy the cache's tarballs folder from a Debian host"
command -v mmdebstrap >/dev/null || fail "mmdebstrap is missing: run 'apt-get install mmdebstrap'"

# shellcheck disable=SC2016 # apt expands these fields
apt-get indextargets --format '$(CODENAME) $(REPO_URI) $(RELEASE)' \
    'Origin: Debian' 'Identifier: Packages' 'Component: main' >repositories

# Prefer the host's own release, in case it lists several.
host_release=$(sed -n 's/^VERSION_CODENAME=//p' /etc/os-release)
release=$(awk -v host="$host_release" '
    $1 !~ /-/ && (chosen == "" || $1 == host) { chosen = $1 }
    END { print chosen }' repositories)
[ -n "$release" ] ||
    fail "apt knows no Debian package source: add one under /etc/apt and run 'apt-get update'"

# This list stays in the image, so it carries no passwords. They reach apt through netrc files.
awk -v release="$release" '
    $1 ~ "^" release "(-updates|-security)?$" && !seen[$0]++ {
        sub("://[^/]*@", "://", $2)
        print "deb", $2, $3, "main"
    }' repositories >sources.list

# mmdebstrap ignores the host's apt settings. Pass on those that say how to reach the sources.
netrc='' netrc_parts=''
eval "$(apt-config shell netrc Dir::Etc::netrc/f netrc_parts Dir::Etc::netrcparts/d)"
{
    apt-config dump | grep -iE '^Acquire::(https?::|Retries |Check-Valid-Until |Check-Date |ForceIPv)' || true
    echo "Dir::Etc::netrc \"$netrc\";"
    echo "Dir::Etc::netrcparts \"$netrc_parts\";"
} >apt.conf

# The manual's empty folders stay, because Java and PostgreSQL fail to install without them.
# The unshare mode needs no device nodes, so it also suits root of a user namespace.
# shellcheck disable=SC2016 # the hook's shell expands $1
TMPDIR=$PWD mmdebstrap --mode=unshare --variant=minbase --skip=cleanup/run \
    --include="$(paste -sd, packages.txt)" \
    --aptopt="$PWD/apt.conf" \
    --dpkgopt='path-exclude=/usr/share/doc/*' \
    --dpkgopt='path-include=/usr/share/doc/*/copyright' \
    --dpkgopt='path-exclude=/usr/share/info/*' \
    --dpkgopt='path-exclude=/usr/share/locale/*' \
    --dpkgopt='path-exclude=/usr/share/man/*' \
    --dpkgopt='path-include=/usr/share/man/man[1-8]' \
    --customize-hook='chroot "$1" /bin/sh <customize.sh' \
    "$release" root.tar - <sources.list
