#include "scenario.h"

#include <dirent.h>
#include <limits.h>
#include <poll.h>
#include <search.h>
#include <semaphore.h>
#include <stddef.h>
#include <sys/sendfile.h>
#include <sys/socket.h>

static int file_with(const char *path, const char *text, int flags)
{
    int fd = open(path, O_WRONLY | O_CREAT | O_TRUNC, 0600);
    put(fd, text);
    close(fd);
    return open(path, flags);
}

static void offsets_and_flags_stay_and_are_shared_as_before(void)
{
    int fd = file_with("data", "0123456789", O_RDONLY), copy = dup3(fd, 700, O_CLOEXEC);
    int separate = open("data", O_RDONLY), log = file_with("log", "a", O_WRONLY | O_APPEND);
    CHECK(lseek(fd, 2, SEEK_SET) == 2);
    int go[2];
    CHECK(pipe(go) == 0);
    pid_t child = fork();
    if (child == 0)
        _exit(!gives(go[0], "go") || lseek(fd, 3, SEEK_CUR) != 5);
    int next_free = dup(0);
    close(next_free);
    fork_point();
    CHECK(dup(0) == next_free && fcntl(24, F_GETFD) < 0);
    put(go[1], "go");
    CHECK(exits_well(child) && gives(copy, "56789") && gives(fd, "") && gives(separate, "0123456789"));
    CHECK(fcntl(fd, F_GETFD) == 0 && fcntl(copy, F_GETFD) == FD_CLOEXEC && write(fd, "x", 1) < 0);
    put(log, "b");
    CHECK(gives(open("log", O_RDONLY), "ab"));
}

static void renamed_files_and_folders_are_followed(void)
{
    CHECK(mkdir("old", 0700) == 0);
    int fd = file_with("old/file", "", O_WRONLY), folder = open("old", O_PATH),
        null = open("/dev/null", O_RDWR);
    CHECK(chdir("old") == 0 && rename("../old", "../new name") == 0);
    fork_point();
    put(fd, "text");
    put(null, "lost");
    CHECK(gives(open("file", O_RDONLY), "text") &&
          gives(openat(folder, "../new name/file", O_RDONLY), "text"));
}

static void a_listing_in_progress_misses_nothing(void)
{
    enum {
        FILES = 3000
    };
    CHECK(mkdir("many", 0700) == 0);
    for (int i = 0; i < FILES; i++) {
        char path[32];
        snprintf(path, sizeof path, "many/%d", i);
        CHECK(mknod(path, S_IFREG | 0600, 0) == 0);
    }
    static char seen[FILES];
    DIR *dir = opendir("many");
    CHECK(dir);
    int count = 0;
    for (struct dirent *entry; (entry = readdir(dir));) {
        if (entry->d_name[0] != '.')
            seen[strtol(entry->d_name, NULL, 10)]++;
        if (++count == 100)
            fork_point();
    }
    CHECK(is_filled(seen, FILES, 1));
}

static void as_root_a_listing_of_a_folder_that_changed_misses_nothing(void)
{
    static char names[4000][NAME_MAX + 1];
    struct dirent **sorted;
    int count = scandir("/usr/bin", &sorted, NULL, NULL), seen = 0;
    DIR *dir = opendir("/usr/bin"), *finished = opendir("/usr/sbin");
    CHECK(count > 100 && dir && finished);
    while (readdir(finished))
        continue;
    _Alignas(struct dirent64) char one[sizeof(struct dirent64)];
    for (ssize_t size; (size = getdents64(dirfd(dir), one, sizeof one)) > 0;)
        for (ssize_t at = 0; at < size; at += ((struct dirent64 *)(one + at))->d_reclen) {
            CHECK(seen < (int)COUNT(names));
            stpcpy(names[seen++], one + at + offsetof(struct dirent64, d_name));
            if (seen == 50) {
                CHECK(mknod("/usr/bin/new", S_IFREG | 0600, 0) == 0 &&
                      mknod("/usr/sbin/new", S_IFREG | 0600, 0) == 0);
                fork_point();
            }
        }
    for (int i = 0; i < count; i++)
        CHECK(sorted[i]->d_name[0] == '.' ||
              lfind(sorted[i]->d_name, names, &(size_t){(size_t)seen}, sizeof *names,
                    (int (*)(const void *, const void *))strcmp));
    CHECK(!readdir(finished));
}

static void deleted_files_keep_their_contents(void)
{
    int fd = file_with("gone", "secret", O_RDWR), other = open("gone", O_RDONLY);
    CHECK(unlink("gone") == 0 && pwrite(fd, "end", 3, 1 << 30) == 3);
    close(file_with("gone", "newcomer", O_RDONLY));
    fork_point();
    struct stat status;
    CHECK(fstat(fd, &status) == 0 && status.st_nlink == 0 && status.st_size == (1 << 30) + 3);
    CHECK(status.st_blocks < 1000 && status.st_uid == getuid());
    put(fd, "S");
    char text[7] = "";
    CHECK(read(other, text, 6) == 6 && strcmp(text, "Secret") == 0 &&
          gives(open("gone", O_RDONLY), "newcomer"));
}

