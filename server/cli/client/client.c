#include "cli/client/client.h"
#include "cli/client/transport.h"
#include "coppice/memory.h"
#include "coppice/text.h"

#include <ctype.h>
#include <string.h>

struct client {
    struct transport *transport;
    char *url;
    char *dashboard;
    int last_id;
    cJSON *put_aside; /* messages that came while client_call waited */
};

/* The key in the data folder belongs to a server on this machine, and is not shown to any other. */
static int find_key(const struct settings *settings, const char *url, char **ret, struct error *err)
{
    scoped_free char *given = variable_trimmed("COPPICE_API_KEY"), *own_url = NULL;
    bool is_own = url_find(settings->data_dir, &own_url, err) == 0 && text_equal(own_url, url);
    if (!given && !is_own && !url_is_loopback(url))
        return error_set(err, ERROR_KEY_REFUSED, "set COPPICE_API_KEY to the key of %s", url);
    if (key_find(settings->data_dir, false, ret, err) == 0)
        return 0;
    err->code = ERROR_KEY_REFUSED;
    return error_result(err);
}

int client_open(const struct settings *settings, struct client **ret, struct error *err)
{
    scoped_free char *url = settings->url ? xstrdup(settings->url) : NULL, *key = NULL;
    if (!url && url_find(settings->data_dir, &url, err) < 0)
        return error_result(err);
    for (size_t length = strlen(url); length && url[length - 1] == '/';)
        url[--length] = '\0';

    struct transport *transport;
    if (url_check(url, err) < 0 || find_key(settings, url, &key, err) < 0 ||
        transport_open(url, key, &transport, err) < 0)
        return error_result(err);
    struct client *client = xcalloc(1, sizeof *client);
    client->transport = transport;
    client->dashboard = xasprintf("%s/#key=%s", url, key);
    client->url = take_pointer(&url);
    client->put_aside = cJSON_CreateArray();
    *ret = client;
    return 0;
}

void client_free(struct client **client)
{
    if (!*client)
        return;
    transport_close((*client)->transport);
    cJSON_Delete((*client)->put_aside);
    free((*client)->dashboard);
    free((*client)->url);
    free(*client);
}

const char *client_dashboard(const struct client *client)
{
    return client->dashboard;
}

cJSON *member(const cJSON *object, const char *name)
{
    return cJSON_GetObjectItemCaseSensitive(object, name);
}

const char *member_text(const cJSON *object, const char *name)
{
    const char *text = cJSON_GetStringValue(member(object, name));
    return text ? text : "";
}

double member_number(const cJSON *object, const char *name)
{
    const cJSON *number = member(object, name);
    return cJSON_IsNumber(number) ? number->valuedouble : 0;
}

void append_escaped(struct buffer *target, const char *text)
{
    for (const unsigned char *c = (const unsigned char *)text; c && *c; c++)
        buffer_printf(target, isalnum(*c) || strchr("/._-", *c) ? "%c" : "%%%02X", *c);
}

int parse_reply(struct buffer *text, cJSON **ret, struct error *err)
{
    for (char *escape = text->data; escape && (escape = strchr(escape, '\\')) && escape[1]; escape += 2)
        if (text_after(escape, "\\u0000"))
            memcpy(escape + 2, (char[]){'f', 'f', 'f', 'd'}, 4);
    *ret = text->length ? cJSON_ParseWithLength(text->data, text->length) : NULL;
    return *ret ? 0 : error_set(err, EPROTO, "the server's reply is not JSON");
}

static int status_code(int status)
{
    if (status == 401 || status == 403)
        return ERROR_KEY_REFUSED;
    if (status == 404)
        return ERROR_NOT_FOUND;
    return status == 503 ? ERROR_UNREACHABLE : EIO;
}

int client_request_text(struct client *client, const char *method, const char *path, cJSON *body,
                        struct buffer *reply, struct error *err)
{
    scoped_buffer struct buffer text = {0};
    if (body)
        json_print(&text, body);
    return client_request_bytes(client, method, path, &text, reply, err);
}

