/* Nested state that a capture refuses. Each scenario checks afterwards that the attempt did it no harm. */
#include "namespaces.h"

#include <linux/landlock.h>
#include <linux/netlink.h>
#include <sys/ptrace.h>
#include <sys/rseq.h>
#include <sys/shm.h>
#include <sys/socket.h>

/* A child inherits the restriction without asking for it. */
static void inherited_landlock(void)
{
    struct landlock_ruleset_attr rules = {.handled_access_fs = LANDLOCK_ACCESS_FS_MAKE_DIR};
    int fd = (int)syscall(SYS_landlock_create_ruleset, &rules, sizeof rules, 0), ends[2];
    CHECK(socketpair(AF_UNIX, SOCK_STREAM, 0, ends) == 0);
    pid_t parent = fork();
    if (parent == 0) {
        CHECK(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0 && syscall(SYS_landlock_restrict_self, fd, 0) == 0);
        CHECK(close(fd) == 0);
        if (fork() == 0) {
            CHECK(gives(ends[1], "go"));
            put(ends[1], mkdir("new", 0700) < 0 && errno == EACCES ? "denied" : "allowed");
        }
        _exit(0);
    }
    CHECK(close(fd) == 0 && close(ends[1]) == 0 && exits_well(parent));
    fork_point();
    put(ends[0], "go");
    CHECK(gives(ends[0], "denied") && gives(ends[0], ""));
}

static void filter_without_no_new_privs(void)
{
    nest(0);
    CHECK(install_filter((unsigned[]){SYS_getppid}, 1, SECCOMP_RET_ERRNO | EDOM, SECCOMP_RET_ALLOW, 0) == 0);
    fork_point();
    CHECK(syscall(SYS_getppid) < 0);
}

static void time_namespace(void)
{
    nest(CLONE_NEWTIME);
    fork_point();
}

static void nested_system_v_segment(void)
{
    nest(CLONE_NEWIPC);
    int id = shmget(7, PAGE, IPC_CREAT | 0600);
    fork_point();
    CHECK(shmget(7, 0, 0) == id);
}

static void nested_route_socket(void)
{
    nest(CLONE_NEWNET);
    CHECK(socket(AF_NETLINK, SOCK_RAW, NETLINK_ROUTE) >= 0);
    fork_point();
}

static void second_child_of_a_pid_namespace(void)
{
    nest(CLONE_NEWPID);
    pid_t init = fork();
    if (init == 0 || fork() == 0)
        _exit(pause());
    fork_point();
    CHECK(kill(init, SIGKILL) == 0 && wait(NULL) > 0 && wait(NULL) > 0);
}

static void mount_tmpfs(const char *path)
{
    CHECK(mount("scratch", path, "tmpfs", 0, NULL) == 0);
}

static void hidden_tmpfs(void)
{
    nest(CLONE_NEWNS);
    mount_tmpfs("/mnt");
    write_file("/mnt/note", "beneath");
    mount_tmpfs("/mnt");
    fork_point();
    CHECK(umount("/mnt") == 0 && file_has("/mnt/note", "beneath"));
}

static void folder_on_a_hidden_bind(void)
{
    nest(CLONE_NEWNS);
    CHECK(mount("/tmp", "/mnt", NULL, MS_BIND, NULL) == 0);
    CHECK(mount(NULL, "/mnt", NULL, MS_REMOUNT | MS_BIND | MS_RDONLY, NULL) == 0);
    int closed = open("/mnt", O_PATH);
    CHECK(mount("/tmp", "/mnt", NULL, MS_BIND, NULL) == 0);
    fork_point();
    CHECK(mkdirat(closed, "new", 0700) < 0 && errno == EROFS);
}

static void open_id_map(void)
{
    CHECK(unshare(CLONE_NEWUSER) == 0);
    int fd = open("/proc/self/uid_map", O_WRONLY);
    fork_point();
    put(fd, "0 1000 1");
}

