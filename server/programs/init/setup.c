/* Makes a guest look like a sandbox of the process engine. */
#include "coppice/egress.h"
#include "coppice/engine.h"
#include "coppice/fs.h"
#include "programs/init/guest.h"

#include <fcntl.h>
#include <glob.h>
#include <net/if.h>
#include <net/route.h>
#include <netinet/in.h>
#include <sched.h>
#include <signal.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mount.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/xattr.h>

#define HOSTNAME "coppice"
#define MAX_DESCRIPTORS 65536
#define EXT4_UUID_OFFSET 0x468
#define EXT4_UUID_BYTES 16

static void mount_at(const char *source, const char *target, const char *type, unsigned long flags,
                     const char *options)
{
    char action[64] = "mount ";
    mkdir(target, 0755);
    must(mount(source, target, type, flags, options) == 0, strncat(action, target, 50));
}

static void set(const char *path, const char *value)
{
    write_file_at(AT_FDCWD, path, value, strlen(value), 0644, &(struct error){0});
}

bool has_virtio_device(unsigned type)
{
    glob_t paths = {0};
    scoped_buffer struct buffer text = {0};
    bool found = false;
    glob("/sys/bus/virtio/devices/*/device", 0, NULL, &paths);
    for (size_t i = 0; i < paths.gl_pathc; i++)
        found |= read_file_at(AT_FDCWD, paths.gl_pathv[i], 64, &text, &(struct error){0}) == 0 &&
                 strtoul(text.data, NULL, 16) == type;
    globfree(&paths);
    return found;
}

/* Their names give their order. */
static void load_modules(void)
{
    glob_t paths = {0};
    glob("/*.ko", 0, NULL, &paths);
    for (size_t i = 0; i < paths.gl_pathc; i++) {
        scoped_fd int fd = open(paths.gl_pathv[i], O_RDONLY | O_CLOEXEC);
        /* The gateway takes whole frames, so a card must not leave checksums and segments to the host. */
        const char *options = strstr(paths.gl_pathv[i], "virtio_net") ? "csum=0" : "";
        if (!strstr(paths.gl_pathv[i], "vsock") || has_virtio_device(VIRTIO_VSOCK))
            must(syscall(SYS_finit_module, fd, options, 0) == 0 || errno == EEXIST, "load a module");
        unlink(paths.gl_pathv[i]);
    }
    globfree(&paths);
}

void kernel_prepare(void)
{
    mount_at("dev", "/dev", "devtmpfs", MS_NOSUID, NULL);
    mount_at("proc", "/proc", "proc", 0, NULL);
    mount_at("sys", "/sys", "sysfs", 0, NULL);
    load_modules();
    /* IPv6 would announce itself, and so start a gateway. */
    set("/proc/sys/net/ipv6/conf/eth0/disable_ipv6", "1");
    set("/proc/sys/net/ipv4/ping_group_range", "0 65535");
    set("/proc/sys/net/ipv4/ip_unprivileged_port_start", "0");
    must(sethostname(HOSTNAME, strlen(HOSTNAME)) == 0, "set its name");
}

static struct sockaddr ipv4(uint32_t address)
{
    union {
        struct sockaddr_in v4;
        struct sockaddr any;
    } both = {.v4 = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(address)}};
    return both.any;
}

#define SET(name, request, ...) (ioctl(fd, request, &(struct ifreq){.ifr_name = name, __VA_ARGS__}) == 0)

