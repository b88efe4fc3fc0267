#!/bin/sh
# Installs under DESTDIR and PREFIX, through sudo only if that cannot be written without it.
set -eu
program=$1 prefix=$2 folder=${3:-}$2
stage=$(mktemp -d)
trap 'rm -rf "$stage"' EXIT
scripts/package/stage.sh "$program" "$prefix" "$stage/files"

sudo=sudo
if mkdir -p "$folder/bin" 2>/dev/null && [ -w "$folder/bin" ]; then
    sudo=''
fi
# install replaces a file by a new one, so a server that is running carries on.
$sudo install -D -m 755 "$stage/files/bin/coppice" "$folder/bin/coppice"
(cd "$stage/files" && find lib share -type f) | while read -r file; do
    $sudo install -D -m 644 "$stage/files/$file" "$folder/$file"
done
echo "installed $folder/bin/coppice, with its service, man page, completion and manual"
