/* TLS between buffers, so that one port can serve it beside plain HTTP. */
#pragma once

#include "coppice/buffer.h"

#include <stdbool.h>

/* No HTTP method begins with this byte. */
#define TLS_HANDSHAKE_BYTE 0x16

struct tls_identity;
struct tls_session;

/* These block. A certificate chain and its key, in PEM. */
int tls_identity_load(const char *chain_path, const char *key_path, struct tls_identity **ret,
                      struct error *err);
/* A new certificate for DOMAIN, *.DOMAIN and loopback. Its authority is kept in `folder`, and can vouch for
 * no other name. */
int tls_identity_issue(const char *folder, const char *domain, struct tls_identity **ret, struct error *err);
void tls_identity_free(struct tls_identity **identity);

/* The authority's certificate in that folder, which clients must trust. */
#define TLS_AUTHORITY_FILE "authority.pem"

struct tls_session *tls_session_new(struct tls_identity *identity);
/* The client's side, which verifies nothing. Its first records await sending. */
struct tls_session *tls_session_connect(void);
void tls_session_free(struct tls_session *session);
/* Appends what the records hold to *plain. False once the peer has closed or broken the protocol. */
bool tls_decrypt(struct tls_session *session, const void *records, size_t length, struct buffer *plain);
bool tls_is_established(const struct tls_session *session);
/* Whether the peer closed in good order. */
bool tls_was_finished(const struct tls_session *session);
bool tls_encrypt(struct tls_session *session, const void *bytes, size_t length);
/* Tells the peer that nothing was cut off. May be repeated. */
void tls_finish(struct tls_session *session);
/* Moves the records that await sending, which the calls above may make, to *out. */
void tls_take_records(struct tls_session *session, struct buffer *out);
