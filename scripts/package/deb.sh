#!/bin/sh
# Makes a Debian package, for the release of Debian that the program was built on.
set -eu
program=$1 package=$2
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
root=$work/debian/coppice
umask 022

scripts/package/stage.sh "$program" /usr "$root/usr"
mv "$root/usr/share/doc/coppice/LICENSE" "$root/usr/share/doc/coppice/copyright"
ln -s copyright "$root/usr/share/doc/coppice/LICENSE"
install -D -m 644 scripts/package/defaults "$root/etc/default/coppice"
mkdir "$root/DEBIAN"
for hook in postinst prerm postrm; do
    install scripts/package/hooks.sh "$root/DEBIAN/$hook"
done
echo /etc/default/coppice >"$root/DEBIAN/conffiles"
(cd "$root" && find usr -type f -exec md5sum {} +) >"$root/DEBIAN/md5sums"

: >"$work/debian/control"
libraries=$(cd "$work" && dpkg-shlibdeps -O debian/coppice/usr/bin/coppice)
version=$("$program" --version)
cat >"$root/DEBIAN/control" <<END
Package: coppice
Version: ${version#coppice }
Architecture: $(dpkg --print-architecture)
Maintainer: The Coppice maintainers
Installed-Size: $(du -sk "$root" | cut -f1)
Depends: ${libraries#*=}, libwebsockets-evlib-uv, mmdebstrap, debian-archive-keyring, apt, ca-certificates
Recommends: skopeo, uidmap
Suggests: qemu-system-x86, e2fsprogs, lz4, xz-utils, zstd, bash-completion
Section: admin
Priority: optional
Description: sandbox server that forks running sandboxes
 Coppice forks warm sandboxes for AI agents copy-on-write, with their memory,
 processes and files. E2B's SDKs work against it unchanged.
END
dpkg-deb --root-owner-group -Zgzip --build "$root" "$package" >/dev/null
echo "built $package"
