/* The wildcard domain under which sandboxes are reached, and the certificate for it. */
#pragma once

#include "cli/cli.h"
#include "net/tls/tls.h"

#define DEFAULT_DOMAIN "sbx.localhost"

/* Checks --domain, --tls-cert and --tls-key, without reading any file. */
int domain_check_settings(const struct settings *settings, struct error *err);
/* Without its port. The caller frees it. */
char *domain_name(const char *domain);

/* For the server, which listens on `authority`. Leaves in the data folder what the next two calls read. */
int domain_open(const struct settings *settings, const char *authority, struct tls_identity **ret,
                struct error *err);
/* NAME:PORT as clients write it. The caller frees *ret. */
int domain_find(const char *data_dir, char **ret, struct error *err);
/* Writes a file of all that this user's programs trust, and the server's certificates. The caller frees
 * *ret_path. */
int domain_write_trust(const char *data_dir, char **ret_path, struct error *err);
/* Those through which programs find such a file; the last is NULL. */
extern const char *const trust_variables[];

/* For doctor. */
int domain_check_resolution(const struct settings *settings, struct error *err);
int domain_check_certificate(const struct settings *settings, struct error *err);