static int check_status(const struct client *client, int status, struct buffer *reply, struct error *err)
{
    if (status < 0 || status / 100 == 2)
        return status < 0 ? status : 0;

    scoped_json cJSON *json = NULL;
    parse_reply(reply, &json, err);
    const char *message = member_text(json, member(json, "error") ? "error" : "message");
    if (!*message)
        return error_set(err, ERROR_UNREACHABLE, "%s answered with status %d, and not as Coppice does",
                         client->url, status);
    return error_set(err, status_code(status), "%s", message);
}

int client_request_bytes(struct client *client, const char *method, const char *path,
                         const struct buffer *body, struct buffer *reply, struct error *err)
{
    return check_status(client, transport_request(client->transport, method, path, body, reply, err), reply,
                        err);
}

int client_download(struct client *client, const char *path, int fd, struct error *err)
{
    scoped_buffer struct buffer reply = {0};
    return check_status(client, transport_download(client->transport, path, fd, &reply, err), &reply, err);
}

int client_upload(struct client *client, const char *path, int fd, cJSON **ret, struct error *err)
{
    scoped_buffer struct buffer reply = {0};
    /* A wrong key is refused in the middle of the body, when the reply cannot be read. */
    if (client_request(client, "GET", "/version", NULL, NULL, err) < 0 ||
        check_status(client, transport_upload(client->transport, path, fd, &reply, err), &reply, err) < 0)
        return error_result(err);
    return parse_reply(&reply, ret, err);
}

int client_request(struct client *client, const char *method, const char *path, cJSON *body, cJSON **ret,
                   struct error *err)
{
    scoped_buffer struct buffer reply = {0};
    int r = client_request_text(client, method, path, body, &reply, err);
    return r < 0 || !ret ? r : parse_reply(&reply, ret, err);
}

int client_send(struct client *client, const char *method, cJSON *params, struct error *err)
{
    cJSON *request = cJSON_CreateObject();
    json_add_text(request, "jsonrpc", "2.0");
    json_add_integer(request, "id", ++client->last_id);
    json_add_text(request, "method", method);
    cJSON_AddItemToObject(request, "params", params);
    scoped_buffer struct buffer text = {0};
    json_print(&text, request);

    if (client->last_id == 1 && transport_connect(client->transport, "/v1/ws", err) < 0) {
        /* A refused upgrade hides its reason, which a plain request gets. */
        struct error reason;
        if (client_request(client, "GET", "/v1/snapshots", NULL, NULL, &reason) < 0)
            *err = reason;
        return error_result(err);
    }
    return transport_send(client->transport, &text, err) < 0 ? error_result(err) : client->last_id;
}

static int read_message(struct client *client, bool wakes, cJSON **ret, struct error *err)
{
    scoped_buffer struct buffer text = {0};
    *ret = NULL;
    int r = transport_receive(client->transport, wakes, &text, err);
    return r < 0 || !text.length ? r : parse_reply(&text, ret, err);
}

int client_receive(struct client *client, cJSON **ret, struct error *err)
{
    *ret = cJSON_DetachItemFromArray(client->put_aside, 0);
    return *ret ? 0 : read_message(client, true, ret, err);
}

int client_call(struct client *client, const char *method, cJSON *params, cJSON **ret, struct error *err)
{
    int id = client_send(client, method, params, err);
    while (id > 0) {
        scoped_json cJSON *message = NULL;
        if (read_message(client, false, &message, err) < 0)
            break;
        /* A request that could not be parsed is refused without its ID. */
        if (member_number(message, "id") != id && !cJSON_IsNull(member(message, "id"))) {
            cJSON_AddItemToArray(client->put_aside, take_pointer(&message));
            continue;
        }
        const cJSON *failure = member(message, "error");
        if (failure)
            return error_set(err, status_code((int)member_number(member(failure, "data"), "status")), "%s",
                             member_text(failure, "message"));
        if (ret)
            *ret = cJSON_DetachItemFromObjectCaseSensitive(message, "result");
        return 0;
    }
    return error_result(err);
}

void client_wake(struct client *client)
{
    transport_wake(client->transport);
}
