/* By fanotify, whose limits sandboxes do not share, as they do inotify's. */
#include "engine/process/layers/journal.h"

#include "coppice/scope.h"
#include "engine/process/shared/paths.h"

#include <pthread.h>
#include <string.h>
#include <sys/fanotify.h>
#include <sys/stat.h>
#include <sys/utsname.h>

#define FILE_EVENTS (FAN_MODIFY | FAN_ATTRIB | FAN_CLOSE_WRITE | FAN_MOVE_SELF)
#define NAME_EVENTS (FAN_CREATE | FAN_DELETE | FAN_MOVE)
/* A sandbox could fill the queue as fast as it is read. The kernel's default length takes far fewer reads. */
#define MAX_READS 1024

/* Handles of up to 16 bytes, as ext4's and XFS's are, are kept whole. */
static struct file_key key_of_handle(const struct file_handle *handle)
{
    struct file_key key = {0};
    for (unsigned at = 0; at < handle->handle_bytes; at += sizeof(uint64_t)) {
        uint64_t word = 0, *hash = &key.hash[at / sizeof word % 2];
        memcpy(&word, handle->f_handle + at,
               handle->handle_bytes - at < sizeof word ? handle->handle_bytes - at : sizeof word);
        *hash = *hash * 0x9e3779b97f4a7c15 + word;
    }
    return key;
}

int file_key_read(int handle, struct file_key *ret)
{
    union {
        struct file_handle handle;
        char room[sizeof(struct file_handle) + MAX_HANDLE_SZ];
    } found = {.handle.handle_bytes = MAX_HANDLE_SZ};
    if (name_to_handle_at(handle, "", &found.handle, &(int){0}, AT_EMPTY_PATH) == 0) {
        *ret = key_of_handle(&found.handle);
        return 0;
    }
    struct stat status;
    if (errno != EOPNOTSUPP || fstat(handle, &status) < 0)
        return -1;
    /* Such a file system has no journal either, and its change times are not trusted. */
    *ret = (struct file_key){{status.st_ino, status.st_mode & S_IFMT}};
    return 0;
}

int file_key_compare(const struct file_key *a, const struct file_key *b)
{
    return memcmp(a, b, sizeof *a);
}

/* Before Linux 6.5, the files that an overlay opens in its layers raise no events. */
static bool kernel_reports_overlay_writes(void)
{
    struct utsname system;
    if (uname(&system) < 0)
        return false;
    char *rest;
    unsigned long major = strtoul(system.release, &rest, 10);
    return major > 6 || (major == 6 && *rest && strtoul(rest + 1, NULL, 10) >= 5);
}

int journal_open(void)
{
    if (!kernel_reports_overlay_writes())
        return -1;
    unsigned flags = FAN_CLOEXEC | FAN_NONBLOCK | FAN_REPORT_FID | FAN_REPORT_DFID_NAME;
    int fd = fanotify_init(flags | FAN_UNLIMITED_MARKS, O_RDONLY);
    return fd >= 0 ? fd : fanotify_init(flags, O_RDONLY);
}

bool journal_watch(int journal_fd, int handle, bool folder)
{
    uint64_t events = folder ? NAME_EVENTS | FAN_ATTRIB | FAN_MODIFY | FAN_ONDIR : FILE_EVENTS;
    return journal_fd >= 0 &&
           fanotify_mark(journal_fd, FAN_MARK_ADD, events, AT_FDCWD, fd_path(handle).text) == 0;
}

static void report_event(const char *bytes, const struct fanotify_event_metadata *event,
                         void (*report)(void *, struct file_key, const char *), void *context)
{
    for (size_t at = event->metadata_len; at < event->event_len;) {
        const struct fanotify_event_info_fid *about = (const void *)(bytes + at);
        const struct file_handle *handle = (const void *)about->handle;
        const char *name = about->hdr.info_type == FAN_EVENT_INFO_TYPE_DFID_NAME
                               ? (const char *)handle->f_handle + handle->handle_bytes
                               : ".";
        /* An event of a file names its folder too, to which nothing has happened. */
        if (strcmp(name, ".") == 0)
            report(context, key_of_handle(handle), NULL);
        else if (event->mask & NAME_EVENTS)
            report(context, key_of_handle(handle), name);
        at += about->hdr.len;
    }
}

bool journal_drain(int journal_fd, void (*report)(void *, struct file_key, const char *), void *context)
{
    _Alignas(uint64_t) char bytes[16 * KIB];
    bool complete = true;
    for (unsigned reads = 0; journal_fd >= 0; reads++) {
        ssize_t size = read(journal_fd, bytes, sizeof bytes);
        if (size <= 0 || reads == MAX_READS)
            return complete && size < 0 && errno == EAGAIN;
        /* Events are aligned to four bytes, and their header wants eight. */
        struct fanotify_event_metadata event;
        for (size_t at = 0; at < (size_t)size; at += event.event_len) {
            memcpy(&event, bytes + at, sizeof event);
            complete &= !(event.mask & FAN_Q_OVERFLOW);
            report_event(bytes + at, &event, report, context);
        }
    }
    return true;
}

static void *close_in_background(void *fd)
{
    close((int)(intptr_t)fd);
    return NULL;
}

/* Closing waits for a grace period in the kernel, which takes longer than a whole branch. */
void journal_close(int journal_fd)
{
    pthread_t closer;
    if (journal_fd < 0)
        return;
    if (pthread_create(&closer, NULL, close_in_background, (void *)(intptr_t)journal_fd) == 0)
        pthread_detach(closer);
    else
        close(journal_fd);
}
