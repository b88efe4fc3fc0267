/* A subscription's ID is a number in a string, which holds its flow's number and its topic. */
#include "api/legacy/legacy.h"
#include "coppice/memory.h"
#include "coppice/text.h"

#include <inttypes.h>

static int64_t subscription_id(const struct publisher *publisher, enum topic topic)
{
    return publisher->flow.number * TOPIC_COUNT + topic;
}

void *publisher_new(size_t size, struct call *call, const char *service, const char *name, struct error *err)
{
    struct publisher *publisher = flow_new(size, call_session(call), name, err);
    if (publisher)
        publisher->service = service;
    return publisher;
}

bool publisher_has(const struct publisher *publisher, enum topic topic)
{
    return publisher->topics & 1U << topic;
}

void publisher_subscribe(struct publisher *publisher, enum topic topic, struct call *call)
{
    publisher->topics |= 1U << topic;
    scoped_free char *id = xasprintf("%" PRId64, subscription_id(publisher, topic));
    call_reply(call, 200, cJSON_CreateString(id));
}

void publish(struct publisher *publisher, enum topic topic, cJSON *result)
{
    if (!publisher_has(publisher, topic)) {
        cJSON_Delete(result);
        return;
    }
    scoped_buffer struct buffer text = {0};
    buffer_printf(&text,
                  "{\"jsonrpc\":\"2.0\",\"method\":\"%s_subscription\","
                  "\"params\":{\"subscription\":\"%" PRId64 "\",\"result\":",
                  publisher->service, subscription_id(publisher, topic));
    json_print(&text, result);
    buffer_append_text(&text, "}}");
    /* Each line is a message, so they share writes; a terminal's echo must not wait. */
    bool can_wait = topic != TOPIC_EXIT && !text_equal(publisher->service, TERMINAL_SERVICE);
    rpc_send(publisher->flow.session, &text, can_wait ? WEBSOCKET_SOON : WEBSOCKET_AT_ONCE);
    flow_sent(&publisher->flow);
}

void legacy_expect_event(struct fields *fields, const char *name)
{
    scoped_free char *problem = xasprintf("must be %s", name);
    if (!text_equal(fields_text(fields, "event", REQUIRED), name))
        fields_reject(fields, "event", problem);
}

int legacy_unsubscribe(struct call *call, struct error *err)
{
    struct fields fields = call_fields(call, err);
    const char *text = fields_text(&fields, "subscription", REQUIRED);
    if (fields_close(&fields) < 0)
        return error_result(err);

    int64_t id = 0;
    bool is_number = parse_integer(text, 0, INT64_MAX, &id);
    enum topic topic = id % TOPIC_COUNT;
    list_for_each (struct publisher, publisher, &call_session(call)->flows, flow.link) {
        if (!is_number || subscription_id(publisher, topic) != id || !publisher_has(publisher, topic))
            continue;
        publisher->topics &= ~(1U << topic);
        if (!publisher->topics)
            flow_end(&publisher->flow);
        call_reply(call, 200, cJSON_CreateTrue());
        return 0;
    }
    return error_set(err, ENOENT, "subscription \"%.40s\" was not found", text);
}
