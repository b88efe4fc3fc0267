#pragma once

/* The user namespace of the sandbox that a task is in, however deep, given its "ns/pid". For the server and
 * its helpers. Returns like open. */
int sandbox_user_namespace_open(int pid_namespace_fd);
