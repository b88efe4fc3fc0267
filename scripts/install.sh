#!/bin/sh
# Copies a program into a folder, through sudo only if the folder cannot be written without it.
set -eu
program=$1 folder=$2

if mkdir -p "$folder" 2>/dev/null && [ -w "$folder" ]; then
    install -m 755 "$program" "$folder"
else
    sudo install -D -m 755 -t "$folder" "$program"
fi
echo "installed $folder/${program##*/}"
