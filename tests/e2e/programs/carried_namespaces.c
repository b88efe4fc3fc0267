#include "namespaces.h"

#include <net/if.h>
#include <netinet/in.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <sys/utsname.h>

static int proc_fd;

/* The lines of a task's status that say who it is, at every level. */
static void describe_self(char text[static 1024])
{
    static const char *const keys[] = {
        "PPid:", "Uid:", "Gid:", "Groups:", "NStgid:", "NSpid:", "NSpgid:", "NSsid:", "Cap"};
    FILE *status = fdopen(openat(proc_fd, "thread-self/status", O_RDONLY), "r");
    CHECK(status != NULL);
    *text = '\0';
    for (char line[256]; fgets(line, sizeof line, status);)
        for (size_t i = 0; i < COUNT(keys); i++)
            if (strncmp(line, keys[i], strlen(keys[i])) == 0)
                text = stpcpy(text, line);
    fclose(status);
}

static int ready[2], go[2];

static void prepare(void)
{
    proc_fd = open("/proc", O_PATH);
    CHECK(pipe(ready) == 0 && pipe(go) == 0);
}

static void *stay_the_same(void *unused)
{
    char before[1024], after[1024], byte;
    describe_self(before);
    CHECK(write(ready[1], "r", 1) == 1 && read(go[0], &byte, 1) == 1);
    describe_self(after);
    CHECK(strcmp(before, after) == 0 && write(ready[1], "d", 1) == 1);
    return unused;
}

static void stay_the_same_with_threads(void)
{
    pthread_t threads[2];
    for (size_t i = 0; i < COUNT(threads); i++) {
        /* Which leaves a gap among the numbers. */
        CHECK(system("true") == 0 && pthread_create(&threads[i], NULL, stay_the_same, NULL) == 0);
    }
    stay_the_same(NULL);
    for (size_t i = 0; i < COUNT(threads); i++)
        pthread_join(threads[i], NULL);
}

static void fork_point_of(int tasks)
{
    char byte;
    for (int i = 0; i < tasks; i++)
        CHECK(read(ready[0], &byte, 1) == 1);
    fork_point();
    for (int i = 0; i < tasks; i++)
        put(go[1], "g");
    alarm(20);
    for (int i = 0; i < tasks; i++)
        CHECK(read(ready[0], &byte, 1) == 1);
}

static void threads_in_a_user_namespace(void)
{
    prepare();
    pid_t child = fork();
    if (child == 0) {
        nest(0);
        write_file("/proc/sys/user/max_user_namespaces", "3");
        CHECK(prctl(PR_CAPBSET_DROP, 21, 0, 0, 0) == 0);
        stay_the_same_with_threads();
        CHECK(getuid() == 0 && file_has("/proc/self/setgroups", "deny\n"));
        _exit(!file_has("/proc/sys/user/max_user_namespaces", "3\n"));
    }
    fork_point_of(3);
    CHECK(exits_well(child));
}

static void a_user_namespace_that_is_mapped_afterwards(void)
{
    CHECK(unshare(CLONE_NEWUSER) == 0);
    fork_point();
    CHECK(getuid() == 65534);
    write_file("/proc/self/uid_map", "7 1000 1");
    CHECK(getuid() == 7);
}

static void as_root_several_users_in_a_user_namespace(void)
{
    prepare();
    pid_t child = fork();
    char byte, path[32];
    if (child == 0) {
        CHECK(unshare(CLONE_NEWUSER | CLONE_NEWPID) == 0 && write(ready[1], "r", 1) == 1 &&
              read(go[0], &byte, 1) == 1);
        go_on_in_child();
        if (fork() == 0)
            CHECK(syscall(SYS_setgroups, 2, (gid_t[]){3, 104}) == 0 && setgid(101) == 0 && setuid(5) == 0);
        stay_the_same(NULL);
        _exit(wait(NULL) < 0 && getpid() == 1);
    }
    CHECK(read(ready[0], &byte, 1) == 1);
    for (const char *kind = "ug"; *kind; kind++) {
        snprintf(path, sizeof path, "/proc/%d/%cid_map", child, *kind);
        write_file(path, "0 0 1\n1 2000 10\n100 3000 10\n");
    }
    put(go[1], "g");
    fork_point_of(2);
    CHECK(exits_well(child));
}

