/* The engines behind coppice/engine.h. Each implements every call under its own prefix, and gives the opaque
 * structs its own members: a process runs one engine, so they never meet. */
#pragma once

#include "coppice/engine.h"

#define ROOT_DISK "root.ext4"

// clang-format off
#define ENGINE_CALLS(each) \
    each(open) each(shortfall) each(enable_links) \
    each(close) each(boot) each(restore) \
    each(capture) each(sandbox_pid) each(sandbox_fault) \
    each(sandbox_note_survival) each(sandbox_link_fd) each(sandbox_kill) \
    each(sandbox_destroy) each(snapshot_agent_table) each(snapshot_sync) \
    each(snapshot_open) each(snapshot_open_files) each(snapshot_warm) \
    each(snapshot_cool) each(snapshot_close) each(snapshot_delete) \
    each(snapshot_discard) each(snapshots_keep_only) each(probe_open) \
    each(sandbox_abandon) each(remains_discard) each(remains_store) \
    each(probe_close) each(measure) \
    each(baseline_keep) each(baseline_discard) each(baselines_keep_only) \
    each(list_changes) each(read_versions) \
    each(can_shrink) each(sandbox_shrink) each(sandbox_memory_kills) \
    each(take_survivor) each(prepare_image)
// clang-format on

/* Makes the one file of an image that the engine runs on, unless it is there. */
int engine_prepare_image(const char *image_dir, struct error *err);

#define DECLARE_IN_EACH_ENGINE(call) __typeof__(engine_##call) process_engine_##call, microvm_##call;
ENGINE_CALLS(DECLARE_IN_EACH_ENGINE)

const struct engine_options *engine_options(void);
/* As an absolute path, once an engine is open. */
const char *engine_data_dir(void);
/* The name of the file that engine_prepare_image makes. */
const char *engine_image_part(void);
/* Whether the process engine has left sandboxes running there. */
bool process_engine_has_survivors(const char *data_dir);

int id_check(const char *id, struct error *err);
/* images.c: where the image is that stored state names, or else `stored_dir`. The caller frees it. */
char *image_locate(const char *stored_dir, const char *id);
void images_adopt_released(void);
int image_read_id(const char *image_dir, struct buffer *id, struct error *err);
/* Adds what one process of the host uses; nothing if it has gone. */
void usage_add_process(pid_t pid, struct usage *usage);
/* The agent's program, which travels inside the server. */
const char *agent_program_bytes(size_t *ret_size);
