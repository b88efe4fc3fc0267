/* System V objects belong to the sandbox's IPC namespace, which the capture's thread has joined. */
#include "engine/process/capture/capture.h"

#include <sys/msg.h>
#include <sys/sem.h>
#include <sys/shm.h>

int ipc_save(struct capture *capture, struct error *err)
{
    (void)capture;
    struct shm_info segments = {0};
    struct seminfo semaphores = {0};
    struct msginfo queues = {0};
    shmctl(0, SHM_INFO, (struct shmid_ds *)&segments);
    semctl(0, 0, SEM_INFO, &semaphores);
    msgctl(0, MSG_INFO, (struct msqid_ds *)&queues);
    if (segments.used_ids || semaphores.semusz || queues.msgpool)
        return refuse(err, "the sandbox has a System V %s, which cannot be captured",
                      segments.used_ids   ? "shared memory segment"
                      : semaphores.semusz ? "semaphore set"
                                          : "message queue");
    return 0;
}
