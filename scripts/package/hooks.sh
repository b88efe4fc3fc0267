#!/bin/sh
# The package's postinst, prerm and postrm. The service is never enabled for you, and its data is never removed.
set -eu
if [ -n "${DPKG_ROOT:-}" ] || [ ! -d /run/systemd/system ]; then
    exit 0
fi

case $DPKG_MAINTSCRIPT_NAME:$1 in
postinst:configure)
    systemctl daemon-reload
    # SIGUSR2, which is bit 11, would kill a server of the last release.
    caught=$(sed -n 's/^SigCgt:.*\(...\)$/\1/p' "/proc/$(systemctl show --value -p MainPID coppice.service)/status" 2>/dev/null) || true
    if [ $((0x${caught:-0} & 0x800)) -ne 0 ]; then
        systemctl reload coppice.service
    else
        systemctl try-restart coppice.service
    fi
    ;;
prerm:remove) systemctl disable --now coppice.service ;;
postrm:remove) systemctl daemon-reload ;;
esac
