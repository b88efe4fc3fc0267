/* coppice logs */
#include "cli/client/display.h"
#include "cli/client/nodes.h"
#include "coppice/log.h"
#include "coppice/text.h"

#include <string.h>

struct printer {
    bool json;
    struct text_stream streams[2];
    struct buffer pending[2]; /* for --json, the start of a character whose rest is in the next chunk */
};

static void printer_end(struct printer *printer)
{
    for (size_t i = 0; i < 2; i++) {
        text_stream_end(&printer->streams[i]);
        buffer_free(&printer->pending[i]);
    }
}

static int print_chunk(struct printer *printer, cJSON *params, struct error *err)
{
    bool is_stderr = text_equal(member_text(params, "stream"), "stderr");
    struct buffer *bytes = &printer->pending[is_stderr];
    const char *data = member_text(params, "data");
    if (!base64_decode(bytes, data, strlen(data)))
        return error_set(err, EPROTO, "the server sent output that is not base64");
    size_t length = printer->json ? utf8_complete_length(bytes->data, bytes->length) : bytes->length;
    if (printer->json) {
        json_add_bytes(params, "text", bytes->data, length);
        print_json(params);
    } else {
        text_stream_write(&printer->streams[is_stderr], bytes->data, length);
    }
    buffer_consume(bytes, length);
    return 0;
}

static void print_gap(const struct printer *printer, cJSON *params)
{
    cJSON_AddTrueToObject(params, "gap");
    if (printer->json)
        print_json(params);
    else
        log_info("output is missing here: it was beyond what the server stores");
}

int cli_logs(const struct settings *settings, struct client *client, struct error *err)
{
    scoped_free char *id = NULL;
    if (node_resolve(client, settings->operands[0], &id, err) < 0)
        return error_result(err);
    cJSON *request = cJSON_CreateObject();
    json_add_text(request, "sandbox_id", id);
    json_add_text(request, "until", settings->follow ? "ended" : "caught_up");

    scoped(printer_end) struct printer printer = {settings->json,
                                                  .streams = {{.file = stdout}, {.file = stderr}}};
    scoped_json cJSON *start = NULL;
    for (int r = client_call(client, "output.subscribe", request, &start, err); r == 0;) {
        scoped_json cJSON *message = NULL;
        if (flush_output(err) < 0 || client_receive(client, &message, err) < 0)
            break;
        const char *method = member_text(message, "method");
        cJSON *params = member(message, "params");
        cJSON_DeleteItemFromObjectCaseSensitive(params, "subscription");
        /* A slow reader would never catch up with a flood. */
        bool is_later = member_number(params, "seq") > member_number(start, "seq");
        if (text_equal(method, "output.end") || (is_later && !settings->follow))
            return 0;
        if (text_equal(method, "output.gap"))
            print_gap(&printer, params);
        else if (text_equal(method, "output.data"))
            r = print_chunk(&printer, params, err);
    }
    return error_result(err);
}