/* The folder's owner is not mapped, so no process inside could enter it again. */
static void as_root_a_working_folder_that_is_closed_to_it(void)
{
    prepare();
    CHECK(mkdir("closed", 0700) == 0 && chown("closed", 1000, 1000) == 0 && chdir("closed") == 0);
    pid_t child = fork();
    if (child == 0) {
        nest(CLONE_NEWPID);
        CHECK(chdir(".") < 0 && errno == EACCES);
        go_on_in_child();
        CHECK(fork() >= 0);
        stay_the_same(NULL);
        CHECK(strcmp(strrchr(getcwd(NULL, 0), '/'), "/closed") == 0);
        _exit(wait(NULL) < 0 && getpid() == 1);
    }
    fork_point_of(2);
    CHECK(exits_well(child));
}

/* The outer init is in a group from outside, and the inner one lies in a further user namespace. */
static void pid_namespaces_two_deep(void)
{
    prepare();
    pid_t child = fork();
    if (child == 0) {
        CHECK(setpgid(0, 0) == 0);
        nest(CLONE_NEWPID);
        go_on_in_child();
        pid_t inner = fork();
        if (inner == 0) {
            nest(CLONE_NEWPID | CLONE_NEWIPC | CLONE_NEWCGROUP);
            go_on_in_child();
        }
        stay_the_same_with_threads();
        _exit(inner && !exits_well(inner));
    }
    fork_point_of(6);
    CHECK(exits_well(child));
}

static void orphans_and_zombies_of_a_nested_init(void)
{
    prepare();
    nest(CLONE_NEWPID | CLONE_NEWNS);
    go_on_in_child();
    CHECK(mount("proc", "/proc", "proc", 0, NULL) == 0);
    for (int leader_stays = 0; leader_stays < 2; leader_stays++) {
        pid_t leader = fork();
        if (leader == 0) {
            CHECK(setsid() > 0);
            pid_t parent = fork();
            if (parent == 0 && fork() == 0) {
                while (getppid() != 1 || (!leader_stays && kill(getsid(0), 0) == 0))
                    usleep(1000);
                stay_the_same(NULL);
            }
            if (parent && exits_well(parent) && leader_stays)
                stay_the_same(NULL);
            _exit(0);
        }
        CHECK(leader_stays || exits_well(leader));
    }
    pid_t zombie = fork();
    if (zombie == 0)
        _exit(9);
    await_state(zombie, 'Z');
    int stat_fd = open("/proc/1/stat", O_RDONLY), pidfd = (int)syscall(SYS_pidfd_open, zombie, 0);

    fork_point_of(3);
    siginfo_t end;
    char start[3] = "";
    CHECK(waitid(P_PIDFD, (id_t)pidfd, &end, WEXITED) == 0 && end.si_pid == zombie && end.si_status == 9);
    CHECK(read(stat_fd, start, 2) == 2 && strcmp(start, "1 ") == 0 &&
          file_has("/proc/1/comm", "carried_namespa\n"));
}

static void a_parent_that_forks_into_a_pid_namespace(void)
{
    nest(CLONE_NEWPID);
    pid_t init = fork();
    if (init == 0)
        _exit(pause());
    fork_point();
    pid_t second = fork();
    if (second == 0)
        _exit(getpid() != 2);
    CHECK(exits_well(second) && kill(init, SIGKILL) == 0 && waitpid(init, NULL, 0) == init);
}

static bool is_unchanged(const char *path, const struct stat *then)
{
    struct stat now;
    return lstat(path, &now) == 0 && now.st_ino == then->st_ino && now.st_mode == then->st_mode &&
           now.st_nlink == then->st_nlink && now.st_uid == then->st_uid && now.st_size == then->st_size &&
           memcmp(&now.st_mtim, &then->st_mtim, sizeof now.st_mtim) == 0;
}

