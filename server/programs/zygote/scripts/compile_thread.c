/* The steps that each thread takes for itself. */
#include "programs/zygote/zygote.h"

#include <linux/capability.h>
#include <linux/securebits.h>
#include <sched.h>
#include <sys/prctl.h>
#include <sys/resource.h>

static void compile_capabilities(struct compiler *compiler, uint64_t effective, uint64_t permitted,
                                 uint64_t inheritable, struct buffer *steps)
{
    struct __user_cap_header_struct header = {.version = _LINUX_CAPABILITY_VERSION_3};
    struct __user_cap_data_struct halves[2] = {
        {(uint32_t)effective, (uint32_t)permitted, (uint32_t)inheritable},
        {(uint32_t)(effective >> 32), (uint32_t)(permitted >> 32), (uint32_t)(inheritable >> 32)},
    };
    add_step(steps, SYS_capset, script_add(&compiler->script, &header, sizeof header),
             script_add(&compiler->script, halves, sizeof halves));
}

static void compile_ids(struct compiler *compiler, const struct saved_credentials *saved,
                        struct buffer *steps)
{
    /* Keeps the capabilities through the change of user; they go last. */
    add_step(steps, SYS_prctl, PR_SET_SECUREBITS, SECBIT_NO_SETUID_FIXUP);
    add_step(steps, SYS_setgroups, saved->groups.size / sizeof(gid_t), compile_span(compiler, saved->groups));
    add_step(steps, SYS_setresgid, saved->gid[0], saved->gid[1], saved->gid[2]);
    add_step(steps, SYS_setfsgid, saved->gid[3]);
    add_step(steps, SYS_setresuid, saved->uid[0], saved->uid[1], saved->uid[2]);
    add_step(steps, SYS_setfsuid, saved->uid[3]);
}

static uint64_t all_capabilities(void)
{
    static uint64_t all;
    for (unsigned capability = 0; !(all >> capability) && prctl(PR_CAPBSET_READ, capability) >= 0;
         capability++)
        all |= (uint64_t)1 << capability;
    return all;
}

/* Saved sets are cut down to a sandbox's, so that no snapshot can grant more. A process in a nested user
 * namespace has its IDs already, and its capabilities count only there. */
void compile_credentials(struct compiler *compiler, const struct saved_credentials *saved,
                         struct buffer *steps)
{
    bool is_nested = compiler->process->namespaces[NAMESPACE_USER];
    uint64_t most = is_nested ? all_capabilities() : SANDBOX_CAPABILITIES;
    if (!is_nested)
        compile_ids(compiler, saved, steps);

    uint64_t inheritable = saved->inheritable & most;
    if (inheritable)
        compile_capabilities(compiler, most, most, inheritable, steps);
    for (unsigned capability = 0; capability < 64; capability++) {
        if ((most & saved->ambient) >> capability & 1)
            add_step(steps, SYS_prctl, PR_CAP_AMBIENT, PR_CAP_AMBIENT_RAISE, capability);
        if ((most & ~saved->bounding) >> capability & 1)
            add_step(steps, SYS_prctl, PR_CAPBSET_DROP, capability);
    }
    add_step(steps, SYS_prctl, PR_SET_SECUREBITS, saved->secure_bits);
    compile_capabilities(compiler, saved->effective & most, saved->permitted & most, inheritable, steps);
    if (saved->no_new_privileges)
        add_step(steps, SYS_prctl, PR_SET_NO_NEW_PRIVS, 1);
}

static void compile_scheduling(struct compiler *compiler, const struct saved_thread *thread,
                               struct buffer *steps)
{
    /* These may fail under a server that now runs at a lower priority, or on fewer processors. */
    if (thread->policy != SCHED_OTHER)
        add_checked_step(steps, STEP_MAY_FAIL, SYS_sched_setscheduler, 0, (uint64_t)thread->policy,
                         script_add(&compiler->script, NULL, sizeof(struct sched_param)));
    if (thread->nice)
        add_checked_step(steps, STEP_MAY_FAIL, SYS_setpriority, PRIO_PROCESS, 0, (uint64_t)thread->nice);
    if (thread->affinity.size)
        add_checked_step(steps, STEP_MAY_FAIL, SYS_sched_setaffinity, 0, thread->affinity.size,
                         compile_span(compiler, thread->affinity));
    add_step(steps, SYS_prctl, PR_SET_TIMERSLACK, thread->timer_slack_ns);
}

void compile_thread_state(struct compiler *compiler, const struct saved_thread *thread, struct buffer *steps)
{
    add_step(steps, SYS_prctl, PR_SET_NAME, script_add(&compiler->script, thread->name, sizeof thread->name));
    add_step(steps, SYS_set_tid_address, thread->clear_tid_address);
    if (thread->robust_list)
        add_step(steps, SYS_set_robust_list, thread->robust_list, thread->robust_list_size);
    add_step(steps, SYS_personality, thread->personality);
    compile_scheduling(compiler, thread, steps);
    compile_pending_signals(compiler, thread->pending_signals, thread->tid, steps);
    compile_credentials(compiler, &thread->credentials, steps);
    /* A change of credentials clears this. */
    if (thread->parent_death_signal)
        add_step(steps, SYS_prctl, PR_SET_PDEATHSIG, (uint64_t)thread->parent_death_signal);
}
