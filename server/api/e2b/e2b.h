/* E2B's protocols: the control plane, and the two daemons that its SDKs expect inside a sandbox. */
#pragma once

#include "api/common/call.h"
#include "coppice/template.h"

#define E2B_LEGACY_PORT 49982
#define E2B_ENVD_PORT 49983
/* The lowest with which the SDKs attempt everything, so that a refusal is ours and names its cause. */
#define ENVD_VERSION "0.6.4"
#define E2B_DEFAULT_SECONDS 300
#define E2B_DEFAULT_V1_SECONDS 15

struct snapshot_info;

/* control.c */
/* {code, message}, with the status as the code. */
cJSON *e2b_error_json(int status, const struct error *failure);
void e2b_send_error(struct call *call, int status, const struct error *failure);
/* Refuses a query argument that is not among the names, which are separated by ", ". */
int e2b_check_query(const struct call *call, const char *names, struct error *err);
/* Leaves *ret alone if the argument is absent. */
int e2b_query_integer(const struct call *call, const char *name, int64_t min, int64_t max, int64_t *ret,
                      struct error *err);

/* idempotency.c, metrics.c and logs.c */
call_handler e2b_run_once, e2b_get_metrics, e2b_list_metrics, envd_get_metrics, e2b_get_logs;

/* sandboxes.c */
call_handler e2b_create_v1, e2b_create_v2, e2b_fork, e2b_get, e2b_get_record, e2b_set_timeout;
/* The secret with which SDKs 0.x reach a sandbox. With a port and the ID, it must fit a host's label of 63.
 */
struct client_id {
    char text[32 + 1];
};
struct client_id e2b_client_id(const struct sandbox_info *sandbox);
/* Whether the host is PORT-ID-CLIENTID.DOMAIN. */
bool e2b_host_has_client_id(const struct http_request *request, uint16_t port,
                            const struct sandbox_info *sandbox);
struct sandbox_size e2b_read_size(struct fields *fields, const char *cpus, const char *memory);
/* What a sandbox that asked for it really has, with its disk. */
void e2b_add_size(cJSON *json, const struct api *api, enum engine_kind engine, struct sandbox_size asked);
/* With its tokens. */
cJSON *e2b_access_json(const struct sandbox_info *sandbox);
cJSON *e2b_detail_json(const struct api *api, const struct sandbox_info *sandbox);

/* As call_sandbox, for the routes where E2B answers 404 for a paused sandbox. */
struct sandbox *e2b_running_sandbox(struct call *call, struct error *err);

/* lifecycle.c */
call_handler e2b_pause, e2b_connect, e2b_resume, e2b_refresh, e2b_set_retention;
void e2b_read_lifecycle(struct fields *fields, struct lifecycle *lifecycle);

/* address.c and ports.c */
/* 0 if the request names no valid port. */
uint16_t e2b_addressed_port(const struct api *api, const struct http_request *request);
const struct dialect *e2b_dialect_of_port(uint16_t port);
/* For a program inside the sandbox: the interpreter's or envd's, and never another. */
const struct dialect *e2b_local_dialect(uint16_t port);
/* Finishes the call and returns true, if the failure is that its sandbox is gone or paused. */
bool e2b_report_missing_sandbox(struct call *call, const struct error *failure);

/* ingress.c */
void e2b_read_ingress(struct fields *network, struct ingress *ingress);
void e2b_describe_ingress(cJSON *network, const struct ingress *ingress);

/* snapshots.c */
call_handler e2b_snapshot, e2b_delete_snapshot;
cJSON *e2b_snapshot_json(const struct snapshot_info *snapshot);

/* templates.c, builds.c and build_files.c */
call_handler e2b_find_alias, e2b_add_tags, e2b_remove_tags, e2b_update_template;
call_handler e2b_delete_template, e2b_request_build, e2b_start_build, e2b_build_status, e2b_build_logs;
call_handler e2b_offer_upload, e2b_receive_upload;
/* Its ID and names. */
cJSON *e2b_template_json(const struct template_info *template);
const char *e2b_build_status_name(enum build_status status);
/* The path's first ID, where the call has its last. The caller frees it. */
char *e2b_template_in_path(const struct call *call);

/* template_lists.c and tag_lists.c */
call_handler e2b_list_templates, e2b_list_stock_templates, e2b_page_templates, e2b_get_template,
    e2b_list_builds;
call_handler e2b_list_tags, e2b_count_tags, e2b_check_tag, e2b_group_tags, e2b_list_assignments;

/* listing.c */
call_handler e2b_list_v1, e2b_list_v2, e2b_list_snapshots;

/* connect.c: the Connect protocol, which carries the process and filesystem services. */
void connect_send_error(struct call *call, const struct error *failure);
void connect_begin(struct call *call);
void connect_send(struct call *call, cJSON *message);       /* takes the message */
void connect_keep_alive(struct call *call, cJSON *message); /* takes it, to send when the stream is quiet */
void connect_end(struct call *call);
/* The user to act as is the name in Basic authorization. Both leave their result alone without a header. */
int connect_read_user(const struct call *call, struct buffer *user, struct error *err);
int connect_read_deadline(const struct call *call, int64_t *ret_ms, struct error *err);

/* filesystem.c */
call_handler filesystem_stat, filesystem_list_dir, filesystem_make_dir, filesystem_move, filesystem_remove;
call_handler filesystem_watch_dir, filesystem_create_watcher, filesystem_get_watcher_events,
    filesystem_remove_watcher;

/* signature.c */
bool files_is_signed(const struct http_request *request);
/* Gives the call the ID of the sandbox that signed, if it has none. */
call_handler files_check_signature;
void files_allow_any_origin(struct http_request *request);
call_handler files_preflight;

/* process.c and input.c */
call_handler process_start, process_connect, process_list, process_send_signal, process_update;
call_handler process_send_input, process_stream_input, process_close_stdin;
/* Reads the selector under "process", closes the fields, and finds the command; or NULL. */
struct command *process_select(struct call *call, struct fields *fields);
done_callback process_reply_empty;

/* download.c, upload.c, compose.c and execute.c */
/* Puts `prefix` before the name of each file. */
int files_upload_under(struct call *call, const char *prefix, struct error *err);
call_handler files_download, files_upload, files_compose, interpreter_execute;
call_handler interpreter_create_context, interpreter_list_contexts, interpreter_restart_context,
    interpreter_remove_context;

/* egress.c */
void e2b_read_egress_lists(struct fields *network, struct egress_rules *rules);
void e2b_describe_egress_lists(cJSON *network, const struct egress_rules *rules);
call_handler e2b_update_network;
