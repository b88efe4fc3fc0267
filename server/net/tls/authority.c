/* The local certificate authority. It outlasts restarts, so clients trust it once. The server's own key is
 * made at each start and never stored. */
#include "coppice/fs.h"
#include "coppice/memory.h"
#include "net/tls/internal.h"

#include <fcntl.h>
#include <openssl/pem.h>
#include <openssl/x509v3.h>
#include <stdio.h>

#define AUTHORITY_KEY_FILE "authority.key"
#define AUTHORITY_DAYS (30 * 365)
#define SERVER_DAYS 820 /* Apple's systems refuse more than 825 */

struct credential {
    EVP_PKEY *key;
    X509 *certificate;
};

struct extension {
    int id;
    const char *value;
};

static void credential_free(struct credential *credential)
{
    EVP_PKEY_free(credential->key);
    X509_free(credential->certificate);
}

static void bio_free(BIO **bio)
{
    BIO_free(*bio);
}

static bool describe(X509 *certificate, const char *title, int days)
{
    uint64_t serial;
    arc4random_buf(&serial, sizeof serial);
    /* Clients look an authority up by name, and may know those of several servers. */
    scoped_free char *name = xasprintf("%s %08x", title, arc4random());
    return X509_set_version(certificate, X509_VERSION_3) &&
           ASN1_INTEGER_set_uint64(X509_get_serialNumber(certificate), serial | 1) &&
           X509_time_adj_ex(X509_getm_notBefore(certificate), -1, 0, NULL) &&
           X509_time_adj_ex(X509_getm_notAfter(certificate), days, 0, NULL) &&
           X509_NAME_add_entry_by_NID(X509_get_subject_name(certificate), NID_commonName, MBSTRING_ASC,
                                      (const unsigned char *)name, -1, -1, 0);
}

/* `issuer` may be `made` itself. The extensions end with an empty one. */
static bool certify(struct credential *made, const struct credential *issuer, const char *title, int days,
                    const struct extension *extensions)
{
    made->key = EVP_EC_gen("P-256");
    X509 *certificate = made->certificate = X509_new();
    if (!made->key || !certificate || !describe(certificate, title, days) ||
        !X509_set_pubkey(certificate, made->key) ||
        !X509_set_issuer_name(certificate, X509_get_subject_name(issuer->certificate)))
        return false;

    X509V3_CTX context = {0};
    X509V3_set_ctx(&context, issuer->certificate, certificate, NULL, NULL, 0);
    for (; extensions->value; extensions++) {
        X509_EXTENSION *extension = X509V3_EXT_conf_nid(NULL, &context, extensions->id, extensions->value);
        bool added = extension && X509_add_ext(certificate, extension, -1);
        X509_EXTENSION_free(extension);
        if (!added)
            return false;
    }
    return X509_sign(certificate, issuer->key, EVP_sha256()) > 0;
}

/* Writes the key or else the certificate, all or nothing. */
static int save(const char *path, EVP_PKEY *key, X509 *certificate, struct error *err)
{
    scoped_free char *draft = xasprintf("%s.new", path);
    scoped_fd int fd = open(draft, O_WRONLY | O_CREAT | O_TRUNC | O_NOFOLLOW | O_CLOEXEC, key ? 0600 : 0644);
    scoped(bio_free) BIO *file = fd < 0 ? NULL : BIO_new_fd(fd, BIO_NOCLOSE);
    bool written = file && (key ? PEM_write_bio_PrivateKey(file, key, NULL, NULL, 0, NULL, NULL)
                                : PEM_write_bio_X509(file, certificate));
    return !written || fsync(fd) < 0 || rename(draft, path) < 0 ? error_errno(err, "write %s", path) : 0;
}

static bool found_authority(struct credential *authority, const char *domain)
{
    scoped_free char *limits = xasprintf("critical,permitted;DNS:%s,permitted;DNS:localhost,"
                                         "permitted;IP:127.0.0.0/255.0.0.0,"
                                         "permitted;IP:::1/ffff:ffff:ffff:ffff:ffff:ffff:ffff:ffff",
                                         domain);
    const struct extension extensions[] = {
        {NID_basic_constraints, "critical,CA:TRUE,pathlen:0"},
        {NID_key_usage, "critical,keyCertSign,cRLSign"},
        {NID_subject_key_identifier, "hash"},
        {NID_name_constraints, limits},
        {0},
    };
    return certify(authority, authority, "Coppice local authority", AUTHORITY_DAYS, extensions);
}

static int open_authority(struct credential *authority, const char *folder, const char *domain,
                          struct error *err)
{
    scoped_free char *key_path = xasprintf("%s/" AUTHORITY_KEY_FILE, folder);
    scoped_free char *path = xasprintf("%s/" TLS_AUTHORITY_FILE, folder);
    /* The certificate is written last, so without it nobody can have trusted the key. */
    if (access(path, F_OK) < 0 && errno == ENOENT) {
        if (!found_authority(authority, domain))
            return tls_failure(err, "make an authority for", domain);
        if (make_directories(folder, 0700, err) < 0 || save(key_path, authority->key, NULL, err) < 0)
            return error_result(err);
        return save(path, NULL, authority->certificate, err);
    }

    scoped(bio_free) BIO *key_file = BIO_new_file(key_path, "r");
    scoped(bio_free) BIO *file = BIO_new_file(path, "r");
    if (!key_file || !file ||
        !PEM_read_bio_PrivateKey(key_file, &authority->key, tls_refuse_passphrase, NULL) ||
        !PEM_read_bio_X509(file, &authority->certificate, tls_refuse_passphrase, NULL) ||
        !X509_check_private_key(authority->certificate, authority->key))
        return error_set(err, EBADMSG, "the authority in %s is damaged; remove that folder to get a new one",
                         folder);
    return 0;
}

int tls_identity_issue(const char *folder, const char *domain, struct tls_identity **ret, struct error *err)
{
    scoped(credential_free) struct credential authority = {0}, server = {0};
    if (open_authority(&authority, folder, domain, err) < 0)
        return error_result(err);

    scoped_free char *names = xasprintf("DNS:*.%s,DNS:%s,DNS:localhost,IP:127.0.0.1,IP:::1", domain, domain);
    const struct extension extensions[] = {
        {NID_basic_constraints, "critical,CA:FALSE"},
        {NID_key_usage, "critical,digitalSignature"},
        {NID_ext_key_usage, "serverAuth"},
        {NID_subject_key_identifier, "hash"},
        {NID_authority_key_identifier, "keyid"},
        {NID_subject_alt_name, names},
        {0},
    };
    scoped(tls_identity_free) struct tls_identity *identity = tls_identity_new();
    if (!certify(&server, &authority, "Coppice server", SERVER_DAYS, extensions) ||
        SSL_CTX_use_cert_and_key(identity->context, server.certificate, server.key, NULL, 1) != 1)
        return tls_failure(err, "issue a certificate for", domain);
    *ret = take_pointer(&identity);
    return 0;
}
