/* Saves what ptrace and /proc show of one frozen thread. */
#include "coppice/fs.h"
#include "engine/process/capture/tracing/tracing.h"

#include <linux/rseq.h>
#include <sched.h>
#include <signal.h>
#include <string.h>
#include <sys/ptrace.h>
#include <sys/resource.h>
#include <sys/syscall.h>

int signals_save(struct capture *capture, pid_t tid, bool shared, struct range *ret, struct error *err)
{
    uint32_t first = capture->state.signals.count;
    struct saved_signal batch[16];
    struct __ptrace_peeksiginfo_args request = {.flags = shared ? PTRACE_PEEKSIGINFO_SHARED : 0,
                                                .nr = ARRAY_LENGTH(batch)};
    for (long count = request.nr; count == request.nr; request.off += (uint64_t)count) {
        if ((count = trace_request(PTRACE_PEEKSIGINFO, tid, (uintptr_t)&request, batch)) < 0)
            return error_errno(err, "read its pending signals");
        for (long i = 0; i < count; i++)
            *table_add(capture->state.signals) = batch[i];
    }
    *ret = table_since(capture->state.signals, first);
    return 0;
}

static void save_credentials(struct state *state, const char *status, struct saved_credentials *saved)
{
    char *uids = (char *)procfs_field(status, "Uid"), *gids = (char *)procfs_field(status, "Gid");
    for (size_t i = 0; i < ARRAY_LENGTH(saved->uid); i++) {
        saved->uid[i] = inner_id(strtoul(uids, &uids, 10));
        saved->gid[i] = inner_id(strtoul(gids, &gids, 10));
    }
    scoped_buffer struct buffer groups = {0};
    for (char *next = (char *)procfs_field(status, "Groups"); *next >= '0' && *next <= '9';
         next += *next == ' ')
        buffer_append(&groups, &(uint32_t){inner_id(strtoul(next, &next, 10))}, sizeof(uint32_t));
    saved->groups = state_keep(state, groups.data, groups.length);

    saved->inheritable = procfs_number(status, "CapInh", 16);
    saved->permitted = procfs_number(status, "CapPrm", 16);
    saved->effective = procfs_number(status, "CapEff", 16);
    saved->bounding = procfs_number(status, "CapBnd", 16);
    saved->ambient = procfs_number(status, "CapAmb", 16);
    saved->no_new_privileges = (uint32_t)procfs_number(status, "NoNewPrivs", 10);
}

/* Being stopped inside a restartable sequence must abort it. The kernel would see to that on the way back,
 * but the probe returns elsewhere first, which makes it forget. */
int rseq_save(const struct subject *subject, struct task *task, struct saved_thread *thread,
              struct error *err)
{
    struct __ptrace_rseq_configuration rseq;
    if (trace_request(PTRACE_GET_RSEQ_CONFIGURATION, task->tid, sizeof rseq, &rseq) < 0)
        return error_errno(err, "read its rseq registration");
    thread->rseq_address = rseq.rseq_abi_pointer;
    thread->rseq_size = rseq.rseq_abi_size;
    thread->rseq_signature = rseq.signature;

    uint64_t section_address;
    struct rseq_cs section;
    uint64_t *counter = registers_program_counter(&task->registers);
    if (rseq.rseq_abi_pointer &&
        pread_all(subject->memory_fd, &section_address, sizeof section_address,
                  (off_t)(rseq.rseq_abi_pointer + offsetof(struct rseq, rseq_cs))) == 0 &&
        section_address &&
        pread_all(subject->memory_fd, &section, sizeof section, (off_t)section_address) == 0 &&
        *counter - section.start_ip < section.post_commit_offset)
        *counter = section.abort_ip;
    return 0;
}

static void save_scheduling(struct state *state, pid_t tid, struct saved_thread *thread)
{
    thread->nice = getpriority(PRIO_PROCESS, (id_t)tid);
    thread->policy = sched_getscheduler(tid);
    cpu_set_t own, allowed;
    if (sched_getaffinity(0, sizeof own, &own) == 0 &&
        sched_getaffinity(tid, sizeof allowed, &allowed) == 0 && !CPU_EQUAL(&own, &allowed))
        thread->affinity = state_keep(state, &allowed, sizeof allowed);
}

static const struct registers *earlier_registers(const struct capture *capture, int32_t tid)
{
    const struct state *earlier = &capture->sandbox->latest->state;
    const struct index_entry *entry = index_next(&capture->earlier_threads, (uint64_t)tid, NULL);
    return entry
               ? state_record(earlier, earlier->threads.rows[entry->row].registers, sizeof(struct registers))
               : NULL;
}

int thread_save(struct capture *capture, struct subject *subject, struct task *task, struct error *err)
{
    struct state *state = &capture->state;
    scoped_buffer struct buffer status = {0};
    int r = procfs_read(task->tid, "status", &status, err);
    if (r < 0)
        return r;

    struct saved_thread *thread = table_add(state->threads);
    thread->tid = procfs_inner_id(status.data, "NSpid");
    nested_ids_save(state, &state->processes.rows[subject->row], status.data, "NSpid");
    if (has_own_filters(capture, status.data)) {
        subject->has_filters = true;
        if ((r = filters_save(capture, task->tid, status.data,
                              thread == state->threads.rows ? NULL : thread - 1, &thread->seccomp_filters,
                              err)) < 0)
            return r;
    }
    thread->blocked_signals = task->blocked_signals;
    save_credentials(state, status.data, &thread->credentials);
    save_scheduling(state, task->tid, thread);
    if (syscall(SYS_get_robust_list, task->tid, &thread->robust_list, &thread->robust_list_size) < 0)
        return error_errno(err, "read its robust futex list");
    if ((r = rseq_save(subject, task, thread, err)) < 0)
        return r;
    return registers_save(task->tid, subject->memory_fd, &task->registers,
                          earlier_registers(capture, thread->tid), state, thread, err);
}
