/* The heads that forward.c passes on. */
#pragma once

#include "net/proxy/forward.h"

bool wants_websocket(const struct http_request *request);
bool is_chunked(const struct http_head *head);
/* Chunks are undone and made again, which would hide any other transfer coding. */
bool has_known_coding(const struct http_head *head);

void write_request_head(struct buffer *out, const struct http_request *request, const char *host,
                        const struct forward_stream *stream, void *context);
/* Adds the reply's headers to the request's own reply, less those about the connection and the framing. */
void copy_reply_headers(struct http_request *request, const struct http_head *reply);
