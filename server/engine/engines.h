/* The engines behind coppice/engine.h. Each implements every call under its own prefix, and gives the opaque
 * structs its own members, of which the first is always its enum engine_kind. */
#pragma once

#include "coppice/engine.h"

#define ROOT_DISK "root.ext4"

/* These are as in coppice/engine.h. */
// clang-format off
#define OBJECT_CALLS(each) \
    each(restore) each(capture) each(sandbox_pid) each(sandbox_fault) \
    each(sandbox_note_survival) each(sandbox_link_fd) each(sandbox_kill) each(sandbox_destroy) \
    each(sandbox_shrink) each(sandbox_memory_kills) each(sandbox_abandon) each(sandbox_outlasts_server) \
    each(snapshot_agent_table) each(snapshot_sync) each(snapshot_warm) each(snapshot_cool) \
    each(snapshot_close) each(snapshot_delete) each(probe_open) each(probe_close) \
    each(measure) each(baseline_keep) each(list_changes) each(read_versions) each(end_with_server)
/* And these are for one engine, as below. */
#define ENGINE_CALLS(each) OBJECT_CALLS(each) \
    each(has_survivors) each(prepare_image) each(open) each(shortfall) each(can_shrink) \
    each(enable_links) each(take_survivor) each(close) each(boot) \
    each(snapshot_open) each(snapshot_open_files) each(snapshot_discard) each(snapshots_keep_only) \
    each(remains_discard) each(remains_store) each(baseline_discard) each(baselines_keep_only)
// clang-format on

#define DECLARE_FOR_PROCESSES(call) __typeof__(engine_##call) process_engine_##call;
OBJECT_CALLS(DECLARE_FOR_PROCESSES)

/* Whether sandboxes of an earlier server still run there. */
bool process_engine_has_survivors(const char *data_dir);
/* Makes the one file of an image that the engine runs on, unless it is there. */
int process_engine_prepare_image(const char *image_dir, struct error *err);
int process_engine_open(const char *data_dir, const struct limits *limits, struct engine **ret,
                        struct error *err);
const char *process_engine_shortfall(const struct engine *engine);
bool process_engine_can_shrink(const struct engine *engine);
int process_engine_enable_links(struct engine *engine, struct error *err);
struct engine_sandbox *process_engine_take_survivor(struct engine *engine, char *id, size_t id_size,
                                                    int *ret_channel_fd);
void process_engine_close(struct engine *engine);
int process_engine_boot(struct engine *engine, const char *image_dir, const char *id,
                        struct engine_sandbox **ret, int *ret_channel_fd, struct error *err);
int process_engine_snapshot_open(struct engine *engine, const char *id, struct engine_snapshot **ret,
                                 struct error *err);
int process_engine_snapshot_open_files(struct engine *engine, const char *id, struct engine_snapshot **ret,
                                       struct error *err);
void process_engine_snapshot_discard(struct engine *engine, const char *id);
void process_engine_snapshots_keep_only(struct engine *engine, const char **ids, size_t count);
void process_engine_remains_discard(struct engine *engine, const char *id);
int process_engine_remains_store(struct engine *engine, const char *id, const char *snapshot_id,
                                 table_editor *edit, struct error *err);
void process_engine_baseline_discard(struct engine *engine, const char *id);
void process_engine_baselines_keep_only(struct engine *engine, name_filter *is_wanted, void *context);

#define DECLARE_FOR_MACHINES(call) __typeof__(process_engine_##call) machines_##call;
ENGINE_CALLS(DECLARE_FOR_MACHINES)

const struct engine_options *engine_options(void);
/* NULL unless it is open. */
struct engine *engine_of_kind(enum engine_kind kind);
/* As an absolute path, once engine_set_data_dir or engines_open has been called. */
const char *engine_data_dir(void);
int engine_set_data_dir(const char *data_dir, struct error *err);
/* For a helper that a server has executed after its engine_enter. */
void engine_set_first_id(uid_t id);
/* The name of the file that an engine's prepare_image makes. */
const char *engine_image_part(enum engine_kind kind);
int engine_prepare_image(enum engine_kind kind, const char *image_dir, struct error *err);

int id_check(const char *id, struct error *err);
/* images.c: where the image is that stored state names, or else `stored_dir`. The caller frees it. */
char *image_locate(enum engine_kind kind, const char *stored_dir, const char *id);
void images_adopt_released(void);
/* Whether the folder has that ID and that file. */
bool image_is_whole(const char *image_dir, const char *part, const char *id);
int image_read_id(const char *image_dir, struct buffer *id, struct error *err);
/* Adds what one process of the host uses; nothing if it has gone. */
void usage_add_process(pid_t pid, struct usage *usage);
/* The agent's program, which travels inside the server. */
const char *agent_program_bytes(size_t *ret_size);
