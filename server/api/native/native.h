/* The native REST API, which is wire-compatible with forkd's controller. */
#pragma once

#include "api/common/call.h"
#include "coppice/command.h"

/* sandboxes.c */
call_handler native_create, native_fork, native_list, native_get;
call_handler native_pause, native_resume, native_roll_back;
struct sandbox_size native_read_size(struct fields *fields);
int native_check_size(const struct snapshot *from, struct sandbox_size size, struct error *err);
/* snapshots.c */
call_handler native_branch, native_list_snapshots, native_describe_snapshot, native_delete_snapshot;
struct snapshot_info;
cJSON *native_snapshot_json(const struct snapshot_info *snapshot);
#define TAG_RULE "must be 1 to 64 letters, digits or \"._-\", and not start with . or -"
bool native_is_valid_tag(const char *tag);
/* workspaces.c */
call_handler native_create_workspace, native_list_workspaces, native_get_workspace, native_delete_workspace;
call_handler native_suspend_workspace, native_resume_workspace;
/* transfer.c */
call_handler native_export, native_import;
/* inspect.c */
call_handler native_diff, native_usage;
/* lineage.c */
call_handler native_update_node, native_query, native_query_audit;
/* demo.c */
call_handler native_start_demo;
/* metrics.c */
call_handler native_metrics;
/* run.c */
call_handler native_exec, native_eval, native_ping;
/* Reads what all commands take into a scoped_command. */
void native_read_command(struct fields *fields, enum presence args, int64_t default_seconds,
                         struct command_config *config);

#define scoped_command scoped(native_command_free)

static inline void native_command_free(struct command_config *config)
{
    free((void *)config->argv);
    pairs_free(&config->env);
}
