#!/bin/sh
# The package's postinst, prerm and postrm. The service is never enabled for you, and its data is never removed.
set -eu
if [ -n "${DPKG_ROOT:-}" ] || [ ! -d /run/systemd/system ]; then
    exit 0
fi

case $DPKG_MAINTSCRIPT_NAME:$1 in
postinst:configure)
    systemctl daemon-reload
    systemctl try-restart coppice.service
    ;;
prerm:remove) systemctl disable --now coppice.service ;;
postrm:remove) systemctl daemon-reload ;;
esac
