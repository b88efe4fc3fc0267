/* Back-pressure. While a client is behind, all its flows are paused: a subscription then only remembers its
 * place, and a command waits. */
#include "api/ws/session.h"
#include "coppice/memory.h"
#include "coppice/text.h"

#define MAX_FLOWS 1024
#define HIGH_WATER_BYTES (256 * KIB)

void *flow_new(size_t size, struct session *session, const char *name, struct error *err)
{
    if (session->flow_count == MAX_FLOWS) {
        error_describe(err, EAGAIN, "a connection can have at most %d subscriptions and attached commands",
                       MAX_FLOWS);
        return NULL;
    }
    struct flow *flow = xcalloc(1, size);
    flow->session = session;
    flow->number = ++session->last_flow_number;
    flow->name = name ? xstrdup(name) : NULL;
    list_append(&session->flows, &flow->link);
    session->flow_count++;
    return flow;
}

struct flow *flow_find(struct session *session, const char *name)
{
    list_for_each (struct flow, flow, &session->flows, link)
        if (text_equal(flow->name, name))
            return flow;
    return NULL;
}

void flow_sent(struct flow *flow)
{
    struct session *session = flow->session;
    if (websocket_queued_bytes(session->websocket) < HIGH_WATER_BYTES)
        return;
    operation_pause(flow->operation); /* it may be newer than the hold */
    if (session->held_back)
        return;
    session->held_back = true;
    list_for_each (struct flow, other, &session->flows, link)
        operation_pause(other->operation);
    /* The others go first next time, so that a flood does not starve them. */
    list_remove(&flow->link);
    list_append(&session->flows, &flow->link);
}

void flows_resume(struct session *session)
{
    if (!session->held_back)
        return;
    session->held_back = false;
    list_for_each (struct flow, flow, &session->flows, link)
        operation_resume(flow->operation);
}

void flow_end(struct flow *flow)
{
    if (!flow)
        return;
    if (flow->release)
        flow->release(flow);
    operation_cancel(flow->operation);
    list_remove(&flow->link);
    flow->session->flow_count--;
    free(flow->name);
    free(flow->awaited_id);
    free(flow);
}

void flows_end(struct session *session)
{
    list_for_each (struct flow, flow, &session->flows, link)
        flow_end(flow);
}
