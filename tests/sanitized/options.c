/* Linked into the sanitized server. Settings built in also reach a process that starts with no environment.
 * Reports go to standard error, where scripts/harness.py finds them, and no command uses this status. */
#define SHARED_OPTIONS "exitcode=99:print_summary=1"

const char *__asan_default_options(void);
const char *__ubsan_default_options(void);

/* Some tests preload a resolver, which comes before the sanitizer's library. */
const char *__asan_default_options(void)
{
    return SHARED_OPTIONS ":handle_abort=1:detect_stack_use_after_return=1:verify_asan_link_order=0";
}

const char *__ubsan_default_options(void)
{
    return SHARED_OPTIONS ":print_stacktrace=1";
}
