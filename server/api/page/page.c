/* The dashboard's files. They hold no secret: the page takes the key from its address and opens /v1/ws. */
#include "api/dialects.h"
#include "coppice/embed.h"

EMBED_FILE(page_html, "web/index.html");
EMBED_FILE(page_script, "web/app.js");
EMBED_FILE(page_style, "web/app.css");

/* xterm.js writes style elements. */
#define CONTENT_SECURITY_POLICY \
    "default-src 'none'; script-src 'self'; style-src 'self' 'unsafe-inline'; img-src 'self' data:; " \
    "font-src data:; connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"

static int send_file(struct call *call, const char *type, const char *bytes, size_t length)
{
    http_add_header(call->http, "Content-Security-Policy", CONTENT_SECURITY_POLICY);
    http_add_header(call->http, "Referrer-Policy", "no-referrer");
    http_add_header(call->http, "Cache-Control", "no-cache");
    call_reply_bytes(call, 200, type, bytes, length);
    return 0;
}

static int get_html(struct call *call, struct error *err)
{
    (void)err;
    return send_file(call, "text/html; charset=utf-8", page_html, EMBEDDED_SIZE(page_html));
}

static int get_script(struct call *call, struct error *err)
{
    (void)err;
    return send_file(call, "text/javascript; charset=utf-8", page_script, EMBEDDED_SIZE(page_script));
}

static int get_style(struct call *call, struct error *err)
{
    (void)err;
    return send_file(call, "text/css; charset=utf-8", page_style, EMBEDDED_SIZE(page_style));
}

static const struct route routes[] = {
    {"GET", "/", get_html, BODY_NONE, PUBLIC},
    {"GET", "/app.js", get_script, BODY_NONE, PUBLIC},
    {"GET", "/app.css", get_style, BODY_NONE, PUBLIC},
    {0},
};

const struct dialect page_dialect = {.routes = routes, .send_error = native_send_error};
