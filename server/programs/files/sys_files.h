/* A second FUSE mount, with a folder for each slot, which its sandbox gets as /sys. The files tell a program
 * the sandbox's size and use, where the kernel's would tell the host's. Each slot has inodes of its own, so
 * locks and watches stay apart, but the same inode numbers, so a fork reopens them by path. */
#pragma once

#include "coppice/buffer.h"
#include "programs/files/daemon.h"

/* In bytes. */
struct memory_use {
    uint64_t total, anonymous, shared, active_files, inactive_files;
};

/* What one slot's files say. */
struct figures {
    char name[SYS_NAME_SIZE]; /* of its folder, and of its cgroup */
    struct limits limits;
    struct memory_use memory;
    uint64_t processes;
    uint64_t generation; /* 0 until it is first read */
};

/* sys_figures.c */
/* Takes the descriptors, which are -1 where the server has no such cgroups. */
void figures_prepare(int memory_cgroups_fd, int pids_cgroups_fd);
void figures_sample_memory(struct figures *figures);
void figures_sample_processes(struct figures *figures);
void figures_draw_generation(struct figures *figures);

/* sys_texts.c */
#define GENERATION_BYTES 17
typedef void text_writer(const struct figures *figures, struct buffer *out);
void texts_prepare(void);
text_writer write_meminfo, write_cpuinfo, write_online_processors, write_possible_processors;
text_writer write_memory_max, write_memory_limit, write_memory_current, write_memory_stat;
text_writer write_cpu_max, write_cpu_quota, write_pids_max, write_pids_current, write_generation;