static void files_in_a_tmpfs(void)
{
    nest(CLONE_NEWNS);
    CHECK(mount("scratch", "/mnt", "tmpfs", MS_NOEXEC, "size=1m") == 0 && chdir("/mnt") == 0);
    write_file("early", "moved into a later folder");
    write_file("gap", "");
    write_file("deleted", "still open");
    CHECK(unlink("gap") == 0 && mkdir("a folder", 01770) == 0 && rename("early", "a folder/early") == 0);
    CHECK(link("a folder/early", "linked") == 0 && symlink("linked", "link") == 0 &&
          mkfifo("fifo", 0600) == 0);
    int fd = open("mapped", O_RDWR | O_CREAT, 0600), fifo = open("fifo", O_RDWR),
        deleted = open("deleted", O_RDONLY);
    CHECK(ftruncate(fd, 64 * PAGE) == 0 && unlink("deleted") == 0);
    char *shared = mmap(NULL, PAGE, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    CHECK(shared != MAP_FAILED && close(fd) == 0);
    memcpy(shared, "before", sizeof "before");
    put(fifo, "unread");
    const char *paths[] = {".", "a folder", "a folder/early", "linked", "link", "fifo", "mapped"};
    struct stat then[COUNT(paths)];
    for (size_t i = 0; i < COUNT(paths); i++)
        CHECK(lstat(paths[i], &then[i]) == 0);

    fork_point();
    for (size_t i = 0; i < COUNT(paths); i++)
        CHECK(is_unchanged(paths[i], &then[i]));
    CHECK(file_has("/mnt/link", "moved into a later folder") && gives(deleted, "still open") &&
          gives(fifo, "unread"));
    CHECK(strcmp(shared, "before") == 0);
    write_file("mapped", "after!");
    CHECK(strcmp(shared, "after!") == 0 && posix_fallocate(creat("large", 0600), 0, 2 << 20) == ENOSPC);
}

/* What was opened inside must not lead out, nor become writable. */
static void a_root_of_binds(void)
{
    CHECK(mkdir("shown", 0700) == 0 && mkdir("shown/below", 0700) == 0);
    write_file("shown/note", "shown");
    write_file("secret", "outside");
    int outside = open(".", O_PATH);
    nest(CLONE_NEWNS);
    CHECK(mount("root", "/mnt", "tmpfs", 0, NULL) == 0 && mkdir("/mnt/closed", 0700) == 0 &&
          mkdir("/mnt/open", 0700) == 0);
    CHECK(mount("shown", "/mnt/closed", NULL, MS_BIND, NULL) == 0 &&
          mount("shown", "/mnt/open", NULL, MS_BIND, NULL) == 0);
    CHECK(mount(NULL, "/mnt/closed", NULL, MS_REMOUNT | MS_BIND | MS_RDONLY, NULL) == 0);
    write_file("/mnt/data", "of a deleted file");
    write_file("/mnt/covered", "");
    CHECK(mount("/mnt/data", "/mnt/covered", NULL, MS_BIND, NULL) == 0 && unlink("/mnt/data") == 0);
    CHECK(mkdir("/mnt/proc", 0700) == 0 && mount("/proc", "/mnt/proc", NULL, MS_BIND | MS_REC, NULL) == 0);
    CHECK(chdir("/mnt") == 0 && syscall(SYS_pivot_root, ".", ".") == 0 && umount2(".", MNT_DETACH) == 0);
    CHECK(chdir("/closed/below") == 0);
    int inside = open("/closed", O_RDONLY), proc = open("/proc", O_PATH);

    fork_point();
    char folder[32];
    CHECK(getcwd(folder, sizeof folder) && strcmp(folder, "/closed/below") == 0 &&
          file_has("../note", "shown"));
    CHECK(openat(inside, "note", O_WRONLY) < 0 && errno == EROFS && creat("new", 0600) < 0 && errno == EROFS);
    CHECK(openat(inside, "../secret", O_RDONLY) < 0 && access("/home", F_OK) < 0);
    CHECK(openat(proc, "../home", O_PATH) < 0 && openat(proc, "../closed", O_PATH) >= 0);
    CHECK(file_has("/covered", "of a deleted file") && access("/data", F_OK) < 0);
    write_file("/open/new", "through the bind");
    CHECK(gives(openat(outside, "shown/new", O_RDONLY), "through the bind"));
}

static struct sockaddr_in tcp_address = {.sin_family = AF_INET, .sin_port = 0x5050, .sin_addr = {0x0100007f}};
static struct sockaddr_un local_address = {AF_UNIX, "\0the same name"};

static int listen_at(const void *address, socklen_t size)
{
    int fd = socket(((const struct sockaddr *)address)->sa_family, SOCK_STREAM, 0);
    CHECK(bind(fd, address, size) == 0 && listen(fd, 4) == 0);
    return fd;
}

static int connect_to(const void *address, socklen_t size)
{
    int fd = socket(((const struct sockaddr *)address)->sa_family, SOCK_STREAM, 0);
    CHECK(connect(fd, address, size) == 0);
    return fd;
}

static void the_same_addresses_in_two_networks(void)
{
    int tcp[2], local[2], clients[2], servers[2], waiting[2];
    for (int i = 0; i < 2; i++) {
        if (i) {
            nest(CLONE_NEWNET);
            int fd = socket(AF_INET, SOCK_DGRAM, 0);
            CHECK(ioctl(fd, SIOCSIFFLAGS, &(struct ifreq){.ifr_name = "lo", .ifr_flags = IFF_UP}) == 0);
        }
        tcp[i] = listen_at(&tcp_address, sizeof tcp_address);
        local[i] = listen_at(&local_address, sizeof local_address);
        clients[i] = connect_to(&tcp_address, sizeof tcp_address);
        servers[i] = accept(tcp[i], NULL, NULL);
        waiting[i] = connect_to(&tcp_address, sizeof tcp_address);
        put(clients[i], i ? "inner" : "outer");
        put(waiting[i], i ? "inner, waiting" : "outer, waiting");
    }
    fork_point();
    CHECK(gives(servers[0], "outer") && gives(servers[1], "inner"));
    CHECK(gives(accept(tcp[0], NULL, NULL), "outer, waiting") &&
          gives(accept(tcp[1], NULL, NULL), "inner, waiting"));
    put(connect_to(&tcp_address, sizeof tcp_address), "new");
    put(connect_to(&local_address, sizeof local_address), "local");
    CHECK(gives(accept(tcp[1], NULL, NULL), "new") && gives(accept(local[1], NULL, NULL), "local"));
}

static void sockets_in_a_tmpfs_and_behind_a_bind(void)
{
    CHECK(mkdir("shown", 0700) == 0);
    nest(CLONE_NEWNS);
    CHECK(mount("scratch", "/mnt", "tmpfs", 0, NULL) == 0 &&
          mount("shown", "/srv", NULL, MS_BIND, NULL) == 0);
    struct sockaddr_un addresses[] = {{AF_UNIX, "/mnt/socket"}, {AF_UNIX, "/srv/socket"}};
    int listeners[2], servers[2];
    for (size_t i = 0; i < 2; i++) {
        listeners[i] = listen_at(&addresses[i], sizeof *addresses);
        CHECK(chmod(addresses[i].sun_path, 0710) == 0);
        put(connect_to(&addresses[i], sizeof *addresses), "old");
        servers[i] = accept(listeners[i], NULL, NULL);
    }
    fork_point();
    for (size_t i = 0; i < 2; i++) {
        struct stat status;
        CHECK(stat(addresses[i].sun_path, &status) == 0 && status.st_mode == (S_IFSOCK | 0710) &&
              !status.st_uid);
        put(connect_to(&addresses[i], sizeof *addresses), "new");
        CHECK(gives(servers[i], "old") && gives(accept(listeners[i], NULL, NULL), "new"));
    }
}

static void a_host_name(void)
{
    nest(CLONE_NEWUTS);
    CHECK(sethostname("inner", 5) == 0 && setdomainname("own", 3) == 0);
    fork_point();
    struct utsname names;
    CHECK(uname(&names) == 0 && strcmp(names.nodename, "inner") == 0 && strcmp(names.domainname, "own") == 0);
}

static int lock_in_when_told(void *unused)
{
    char byte;
    (void)unused;
    return read(go[0], &byte, 1) != 1 || chroot("/proc/self/fdinfo") < 0 || chdir("/") < 0;
}

static pid_t start_locking_helper(void)
{
    prepare();
    nest(0);
    return clone(lock_in_when_told, map_filled(16 * PAGE, MAP_PRIVATE, 0) + 16 * PAGE, CLONE_FS | SIGCHLD,
                 NULL);
}

/* As Firefox does it. */
static void a_helper_that_shares_the_root(void)
{
    pid_t helper = start_locking_helper();
    fork_point();
    put(go[1], "g");
    CHECK(exits_well(helper) && access("/etc", F_OK) < 0);
}

static void a_root_in_the_proc_of_a_process_that_ended(void)
{
    pid_t helper = start_locking_helper();
    put(go[1], "g");
    CHECK(exits_well(helper));
    fork_point();
    CHECK(access("/etc", F_OK) < 0 && access("../etc", F_OK) < 0 && creat("/new", 0600) < 0);
}

SCENARIOS(SCENARIO(threads_in_a_user_namespace), SCENARIO(a_user_namespace_that_is_mapped_afterwards),
          SCENARIO(as_root_several_users_in_a_user_namespace),
          SCENARIO(as_root_a_working_folder_that_is_closed_to_it), SCENARIO(pid_namespaces_two_deep),
          SCENARIO(orphans_and_zombies_of_a_nested_init), SCENARIO(a_parent_that_forks_into_a_pid_namespace),
          SCENARIO(files_in_a_tmpfs), SCENARIO(a_root_of_binds), SCENARIO(the_same_addresses_in_two_networks),
          SCENARIO(sockets_in_a_tmpfs_and_behind_a_bind), SCENARIO(a_host_name),
          SCENARIO(a_helper_that_shares_the_root), SCENARIO(a_root_in_the_proc_of_a_process_that_ended))