static void a_deleted_program_in_a_deleted_folder_runs_on(void)
{
    char path[256] = "";
    CHECK(readlink("/proc/self/exe", path, sizeof path - 1) > 0 && unlink(path) == 0);
    CHECK(mkdir("doomed", 0700) == 0 && chdir("doomed") == 0 && rmdir("../doomed") == 0);
    fork_point();
    CHECK(access(path, F_OK) < 0 && !getcwd(path, sizeof path));
}

static void an_unnamed_file_can_still_be_given_a_name(void)
{
    int fd = open(".", O_TMPFILE | O_RDWR, 0600);
    /* Overlays have these since Linux 6.10. */
    bool supported = fd >= 0 || errno != EOPNOTSUPP;
    if (supported)
        put(fd, "draft");
    fork_point();
    CHECK(!supported ||
          (fd == 3 && linkat(AT_FDCWD, "/proc/self/fd/3", AT_FDCWD, "final", AT_SYMLINK_FOLLOW) == 0 &&
           gives(open("final", O_RDONLY), "draft")));
}

static int link_in(int fd, const char *name)
{
    char path[32];
    snprintf(path, sizeof path, "/proc/self/fd/%d", fd);
    return linkat(AT_FDCWD, path, AT_FDCWD, name, AT_SYMLINK_FOLLOW) < 0 ? errno : 0;
}

static void an_unnamed_file_is_linked_in_once_wherever_it_was_made(void)
{
    CHECK(mkdir("gone", 0700) == 0);
    int fresh = open("gone", O_TMPFILE | O_RDWR, 0600), named = open(".", O_TMPFILE | O_RDWR, 0600),
        spent = open(".", O_TMPFILE | O_RDWR, 0600);
    bool supported = fresh >= 0 || errno != EOPNOTSUPP;
    CHECK(!supported || (rmdir("gone") == 0 && link_in(named, "named") == 0 && link_in(spent, "spent") == 0 &&
                         unlink("spent") == 0));
    fork_point();
    CHECK(!supported || (link_in(fresh, "fresh") == 0 && link_in(spent, "spent") == ENOENT &&
                         unlink("named") == 0 && link_in(named, "named") == ENOENT));
}

static void memfds_keep_contents_mappings_and_seals(void)
{
    int fd = memfd_create("notes", MFD_ALLOW_SEALING);
    put(fd, "sealed");
    char *bytes = mmap(NULL, PAGE, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    CHECK(fcntl(fd, F_ADD_SEALS, F_SEAL_GROW) == 0);
    fork_point();
    bytes[0] = 'S';
    CHECK(lseek(fd, 0, SEEK_SET) == 0 && gives(fd, "Sealed") && fcntl(fd, F_GET_SEALS) == F_SEAL_GROW);
}

static void named_semaphores_stay_one(void)
{
    sem_t *semaphore = sem_open("/counter", O_CREAT, 0600, 3);
    CHECK(semaphore != SEM_FAILED);
    fork_point();
    CHECK(sem_post(semaphore) == 0);
    int value;
    sem_t *by_name = mmap(NULL, PAGE, PROT_READ, MAP_SHARED, open("/dev/shm/sem.counter", O_RDONLY), 0);
    CHECK(sem_getvalue(by_name, &value) == 0 && value == 4);
}

static void pipes_keep_unread_bytes_sizes_and_closed_ends(void)
{
    int full[2], ended[2], broken[2];
    CHECK(pipe2(full, O_NONBLOCK) == 0 && pipe(ended) == 0 && pipe(broken) == 0);
    CHECK(fcntl(full[1], F_SETPIPE_SZ, 64 * PAGE) == 64 * PAGE);
    char *bytes = map_filled(64 * PAGE, MAP_PRIVATE, 'f');
    CHECK(write(full[1], bytes, 64 * PAGE) == 64 * PAGE);
    put(ended[1], "last");
    CHECK(close(ended[1]) == 0 && close(broken[0]) == 0 && signal(SIGPIPE, SIG_IGN) != SIG_ERR);
    fork_point();
    CHECK(write(full[1], "x", 1) < 0 && errno == EAGAIN);
    CHECK(read(full[0], memset(bytes, 0, 64 * PAGE), 64 * PAGE) == 64 * PAGE &&
          is_filled(bytes, 64 * PAGE, 'f'));
    CHECK(gives(ended[0], "last") && gives(ended[0], ""));
    CHECK(write(broken[1], "x", 1) < 0 && errno == EPIPE);
    CHECK(open("/dev/stdout", O_WRONLY) >= 0);
}

static void fifos_keep_unread_bytes(void)
{
    CHECK(mkfifo("fifo", 0600) == 0);
    int fd = open("fifo", O_RDWR);
    put(fd, "queued ");
    fork_point();
    put(open("fifo", O_WRONLY), "later");
    CHECK(gives(fd, "queued later"));
}

static void socket_pairs_keep_messages_and_shutdowns(void)
{
    int stream[2], datagram[2], packet[2], orphan[2];
    CHECK(socketpair(AF_UNIX, SOCK_STREAM, 0, stream) == 0 &&
          socketpair(AF_UNIX, SOCK_DGRAM, 0, datagram) == 0);
    CHECK(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, packet) == 0 &&
          socketpair(AF_UNIX, SOCK_STREAM, 0, orphan) == 0);
    put(stream[0], "there");
    put(stream[1], "back");
    CHECK(shutdown(stream[0], SHUT_WR) == 0);
    put(datagram[0], "one");
    put(datagram[0], "two");
    put(packet[1], "first");
    put(packet[1], "second");
    put(orphan[1], "farewell");
    put(orphan[0], "never read");
    close(orphan[1]);
    fork_point();
    CHECK(gives(stream[1], "there") && gives(stream[1], "") && gives(stream[0], "back"));
    put(stream[1], "still open");
    CHECK(gives(stream[0], "still open"));
    CHECK(gives(datagram[1], "one") && gives(datagram[1], "two"));
    CHECK(gives(packet[0], "first") && gives(packet[0], "second"));
    CHECK(gives(orphan[0], "farewell") && !gives(orphan[0], "") && errno == ECONNRESET);
}

