/* Remembers its input, and prints all of it whenever there is more. Built without start files, it is small
 * enough to keep in a fixture, and needs nothing from an image. */
#include <sys/syscall.h>
#include <unistd.h>

_Noreturn void recite(void);

__attribute__((force_align_arg_pointer)) _Noreturn void recite(void)
{
    static char heard[256];
    long length = 0;
    for (long more; (more = syscall(SYS_read, STDIN_FILENO, heard + length, sizeof heard - length)) > 0;)
        syscall(SYS_write, STDOUT_FILENO, heard, length += more);
    for (;;)
        syscall(SYS_exit, 0);
}
