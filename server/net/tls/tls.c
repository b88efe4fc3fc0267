#include "coppice/memory.h"
#include "net/tls/internal.h"

#include <openssl/err.h>
#include <string.h>

struct tls_session {
    SSL *ssl;
};

int tls_failure(struct error *err, const char *action, const char *object)
{
    unsigned long code = ERR_get_error();
    ERR_clear_error();
    const char *reason =
        ERR_SYSTEM_ERROR(code) ? strerror(ERR_GET_REASON(code)) : ERR_reason_error_string(code);
    return error_set(err, EINVAL, "%s %s: %s", action, object, reason ? reason : "OpenSSL gave no reason");
}

/* NOLINTNEXTLINE(readability-non-const-parameter): OpenSSL's signature */
int tls_refuse_passphrase(char *buffer, int size, int writing, void *context)
{
    (void)buffer, (void)size, (void)writing, (void)context;
    return -1;
}

static int choose_protocol(SSL *ssl, const unsigned char **ret, unsigned char *ret_length,
                           const unsigned char *offered, unsigned offered_length, void *context)
{
    (void)ssl, (void)context;
    static const unsigned char ours[] = "\x08http/1.1";
    int outcome = SSL_select_next_proto((unsigned char **)ret, ret_length, ours, sizeof ours - 1, offered,
                                        offered_length);
    return outcome == OPENSSL_NPN_NEGOTIATED ? SSL_TLSEXT_ERR_OK : SSL_TLSEXT_ERR_NOACK;
}

struct tls_identity *tls_identity_new(void)
{
    SSL_CTX *context = SSL_CTX_new(TLS_server_method());
    if (!context)
        abort();
    SSL_CTX_set_min_proto_version(context, TLS1_2_VERSION);
    SSL_CTX_set_options(context, SSL_OP_NO_RENEGOTIATION);
    SSL_CTX_set_mode(context, SSL_MODE_RELEASE_BUFFERS);
    SSL_CTX_set_session_cache_mode(context, SSL_SESS_CACHE_OFF); /* tickets need no memory here */
    SSL_CTX_set_alpn_select_cb(context, choose_protocol, NULL);
    SSL_CTX_set_default_passwd_cb(context, tls_refuse_passphrase);
    struct tls_identity *identity = xcalloc(1, sizeof *identity);
    identity->context = context;
    return identity;
}

int tls_identity_load(const char *chain_path, const char *key_path, struct tls_identity **ret,
                      struct error *err)
{
    scoped(tls_identity_free) struct tls_identity *identity = tls_identity_new();
    if (SSL_CTX_use_certificate_chain_file(identity->context, chain_path) != 1)
        return tls_failure(err, "read the PEM certificates in", chain_path);
    if (SSL_CTX_use_PrivateKey_file(identity->context, key_path, SSL_FILETYPE_PEM) != 1 ||
        SSL_CTX_check_private_key(identity->context) != 1)
        return tls_failure(err, "read the certificate's key, in PEM without a passphrase, from", key_path);
    *ret = take_pointer(&identity);
    return 0;
}

void tls_identity_free(struct tls_identity **identity)
{
    if (*identity)
        SSL_CTX_free((*identity)->context);
    free(take_pointer(identity));
}

static struct tls_session *new_session(SSL_CTX *context)
{
    SSL *ssl = context ? SSL_new(context) : NULL;
    BIO *in = BIO_new(BIO_s_mem()), *out = BIO_new(BIO_s_mem());
    if (!ssl || !in || !out)
        abort();
    SSL_set_bio(ssl, in, out);
    struct tls_session *session = xcalloc(1, sizeof *session);
    session->ssl = ssl;
    return session;
}

struct tls_session *tls_session_new(struct tls_identity *identity)
{
    struct tls_session *session = new_session(identity->context);
    SSL_set_accept_state(session->ssl);
    return session;
}

struct tls_session *tls_session_connect(void)
{
    static SSL_CTX *context;
    if (!context)
        context = SSL_CTX_new(TLS_client_method());
    struct tls_session *session = new_session(context);
    SSL_set_options(session->ssl, SSL_OP_NO_RENEGOTIATION);
    SSL_connect(session->ssl);
    return session;
}

void tls_session_free(struct tls_session *session)
{
    if (session)
        SSL_free(session->ssl);
    free(session);
}

bool tls_decrypt(struct tls_session *session, const void *records, size_t length, struct buffer *plain)
{
    size_t done;
    if (!BIO_write_ex(SSL_get_rbio(session->ssl), records, length, &done))
        return false;
    ERR_clear_error(); /* SSL_get_error reads a queue that the whole thread shares */
    while (SSL_read_ex(session->ssl, buffer_reserve(plain, SSL3_RT_MAX_PLAIN_LENGTH),
                       SSL3_RT_MAX_PLAIN_LENGTH, &done))
        buffer_commit(plain, done);
    return SSL_get_error(session->ssl, 0) == SSL_ERROR_WANT_READ;
}

bool tls_is_established(const struct tls_session *session)
{
    return SSL_is_init_finished(session->ssl);
}

bool tls_was_finished(const struct tls_session *session)
{
    return tls_is_established(session) && SSL_get_shutdown(session->ssl) & SSL_RECEIVED_SHUTDOWN;
}

bool tls_encrypt(struct tls_session *session, const void *bytes, size_t length)
{
    size_t written;
    return SSL_write_ex(session->ssl, bytes, length, &written);
}

void tls_finish(struct tls_session *session)
{
    if (SSL_is_init_finished(session->ssl) && !(SSL_get_shutdown(session->ssl) & SSL_SENT_SHUTDOWN))
        SSL_shutdown(session->ssl);
}

void tls_take_records(struct tls_session *session, struct buffer *out)
{
    BIO *records = SSL_get_wbio(session->ssl);
    size_t length = BIO_ctrl_pending(records);
    if (length && BIO_read_ex(records, buffer_reserve(out, length), length, &length))
        buffer_commit(out, length);
}