static bool is_hung_up(int fd)
{
    struct pollfd poller = {.fd = fd, .events = POLLIN};
    return poll(&poller, 1, 0) == 1 && poller.revents & POLLHUP;
}

static void fifos_hang_up_only_on_readers_that_had_a_writer(void)
{
    CHECK(mkfifo("idle", 0600) == 0 && mkfifo("busy", 0600) == 0);
    int early = open("idle", O_RDONLY | O_NONBLOCK);
    CHECK(close(open("idle", O_WRONLY)) == 0);
    int late = open("idle", O_RDONLY | O_NONBLOCK);
    int reader = open("busy", O_RDONLY | O_NONBLOCK), writer = open("busy", O_WRONLY);
    fork_point();
    CHECK(is_hung_up(early) && !is_hung_up(late) && !is_hung_up(reader));
    CHECK(close(open("idle", O_WRONLY)) == 0 && is_hung_up(late));
    CHECK(close(writer) == 0 && is_hung_up(reader));
}

static void a_program_in_an_open_memfd_runs_on(void)
{
    int program = memfd_create("program", 0), original = open("/bin/cat", O_RDONLY), in[2], out[2];
    while (sendfile(program, original, NULL, 1 << 20) > 0)
        continue;
    CHECK(pipe2(in, O_CLOEXEC) == 0 && pipe2(out, O_CLOEXEC) == 0);
    pid_t child = fork();
    if (child == 0) {
        CHECK(dup2(in[0], 0) == 0 && dup2(out[1], 1) == 1);
        CHECK(fexecve(program, (char *[]){"cat", NULL}, environ) == 0);
    }
    put(in[1], "before");
    CHECK(close(out[1]) == 0 && gives(out[0], "before"));
    fork_point();
    put(in[1], "after");
    CHECK(gives(out[0], "after") && close(in[1]) == 0 && exits_well(child));
}

SCENARIOS(SCENARIO(offsets_and_flags_stay_and_are_shared_as_before),
          SCENARIO(renamed_files_and_folders_are_followed), SCENARIO(a_listing_in_progress_misses_nothing),
          SCENARIO(deleted_files_keep_their_contents),
          SCENARIO(an_unnamed_file_is_linked_in_once_wherever_it_was_made),
          SCENARIO(a_deleted_program_in_a_deleted_folder_runs_on),
          SCENARIO(memfds_keep_contents_mappings_and_seals), SCENARIO(named_semaphores_stay_one),
          SCENARIO(pipes_keep_unread_bytes_sizes_and_closed_ends), SCENARIO(fifos_keep_unread_bytes),
          SCENARIO(as_root_a_listing_of_a_folder_that_changed_misses_nothing),
          SCENARIO(an_unnamed_file_can_still_be_given_a_name),
          SCENARIO(socket_pairs_keep_messages_and_shutdowns),
          SCENARIO(fifos_hang_up_only_on_readers_that_had_a_writer),
          SCENARIO(a_program_in_an_open_memfd_runs_on))
