/* Reports a sandbox's listening TCP ports every second, from its kernel's tables. */
#include "api/legacy/legacy.h"
#include "coppice/files.h"
#include "coppice/memory.h"
#include "coppice/text.h"

#include <arpa/inet.h>
#include <string.h>

#define PERIOD_MS 1000
/* Listeners come first in a table, so this cuts off only connections. */
#define MAX_TABLE_BYTES (256 * KIB)
#define LISTEN_STATE "0A"
#define WORD_DIGITS ((size_t)8)
#define PORT_DIGITS 4
#define HEX_DIGITS "0123456789ABCDEF"

static const char *const tables[] = {"/proc/net/tcp", "/proc/net/tcp6"};

struct scan {
    struct publisher publisher;
    uv_timer_t *timer; /* which takes a turn of the loop to close */
    size_t table_index;
    struct buffer table;
    cJSON *ports;
};

/* A row begins "0: 0100007F:1F40 00000000:0000 0A", with each word of an address in the host's byte order. */
static void add_listener(cJSON *ports, char *row)
{
    char *rest, *columns[4];
    for (size_t i = 0; i < ARRAY_LENGTH(columns); i++)
        if (!(columns[i] = strtok_r(i ? NULL : row, " ", &rest)))
            return;
    const char *local = columns[1];
    size_t digits = strspn(local, HEX_DIGITS);
    if (!text_equal(columns[3], LISTEN_STATE) || (digits != WORD_DIGITS && digits != 4 * WORD_DIGITS) ||
        local[digits] != ':' || strspn(local + digits + 1, HEX_DIGITS) != PORT_DIGITS)
        return;

    /* The agent listens on these, and from outside they lead to no program of the sandbox's anyway. */
    long number = strtol(local + digits + 1, NULL, 16);
    for (size_t i = 0; i < WIRE_LOCAL_PORT_COUNT; i++)
        if (number == wire_local_port(i))
            return;

    uint32_t words[4];
    for (size_t i = 0; i < digits / WORD_DIGITS; i++) {
        char word[WORD_DIGITS + 1] = {0};
        memcpy(word, local + i * WORD_DIGITS, WORD_DIGITS);
        words[i] = (uint32_t)strtoul(word, NULL, 16);
    }
    char address[INET6_ADDRSTRLEN];
    cJSON *port = cJSON_CreateObject();
    json_add_text(port, "Ip",
                  inet_ntop(digits == WORD_DIGITS ? AF_INET : AF_INET6, words, address, sizeof address));
    json_add_integer(port, "Port", number);
    json_add_text(port, "State", "LISTEN");
    cJSON_AddItemToArray(ports, port);
}

static void read_table(struct scan *scan);

static void on_tick(uv_timer_t *timer)
{
    struct scan *scan = timer->data;
    scan->table_index = 0;
    scan->ports = cJSON_CreateArray();
    read_table(scan);
}

/* A paused sandbox, or a client that is behind, gets no report this time. */
static void end_round(struct scan *scan, bool is_whole)
{
    if (is_whole && !scan->publisher.flow.session->held_back)
        publish(&scan->publisher, TOPIC_MAIN, take_pointer(&scan->ports));
    cJSON_Delete(take_pointer(&scan->ports));
    uv_timer_start(scan->timer, on_tick, PERIOD_MS, 0);
}

static void on_table(void *context, const struct error *failure)
{
    struct scan *scan = context;
    scan->publisher.flow.operation = NULL;
    for (char *rest = scan->table.data, *row; (row = strsep(&rest, "\n"));)
        add_listener(scan->ports, row);
    buffer_free(&scan->table);
    if (failure && failure->code != ENOENT) /* a kernel need not have IPv6 */
        end_round(scan, false);
    else if (++scan->table_index == ARRAY_LENGTH(tables))
        end_round(scan, true);
    else
        read_table(scan);
}

static void on_open(void *context, uint64_t size_bytes)
{
    (void)context;
    (void)size_bytes;
}

static void on_data(void *context, const char *bytes, size_t length)
{
    struct scan *scan = context;
    buffer_append(&scan->table, bytes, length);
    if (scan->table.length < MAX_TABLE_BYTES)
        return;
    operation_cancel(scan->publisher.flow.operation);
    on_table(scan, NULL);
}

static void read_table(struct scan *scan)
{
    static const struct file_reader reader = {on_open, on_data, on_table};
    struct flow *flow = &scan->publisher.flow;
    struct sandbox *sandbox = sandbox_find(flow->session->api->core, flow->session->sandbox_id);
    struct error ignored;
    flow->operation =
        sandbox ? file_read(sandbox, tables[scan->table_index], "root", &reader, scan, &ignored) : NULL;
    if (!flow->operation)
        end_round(scan, false);
}

static void free_timer(uv_handle_t *timer)
{
    free(timer);
}

static void release(struct flow *flow)
{
    struct scan *scan = (struct scan *)flow;
    uv_close((uv_handle_t *)scan->timer, free_timer);
    buffer_free(&scan->table);
    cJSON_Delete(scan->ports);
}

int legacy_scan_ports(struct call *call, struct error *err)
{
    struct fields fields = call_fields(call, err);
    legacy_expect_event(&fields, "scanOpenedPorts");
    if (fields_close(&fields) < 0 || !call_any_sandbox(call, err))
        return error_result(err);
    struct scan *scan = publisher_new(sizeof *scan, call, "codeSnippet", NULL, err);
    if (!scan)
        return error_result(err);
    scan->timer = xcalloc(1, sizeof *scan->timer);
    uv_timer_init(core_loop(call->api->core), scan->timer);
    scan->timer->data = scan;
    scan->publisher.flow.release = release;
    uv_timer_start(scan->timer, on_tick, 0, 0);
    publisher_subscribe(&scan->publisher, TOPIC_MAIN, call);
    return 0;
}
