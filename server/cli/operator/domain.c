#include "cli/operator/domain.h"

#include "coppice/fs.h"
#include "coppice/memory.h"
#include "coppice/text.h"

#include <fcntl.h>
#include <netdb.h>
#include <openssl/x509.h>
#include <stdio.h>
#include <string.h>

#define DOMAIN_FILE "domain"
#define ISSUER_FILE "tls-issuer" /* holds the path of what clients should trust */
#define TRUST_FILE "trusted.pem"

#define LABEL_CHARACTERS "abcdefghijklmnopqrstuvwxyz0123456789-"
#define MAX_LABEL_LENGTH 63
#define MAX_NAME_LENGTH (253 - 1 - MAX_LABEL_LENGTH) /* leaves room for a sandbox's label */
#define MAX_TRUST_BYTES (16 * MIB)

const char *const trust_variables[] = {"SSL_CERT_FILE", "NODE_EXTRA_CA_CERTS", "REQUESTS_CA_BUNDLE",
                                       "CURL_CA_BUNDLE", NULL};

char *domain_name(const char *domain)
{
    return xstrndup(domain, strcspn(domain, ":"));
}

/* Clients refuse a wildcard certificate for a name of one label. */
static bool can_take_wildcard(const char *name)
{
    for (const char *label = name;; label++) {
        size_t length = strspn(label, LABEL_CHARACTERS);
        if (!length || length > MAX_LABEL_LENGTH || label[0] == '-' || label[length - 1] == '-')
            return false;
        if (label[length] != '.')
            return !label[length] && label != name && strspn(label, "0123456789") < length &&
                   strlen(name) <= MAX_NAME_LENGTH;
        label += length;
    }
}

int domain_check_settings(const struct settings *settings, struct error *err)
{
    scoped_free char *name = domain_name(settings->domain);
    const char *colon = strchr(settings->domain, ':');
    int64_t port;
    if (!can_take_wildcard(name) || (colon && !parse_integer(colon + 1, 1, UINT16_MAX, &port)))
        return error_set(
            err, EINVAL,
            "--domain must be NAME or NAME:PORT, where NAME has two or more lowercase labels and at "
            "most %d characters, as in " DEFAULT_DOMAIN,
            MAX_NAME_LENGTH);
    if (!settings->tls_cert != !settings->tls_key)
        return error_set(err, EINVAL, "--tls-cert and --tls-key go together");
    return 0;
}

int domain_open(const struct settings *settings, const char *authority, struct tls_identity **ret,
                struct error *err)
{
    scoped_free char *name = domain_name(settings->domain);
    scoped_free char *folder = xasprintf("%s/tls/%s", settings->data_dir, name);
    scoped(tls_identity_free) struct tls_identity *identity = NULL;
    int r = settings->tls_cert ? tls_identity_load(settings->tls_cert, settings->tls_key, &identity, err)
                               : tls_identity_issue(folder, name, &identity, err);
    if (r < 0)
        return r;
    scoped_free char *issuer =
        settings->tls_cert ? realpath(settings->tls_cert, NULL) : xasprintf("%s/" TLS_AUTHORITY_FILE, folder);
    if (!issuer)
        return error_errno(err, "find %s", settings->tls_cert);

    /* With no port, https:// and http:// each imply their own, so only 443 can go unsaid. */
    const char *port = strrchr(strchr(settings->domain, ':') ? settings->domain : authority, ':');
    scoped_free char *domain = xasprintf("%s%s", name, text_equal(port, ":443") ? "" : port);
    if (data_file_write(settings->data_dir, ISSUER_FILE, issuer, err) < 0 ||
        data_file_write(settings->data_dir, DOMAIN_FILE, domain, err) < 0)
        return error_result(err);
    *ret = take_pointer(&identity);
    return 0;
}

int domain_find(const char *data_dir, char **ret, struct error *err)
{
    return data_file_read(data_dir, DOMAIN_FILE, ret, err);
}

/* Takes only certificates, since the file may hold a key too, and only new ones. */
static int add_certificates(struct buffer *bundle, const char *path, struct error *err)
{
    static const char first_line[] = "-----BEGIN CERTIFICATE-----", last_line[] = "-----END CERTIFICATE-----";
    scoped_buffer struct buffer text = {0};
    int r = read_file_at(AT_FDCWD, path, MAX_TRUST_BYTES, &text, err);
    if (r < 0 || !text.length)
        return r;
    for (const char *start, *end = text.data;
         (start = strstr(end, first_line)) && (end = strstr(start, last_line));) {
        size_t length = (size_t)(end - start) + strlen(last_line);
        if (!bundle->length || !memmem(bundle->data, bundle->length, start, length))
            buffer_printf(bundle, "%.*s\n", (int)length, start);
    }
    return 0;
}

int domain_write_trust(const char *data_dir, char **ret_path, struct error *err)
{
    scoped_free char *issuer = NULL;
    scoped_buffer struct buffer bundle = {0};
    if (data_file_read(data_dir, ISSUER_FILE, &issuer, err) < 0 || add_certificates(&bundle, issuer, err) < 0)
        return error_result(err);

    /* Most of the variables replace a program's trust instead of adding to it. An unreadable file gave none.
     */
    scoped_free char *path = xasprintf("%s/" TRUST_FILE, data_dir);
    struct error ignored;
    add_certificates(&bundle, X509_get_default_cert_file(), &ignored);
    add_certificates(&bundle, "/etc/ssl/certs/ca-certificates.crt", &ignored);
    for (const char *const *name = trust_variables; *name; name++) {
        const char *earlier = getenv(*name);
        if (earlier)
            add_certificates(&bundle, earlier, &ignored);
    }

    /* Other shells may be reading it, or writing it too. */
    scoped_free char *draft = xasprintf("%s.%d", path, getpid());
    if (write_file_at(AT_FDCWD, draft, bundle.data, bundle.length, 0644, err) < 0)
        return error_result(err);
    if (rename(draft, path) < 0)
        return error_errno(err, "write %s", path);
    *ret_path = take_pointer(&path);
    return 0;
}

int domain_check_resolution(const struct settings *settings, struct error *err)
{
    /* A running server's domain counts, unless another is asked about. */
    scoped_free char *url = NULL, *served = NULL;
    bool is_served = text_equal(settings->domain, DEFAULT_DOMAIN) &&
                     data_file_read(settings->data_dir, URL_FILE, &url, err) == 0 &&
                     domain_find(settings->data_dir, &served, err) == 0;
    scoped_free char *name = domain_name(is_served ? served : settings->domain);
    scoped_free char *host = xasprintf("8000-i%020u.%s", arc4random(), name);
    struct addrinfo *found;
    if (getaddrinfo(host, NULL, NULL, &found) == 0) {
        freeaddrinfo(found);
        return 0;
    }
    scoped_free char *remedy =
        text_equal(strrchr(name, '.'), ".localhost")
            ? xstrdup("install libnss-myhostname, or use systemd-resolved")
            : xasprintf("add a DNS record for *.%s, or give dnsmasq the line address=/%s/ADDRESS", name,
                        name);
    return error_set(err, ENOENT,
                     "names under %s do not resolve, which getHost and `coppice env --tls` need; %s", name,
                     remedy);
}

int domain_check_certificate(const struct settings *settings, struct error *err)
{
    scoped(tls_identity_free) struct tls_identity *identity = NULL;
    struct error cause;
    if (!settings->tls_cert ||
        tls_identity_load(settings->tls_cert, settings->tls_key, &identity, &cause) == 0)
        return 0;
    return error_set(err, cause.code, "%s; correct --tls-cert and --tls-key, or leave both out",
                     cause.message);
}
