#!/bin/sh
# Lets rootless containers run. It follows hook.sh, and runs whenever that does.

# As set-user-ID programs these would need CAP_SYS_ADMIN, which root in a sandbox lacks.
for kind in u g; do
    if [ -u /usr/bin/new${kind}idmap ] && PATH=$PATH:/usr/sbin:/sbin setcap cap_set${kind}id=ep /usr/bin/new${kind}idmap 2>/dev/null; then
        chmod u-s /usr/bin/new${kind}idmap
    fi
done

# A nested network has only a loopback. And crun gives up unless /sys/fs/cgroup is a cgroup2 or a tmpfs, which it is
# not on a host with version 1; podman runs it where it may mount one.
if [ -x /usr/bin/podman ] && [ ! -e /etc/containers/containers.conf.d/coppice.conf ]; then
    mkdir -p /etc/containers/containers.conf.d
    cat >/etc/containers/containers.conf.d/coppice.conf <<'END'
[containers]
netns = "host"
cgroups = "disabled"

[engine.runtimes]
crun = ["/usr/lib/coppice/crun"]
END
    # podman 5 gives up where overlays are refused.
    [ -e /etc/containers/storage.conf ] ||
        printf '%s\n' '[storage]' 'driver = "vfs"' 'runroot = "/run/containers/storage"' \
            'graphroot = "/var/lib/containers/storage"' >/etc/containers/storage.conf
fi
if [ -x /usr/bin/crun ]; then
    cat >/usr/lib/coppice/crun <<'END'
#!/bin/sh
PATH=/usr/bin:/bin
case $(stat -fc %T /sys/fs/cgroup) in fuse*) mount -t tmpfs cgroups /sys/fs/cgroup ;; esac
exec crun "$@"
END
    chmod 755 /usr/lib/coppice/crun
fi
