/* E2B's protocols: the control plane, and the two daemons that its SDKs expect inside a sandbox. */
#pragma once

#include "api/call.h"

struct snapshot_info;

/* control.c */
/* {code, message}, with the status as the code. */
cJSON *e2b_error_json(int status, const struct error *failure);
void e2b_send_error(struct call *call, int status, const struct error *failure);

/* sandboxes.c */
call_handler e2b_create_v1, e2b_create_v2, e2b_fork, e2b_get, e2b_set_timeout, e2b_connect;
cJSON *e2b_detail_json(const struct api *api, const struct sandbox_info *sandbox);

/* snapshots.c */
call_handler e2b_snapshot, e2b_delete_snapshot;
cJSON *e2b_snapshot_json(const struct snapshot_info *snapshot);

/* listing.c */
call_handler e2b_list_v1, e2b_list_v2, e2b_list_snapshots;

/* connect.c: the Connect protocol, which carries the process service. */
void connect_send_error(struct call *call, const struct error *failure);
void connect_begin(struct call *call);
void connect_send(struct call *call, cJSON *message); /* takes the message */
void connect_end(struct call *call);

/* process.c and input.c */
call_handler process_start, process_connect, process_list, process_send_signal;
call_handler process_send_input, process_stream_input, process_close_stdin;
/* Reads the selector under "process", closes the fields, and finds the command; or NULL. */
struct command *process_select(struct call *call, struct fields *fields);
done_callback process_reply_empty;

/* download.c, upload.c and execute.c */
call_handler files_download, files_upload, interpreter_execute;
