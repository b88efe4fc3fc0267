#!/bin/sh
# Lets rootless containers run. It follows hook.sh, and runs whenever that does.

# As set-user-ID programs these would need CAP_SYS_ADMIN, which root in a sandbox lacks.
for kind in u g; do
    if [ -u /usr/bin/new${kind}idmap ] && PATH=$PATH:/usr/sbin:/sbin setcap cap_set${kind}id=ep /usr/bin/new${kind}idmap 2>/dev/null; then
        chmod u-s /usr/bin/new${kind}idmap
    fi
done

# A nested network has only a loopback.
if [ -x /usr/bin/podman ] && [ ! -e /etc/containers/containers.conf.d/coppice.conf ]; then
    mkdir -p /etc/containers/containers.conf.d
    printf '%s\n' '[containers]' 'netns = "host"' 'cgroups = "disabled"' >/etc/containers/containers.conf.d/coppice.conf
fi
