#!/bin/sh
# `make test-service`: installs the package under a real systemd, and takes the service through its life.
#     service.sh PACKAGE CACHE
set -eu
package=$1 cache=$2

fail() {
    echo "service: $*" >&2
    exit 1
}

# Compares what a command prints.
expect() {
    wanted=$1
    shift
    found=$("$@") || true
    [ "$found" = "$wanted" ] || fail "$* printed '$found', not '$wanted'"
}

boot_systemd() {
    mkdir -p /var/log/apt /var/cache/apt/archives/partial /var/lib/apt/lists/partial /var/tmp/data
    mkdir -p /var/lib/coppice /var/cache/coppice
    mount --bind /var/tmp/data /var/lib/coppice # the root is an overlay, which cannot hold a data folder
    mount --bind "$cache" /var/cache/coppice    # there is no network to build an image from
    rm -rf /etc/fstab /etc/systemd/system/*
    # It would empty /tmp, where the checkout may be.
    ln -s /dev/null /etc/systemd/system/systemd-tmpfiles-setup.service
    container='test' unshare --pid --fork --mount-proc sh -c \
        'mount -t tmpfs run /run && exec /lib/systemd/systemd --unit=basic.target --show-status=no' &
    until systemd=$(tr -d ' ' </proc/$!/task/$!/children) && [ -S "/proc/$systemd/root/run/systemd/private" ]; do
        sleep 0.05
    done
}

await_ready() {
    until coppice run base true 2>/dev/null; do
        systemctl --quiet is-active coppice || fail "the service is not running"
        sleep 0.2
    done
}

count() {
    coppice exec "$1" sh -c 'echo >ask && cat answer'
}

resume() {
    expect paused recorded state "$1"
    curl -fsS -o /dev/null -H "Authorization: Bearer $COPPICE_API_KEY" "$COPPICE_URL/v1/sandboxes/$1/resume" -d '{}'
}

recorded() {
    coppice sql "SELECT $1 FROM nodes WHERE id = ?" "$2" | tail -n 1
}

[ -e /busybox ] || fail "this changes the whole machine: run it by 'make test-service'"
if [ ! -d /run/systemd/system ]; then
    boot_systemd
    exec nsenter --target "$systemd" --mount --pid --wd="$PWD" "$(realpath "$0")" "$@"
fi
trap 'journalctl --no-pager -o cat -u coppice' EXIT

echo 'service: installing starts nothing'
apt-get -qq -o Dpkg::Use-Pty=0 install --no-install-recommends "$package"
expect inactive systemctl is-active coppice
expect disabled systemctl is-enabled coppice

echo 'service: started from a shell, it gets a scope of its own'
systemctl start dbus
said=$(systemd-run --quiet --scope sh -c 'coppice doctor --data /var/tmp/data/doctor; true' | grep ' limits')
case $said in ok*) ;; *) fail "doctor said: $said" ;; esac

echo 'service: it forks, under the limits of its settings'
printf 'COPPICE_PROCESSES=77\nCOPPICE_EGRESS=off\n' >>/etc/default/coppice
systemctl enable --now coppice
export COPPICE_DATA=/var/lib/coppice
await_ready
eval "$(coppice env --data /var/lib/coppice)"
parent=$(coppice run base)
# shellcheck disable=SC2016 # the sandbox's shell counts
coppice exec "$parent" sh -c 'mkfifo ask answer; while read -r _ <ask; do echo $((n += 1)) >answer; done >/dev/null 2>&1 &'
expect 1 count "$parent"
child=$(coppice fork "$parent")
expect 2 count "$child"
expect 77 sh -c 'sort -u /sys/fs/cgroup/system.slice/coppice.service/coppice.*/*/pids.max'

echo 'service: a stop pauses, and the sandboxes go on after a start'
systemctl stop coppice
expect success systemctl show --value -p Result coppice
systemctl start coppice
await_ready
resume "$child"
expect 3 count "$child"

echo 'service: an upgrade and a reload restart it in place, and pause nothing'
resume "$parent"
server=$(systemctl show --value -p MainPID coppice)
dpkg --install "$package"
until [ "$(readlink "/proc/$server/exe")" = /usr/bin/coppice ]; do sleep 0.2; done
await_ready
expect 4 count "$child"
systemctl reload coppice
until [ "$(journalctl -o cat -u coppice | grep -c 'sandboxes adopted')" = 2 ]; do sleep 0.2; done
await_ready
expect 2 count "$parent"

echo 'service: it comes back after a crash'
coppice exec "$child" sh -c 'echo unsynced >last'
systemctl kill --kill-whom=main --signal=KILL coppice
until [ "$(systemctl show --value -p NRestarts coppice)" = 1 ] && systemctl --quiet is-active coppice; do sleep 0.2; done
await_ready
if [ -n "$(systemctl show --value -p DelegateSubgroup coppice)" ]; then
    expect 5 count "$child"
else
    expect 'the server stopped unexpectedly' recorded end_reason "$child"
    expect unsynced coppice exec "$(coppice run "recovered-$child")" cat last
fi

echo 'service: purging stops it and keeps the data'
dpkg --purge coppice
expect inactive systemctl is-active coppice
expect '' find /etc -name 'coppice*'
[ -s /var/lib/coppice/lineage.db ] || fail "the data is gone"
echo 'service: passed'