void network_set_link(bool is_up)
{
    static int was_up = -1;
    if (was_up == is_up)
        return;
    was_up = is_up;
    scoped_fd int fd = socket(AF_INET, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    must(SET("lo", SIOCSIFFLAGS, .ifr_flags = IFF_UP), "bring up lo");
    if (!is_up) {
        (void)SET("eth0", SIOCSIFFLAGS, .ifr_flags = 0);
        return;
    }
    struct rtentry route = {.rt_dst = ipv4(0),
                            .rt_genmask = ipv4(0),
                            .rt_gateway = ipv4(EGRESS_GATEWAY),
                            .rt_flags = RTF_UP | RTF_GATEWAY};
    must(SET("eth0", SIOCSIFMTU, .ifr_mtu = EGRESS_MTU) &&
             SET("eth0", SIOCSIFADDR, .ifr_addr = ipv4(EGRESS_GUEST)) &&
             SET("eth0", SIOCSIFNETMASK, .ifr_netmask = ipv4(EGRESS_NETMASK)) &&
             SET("eth0", SIOCSIFFLAGS, .ifr_flags = IFF_UP) && ioctl(fd, SIOCADDRT, &route) == 0,
         "configure eth0");
}

/* Some monitors number their disks backwards. The image is the read-only one. */
static const char *disk_device(size_t number)
{
    static const char *const devices[] = {"/dev/vda", "/dev/vdb", "/dev/vdc"};
    scoped_buffer struct buffer read_only = {0};
    must(read_file_at(AT_FDCWD, "/sys/block/vda/ro", 8, &read_only, &(struct error){0}) == 0,
         "find its disks");
    size_t last = access(devices[2], F_OK) == 0 ? 2 : 1;
    return number > last ? NULL : devices[read_only.data[0] == '1' ? number : last - number];
}

void mount_disks(void)
{
    mount_at(disk_device(0), IMAGE_MOUNT, "ext4", MS_RDONLY, NULL);
    mount_at(disk_device(1), OWN_MOUNT, "ext4", MS_NOATIME, "noinit_itable,discard");
    const char *second = disk_device(2);
    if (second)
        mount_at(second, SECOND_MOUNT, "ext4", MS_RDONLY, NULL);
}

bool image_disk_is_unchanged(void)
{
    static _Alignas(4096) char block[4096];
    static char first_uuid[EXT4_UUID_BYTES];
    static int fd = -1;
    bool is_first = fd < 0;
    if (is_first)
        fd = open(disk_device(0), O_RDONLY | O_DIRECT | O_CLOEXEC);
    must(pread(fd, block, sizeof block, 0) == sizeof block, "read its root disk");
    if (is_first)
        memcpy(first_uuid, block + EXT4_UUID_OFFSET, sizeof first_uuid);
    return memcmp(first_uuid, block + EXT4_UUID_OFFSET, sizeof first_uuid) == 0;
}

static void mount_root(void)
{
    mount_disks();
    mkdir(OWN_MOUNT "/upper", 0755);
    mkdir(OWN_MOUNT "/work", 0755);
    /* This would tie the files to one disk. Any disk of their image will do, and the engine has checked that.
     */
    removexattr(OWN_MOUNT "/upper", "trusted.overlay.origin");
    mount_at("overlay", "/sandbox", "overlay", 0,
             "lowerdir=" IMAGE_MOUNT ",upperdir=" OWN_MOUNT "/upper,workdir=" OWN_MOUNT
             "/work,redirect_dir=on,index=on");
}

static void enter_root(void)
{
    must(chdir("/sandbox") == 0 && mount(".", "/", NULL, MS_MOVE, NULL) == 0 && chroot(".") == 0,
         "enter its root");
    mount_at("proc", "/proc", "proc", MS_NOSUID | MS_NODEV, NULL);
    mount_at("sys", "/sys", "sysfs", MS_NOSUID | MS_NODEV, NULL);
    mount_at("dev", "/dev", "devtmpfs", MS_NOSUID, NULL);
    mount_at("devpts", "/dev/pts", "devpts", MS_NOSUID, "gid=5,mode=620,ptmxmode=666");
    mount_at("shm", "/dev/shm", "tmpfs", MS_NOSUID | MS_NODEV, NULL);
    static const char *const links[][2] = {{"/proc/self/fd", "/dev/fd"},
                                           {"fd/0", "/dev/stdin"},
                                           {"fd/1", "/dev/stdout"},
                                           {"fd/2", "/dev/stderr"}};
    for (size_t i = 0; i < ARRAY_LENGTH(links); i++)
        must(symlink(links[i][0], links[i][1]) == 0, "make the links in /dev");
}

static _Noreturn void become_agent(int channel_fd)
{
    int program_fd = open("/agent", O_PATH | O_CLOEXEC);
    enter_root();
    int null_fd = open("/dev/null", O_RDWR | O_CLOEXEC);
    must(setsid() >= 0 && setrlimit(RLIMIT_NOFILE, &(struct rlimit){MAX_DESCRIPTORS, MAX_DESCRIPTORS}) == 0 &&
             dup2(channel_fd, ENGINE_AGENT_CHANNEL_FD) >= 0,
         "prepare its agent");
    for (int fd = STDIN_FILENO; fd <= STDERR_FILENO; fd++)
        dup2(null_fd, fd);
    fexecve(program_fd, (char *[]){"coppice-agent", NULL}, (char *[]){NULL});
    _exit(EXIT_FAILURE);
}

int agent_start(void)
{
    int ends[2];
    mount_root();
    must(socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) == 0, "make its agent's channel");
    pid_t pid = (pid_t)syscall(SYS_clone, CLONE_NEWPID | CLONE_NEWNS | SIGCHLD, NULL, NULL, NULL, 0);
    must(pid >= 0, "start its agent");
    if (pid == 0)
        become_agent(ends[1]);
    close(ends[1]);
    return ends[0];
}
