#include "coppice/query.h"
#include "coppice/json_text.h"
#include "coppice/lineage.h"
#include "coppice/store.h"
#include "core/inquiry.h"
#include "core/parts.h"
#include "store/trail.h"

struct query_job {
    struct inquiry inquiry;
    query_callback *done;
    const char *database_path;
    struct buffer request, reply;
};

static int run(struct inquiry *inquiry, struct error *err)
{
    struct query_job *job = (struct query_job *)inquiry;
    return query_run(job->database_path, &job->request, &inquiry->cancelled, &job->reply, err);
}

static void finish(struct inquiry *inquiry, bool wanted, const struct error *failure)
{
    struct query_job *job = (struct query_job *)inquiry;
    if (wanted)
        job->done(inquiry->operation.context, job->reply.data, job->reply.length, failure);
    buffer_free(&job->request);
    buffer_free(&job->reply);
}

/* While the store cannot write, what it has written can still be read. */
static void on_written(void *context, const struct error *failure)
{
    (void)failure;
    inquiry_submit(context);
}

static struct query_job *job_new(struct core *core, const char *sql, const struct cJSON *params,
                                 query_callback *done, void *context, struct error *err)
{
    static const struct inquiry_type type = {run, finish};
    struct query_job *job = inquiry_new(sizeof *job, core, INQUIRY_QUERY, &type, context, err);
    if (!job)
        return NULL;
    job->done = done;
    buffer_append_text(&job->request, "{\"sql\":");
    json_quote(&job->request, sql, strlen(sql));
    buffer_append_text(&job->request, ",\"params\":");
    json_write(&job->request, params);
    buffer_append_text(&job->request, "}");
    return job;
}

struct operation *lineage_query(struct core *core, const char *sql, const struct cJSON *params,
                                query_callback *done, void *context, struct error *err)
{
    struct query_job *job = job_new(core, sql, params, done, context, err);
    if (!job)
        return NULL;
    job->database_path = store_path(core->store);
    store_catch_up(core->store, on_written, job);
    return &job->inquiry.operation;
}

struct operation *audit_query(struct core *core, const char *sql, const struct cJSON *params,
                              query_callback *done, void *context, struct error *err)
{
    struct query_job *job = job_new(core, sql, params, done, context, err);
    if (!job)
        return NULL;
    job->database_path = trail_path(core->trail);
    trail_catch_up(core->trail, on_written, job);
    return &job->inquiry.operation;
}

void audit_record(struct core *core, const struct audit_entry *entry)
{
    if (core && core->trail)
        trail_add(core->trail, entry);
}
