/* What tls.c and authority.c share. */
#pragma once

#include "net/tls/tls.h"

#include <openssl/ssl.h>

struct tls_identity {
    SSL_CTX *context;
};

/* As yet without a certificate. */
struct tls_identity *tls_identity_new(void);
/* Describes OpenSSL's first complaint, and forgets the rest. */
int tls_failure(struct error *err, const char *action, const char *object);
/* A pem_password_cb, without which OpenSSL would ask at the terminal. */
int tls_refuse_passphrase(char *buffer, int size, int writing, void *context);