static void shared_mount(void)
{
    nest(CLONE_NEWNS);
    mount_tmpfs("/mnt");
    CHECK(mount(NULL, "/mnt", NULL, MS_SHARED, NULL) == 0);
    fork_point();
}

static void nested_terminal(void)
{
    nest(CLONE_NEWNS);
    CHECK(mount("devpts", "/mnt", "devpts", 0, "ptmxmode=666") == 0 &&
          open("/mnt/ptmx", O_RDWR | O_NOCTTY) >= 0);
    fork_point();
}

static void locked_mounts(void)
{
    nest(CLONE_NEWNS);
    mount_tmpfs("/mnt");
    nest(CLONE_NEWNS);
    fork_point();
    CHECK(umount("/mnt") < 0);
}

static void trace_a_child(void)
{
    pid_t child = fork();
    if (child == 0)
        _exit(pause());
    CHECK(ptrace(PTRACE_SEIZE, child, 0, 0) == 0);
    fork_point();
    CHECK(kill(child, SIGKILL) == 0 && waitpid(child, NULL, 0) == child);
}

static void tracer_with_a_filter(void)
{
    CHECK(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0);
    CHECK(install_filter((unsigned[]){SYS_mmap}, 1, SECCOMP_RET_KILL_PROCESS, SECCOMP_RET_ALLOW, 0) == 0);
    trace_a_child();
}

static void tracer_in_a_pid_namespace(void)
{
    nest(CLONE_NEWPID);
    go_on_in_child();
    trace_a_child();
}

/* The signature that the kernel wants in front of it, and then a call that the filter refuses. */
__asm__(".pushsection .text; .long 0x53053053\n"
        "diverted: mov $83, %eax; lea escaped(%rip), %rdi; syscall; jmp diverted\n" /* mkdir */
        "escaped: .asciz \"escaped\"; .popsection");
extern const char diverted[];

static volatile bool is_spinning, has_passed;

static void *pass_fork_point(void *unused)
{
    while (!is_spinning)
        usleep(1000);
    fork_point();
    has_passed = true;
    return unused;
}

/* Whenever it is made to run code outside the program, the kernel sends it back in. */
static void diversion_by_a_restartable_sequence(void)
{
    static struct rseq_cs section = {.start_ip = 1UL << 32,
                                     .post_commit_offset = (1UL << 47) - (1UL << 32) - PAGE - 1};
    section.abort_ip = (uintptr_t)diverted;
    make_call_fail(SYS_mkdir, EDOM, 0);
    volatile struct rseq *own = (void *)((char *)__builtin_thread_pointer() + __rseq_offset);
    pthread_t thread;
    CHECK(pthread_create(&thread, NULL, pass_fork_point, NULL) == 0);
    /* The registers that a system call changes must come through the refusal as they were. */
    uint64_t rax = 1, rcx = 2;
    __asm__ volatile("1: mov %[section], %[current]; movb $1, %[is_spinning]; cmpb $0, %[has_passed]; je 1b"
                     : "+a"(rax), "+c"(rcx), [current] "=m"(own->rseq_cs), [is_spinning] "=m"(is_spinning)
                     : [section] "r"(&section), [has_passed] "m"(has_passed)
                     : "cc", "memory");
    CHECK(rax == 1 && rcx == 2);
    CHECK(access("escaped", F_OK) < 0);
}

SCENARIOS(SCENARIO(folder_on_a_hidden_bind), SCENARIO(open_id_map), SCENARIO(tracer_with_a_filter),
          SCENARIO(tracer_in_a_pid_namespace), SCENARIO(diversion_by_a_restartable_sequence),
          SCENARIO(inherited_landlock), SCENARIO(filter_without_no_new_privs), SCENARIO(time_namespace),
          SCENARIO(nested_system_v_segment), SCENARIO(nested_route_socket),
          SCENARIO(second_child_of_a_pid_namespace), SCENARIO(hidden_tmpfs), SCENARIO(shared_mount),
          SCENARIO(nested_terminal), SCENARIO(locked_mounts))
