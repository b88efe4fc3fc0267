#!/bin/sh
# Lets any user upgrade or remove what another installed with pip or npm. It follows hook.sh.

# A default ACL takes the umask's place for all that is made below a folder. Its bytes say rwx for everyone.
if command -v python3 >/dev/null; then
    python3 -I -c '
import contextlib, os, struct, sysconfig
everyone = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", tag, 7, -1) for tag in (1, 4, 32))
for folder in sysconfig.get_path("purelib"), "/usr/local/lib/node_modules":
    with contextlib.suppress(OSError):
        if os.stat(folder).st_mode & 2:
            os.setxattr(folder, "system.posix_acl_default", everyone)
' || true
fi
