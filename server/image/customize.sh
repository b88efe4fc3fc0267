#!/bin/sh
# Runs inside the new tree once its packages are installed. Any change here makes a new image.
set -eu

useradd --uid 1000 --user-group --create-home --shell /bin/bash user
echo 'user ALL=(ALL:ALL) NOPASSWD: ALL' >/etc/sudoers.d/user
chmod 0440 /etc/sudoers.d/user

# useradd's own choice lies beyond a sandbox's 65,536 IDs.
echo 'user:1001:64535' | tee /etc/subuid >/etc/subgid

# A program that demands CAP_NET_RAW cannot start in a sandbox, and ping needs no privilege there.
chmod u-s /usr/bin/ping
[ -z "$(getcap /usr/bin/ping)" ] || setcap -r /usr/bin/ping

# A sandbox is disposable, so pip may install outside a virtual environment.
rm -f /usr/lib/python3*/EXTERNALLY-MANAGED

# Replace what came from the host. sudo complains unless the hostname resolves.
rm -f /etc/hostname /etc/hosts /etc/resolv.conf /etc/machine-id /etc/apt/apt.conf.d/99mmdebstrap
echo coppice >/etc/hostname
printf '127.0.0.1\tlocalhost\n127.0.1.1\tcoppice\n::1\tlocalhost ip6-localhost ip6-loopback\n' >/etc/hosts
: >/etc/resolv.conf
find /var/log -type f -delete

# The engine gives each sandbox its ID as the domain name, so the link is right in every fork.
mkdir -p /run/coppice
ln -s /proc/sys/kernel/domainname /run/coppice/sandbox-id
