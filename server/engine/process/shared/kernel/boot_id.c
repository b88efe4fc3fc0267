#include "engine/process/shared/kernel/boot_id.h"

#include "coppice/fs.h"

#include <fcntl.h>
#include <string.h>
#include <sys/mount.h>
#include <sys/random.h>
#include <sys/stat.h>

/* Any folder will do that the sandbox cannot have changed. It is covered only for a moment. */
#define SCRATCH "/proc/sys/fs"

struct boot_id boot_id_new(void)
{
    struct boot_id id;
    if (getrandom(id.bytes, sizeof id.bytes, 0) != sizeof id.bytes)
        abort();
    /* The marks of a random UUID. */
    id.bytes[6] = 0x40 | (id.bytes[6] & 0x0f);
    id.bytes[8] = 0x80 | (id.bytes[8] & 0x3f);
    return id;
}

int boot_id_show(const struct boot_id *id, struct error *err)
{
    if (memcmp(id, &(struct boot_id){0}, sizeof *id) == 0)
        return 0;
    scoped_buffer struct buffer text = {0};
    for (size_t i = 0; i < sizeof id->bytes; i++)
        buffer_printf(&text, "%s%02x", i >= 4 && i <= 10 && i % 2 == 0 ? "-" : "", id->bytes[i]);
    buffer_append_text(&text, "\n");

    if (mount("boot_id", SCRATCH, "tmpfs", MS_NOSUID | MS_NODEV | MS_NOEXEC, NULL) < 0)
        return error_errno(err, "make room for the boot ID");
    if (write_file_at(AT_FDCWD, SCRATCH "/id", text.data, text.length, 0444, err) < 0)
        return error_result(err);
    struct mount_attr read_only = {.attr_set = MOUNT_ATTR_RDONLY};
    if (mount(SCRATCH "/id", BOOT_ID_PATH, NULL, MS_BIND, NULL) < 0 || chmod(BOOT_ID_PATH, 0444) < 0 ||
        mount_setattr(AT_FDCWD, BOOT_ID_PATH, 0, &read_only, sizeof read_only) < 0 ||
        umount2(SCRATCH, MNT_DETACH) < 0)
        return error_errno(err, "show the boot ID");
    return 0;
}
