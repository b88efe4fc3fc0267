#!/bin/sh
# Lays out all that is installed, in a folder that stands for PREFIX.
set -eu
program=$1 prefix=$2 stage=$3
umask 022

rm -rf "$stage"
mkdir -p "$stage/bin" "$stage/lib/systemd/system" "$stage/share/man/man1" "$stage/share/doc/coppice" \
    "$stage/share/bash-completion/completions"
install -s "$program" "$stage/bin/coppice"
PREFIX=$prefix awk '{ at = index($0, "@PREFIX@") } at { $0 = substr($0, 1, at - 1) ENVIRON["PREFIX"] substr($0, at + 8) } 1' \
    scripts/package/coppice.service >"$stage/lib/systemd/system/coppice.service"
"$program" --man-page >"$stage/share/man/man1/coppice.1"
gzip -9n "$stage/share/man/man1/coppice.1"
"$program" --bash-completion >"$stage/share/bash-completion/completions/coppice"
cp -R --no-preserve=mode README.md LICENSE docs "$stage/share/doc/coppice"
