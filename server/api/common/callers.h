/* Keeps web pages from using a visitor's browser to reach the server.
 *
 * A page can send requests to any address, and then the browser names the page in Origin. Or its owner can
 * point the page's own name at this machine (DNS rebinding), and then that name is in Host. */
#pragma once

#include "coppice/error.h"

struct api;
struct http_request;

/* Checks the form of --hosts, which may be NULL. */
int callers_check_host_list(const char *list, struct error *err);

/* A failure is EINVAL or EACCES, with a message that needs no escaping. */
int callers_check_host(const struct api *api, const struct http_request *request, struct error *err);
int callers_check_origin(const struct http_request *request, struct error *err);
