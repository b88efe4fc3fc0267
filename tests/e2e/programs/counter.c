/* Adds each number on stdin to a counter that exists only in memory, and prints it with the PID. */
#include <stdio.h>
#include <stdlib.h>
#include <sys/random.h>
#include <unistd.h>

int main(void)
{
    unsigned counter;
    if (getrandom(&counter, sizeof counter, 0) != sizeof counter)
        return 1;
    counter /= 2;
    for (char line[32]; fgets(line, sizeof line, stdin);) {
        counter += (unsigned)strtoul(line, NULL, 10);
        dprintf(STDOUT_FILENO, "%d %u\n", getpid(), counter);
    }
    return 0;
}
