/* Signed URLs for /files. A signature is a hash of what may be done and of the sandbox's token. */
#include "api/e2b/e2b.h"
#include "coppice/clock.h"
#include "coppice/memory.h"
#include "coppice/text.h"

#include <openssl/evp.h>
#include <string.h>

#define VERSION "v1_"

/* What is hashed is PATH:OPERATION:USER:TOKEN, and then :EXPIRY if there is one. */
struct claim {
    EVP_MD_CTX *before_token;
    EVP_MD_CTX *scratch;
    const char *expiry;
    const char *signature;
};

static void claim_free(struct claim *claim)
{
    EVP_MD_CTX_free(claim->before_token);
    EVP_MD_CTX_free(claim->scratch);
}

static bool hash_text(EVP_MD_CTX *hash, const char *text)
{
    return !text || EVP_DigestUpdate(hash, text, strlen(text));
}

static bool is_signed_by(const struct claim *claim, const struct sandbox *sandbox)
{
    EVP_MD_CTX *hash = claim->scratch;
    unsigned char digest[EVP_MAX_MD_SIZE], text[2 * EVP_MAX_MD_SIZE];
    unsigned size;
    if (!EVP_MD_CTX_copy_ex(hash, claim->before_token) ||
        !hash_text(hash, sandbox_info(sandbox)->access_token) ||
        !hash_text(hash, claim->expiry ? ":" : NULL) || !hash_text(hash, claim->expiry) ||
        !EVP_DigestFinal_ex(hash, digest, &size))
        return false;
    EVP_EncodeBlock(text, digest, (int)size);
    text[strcspn((char *)text, "=")] = '\0';
    return secret_equal(claim->signature, (char *)text);
}

/* With E2B_SANDBOX_URL set, the SDKs put no sandbox's ID into the URL. */
static const struct sandbox *find_signer(struct call *call, const struct claim *claim)
{
    if (call->id) {
        const struct sandbox *named = sandbox_find_any(call->api->core, call->id);
        return named && is_signed_by(claim, named) ? named : NULL;
    }
    struct sandbox *sandbox = sandbox_first(call->api->core);
    while (sandbox && !is_signed_by(claim, sandbox))
        sandbox = sandbox_next(sandbox);
    return sandbox;
}

bool files_is_signed(const struct http_request *request)
{
    return text_equal(request->path, "/files") && query_get(&request->query, "signature") &&
           !http_header(request, "X-Access-Token");
}

int files_check_signature(struct call *call, struct error *err)
{
    files_allow_any_origin(call->http);
    const struct query *query = &call->http->query;
    scoped(claim_free) struct claim claim = {EVP_MD_CTX_new(), EVP_MD_CTX_new(),
                                             query_get(query, "signature_expiration"),
                                             text_after(query_get(query, "signature"), VERSION)};
    int64_t expiry_s = INT64_MAX;
    if (!claim.signature)
        return error_set(err, ERROR_UNAUTHENTICATED, "a signature that begins with " VERSION " is required");
    if (claim.expiry &&
        (strlen(claim.expiry) > 20 || !parse_integer(claim.expiry, INT64_MIN, INT64_MAX, &expiry_s)))
        return error_set(err, EINVAL, "signature_expiration must be a whole number of seconds since 1970");

    EVP_MD_CTX *hash = claim.before_token;
    if (!hash || !claim.scratch || !EVP_DigestInit_ex(hash, EVP_sha256(), NULL) ||
        !hash_text(hash, query_get(query, "path")) ||
        !hash_text(hash, text_equal(call->http->head.method, "POST") ? ":write:" : ":read:") ||
        !hash_text(hash, query_get(query, "username")) || !hash_text(hash, ":"))
        return error_set(err, ERROR_INTERNAL, "SHA-256 is not available");
    const struct sandbox *signer = find_signer(call, &claim);
    if (!signer)
        return error_set(err, ERROR_UNAUTHENTICATED, "invalid signature, or its sandbox has ended");
    if (expiry_s < unix_time_ms() / 1000)
        return error_set(err, ERROR_UNAUTHENTICATED, "signature is already expired");
    call->witness.credential = CREDENTIAL_SIGNATURE;
    if (!call->id)
        call->id = xstrdup(sandbox_info(signer)->id);
    return 0;
}

/* A signed URL is meant for a page on another site, and no cookie is ever a credential here. */
void files_allow_any_origin(struct http_request *request)
{
    http_add_header(request, "Access-Control-Allow-Origin", "*");
    http_add_header(request, "Access-Control-Expose-Headers", "*");
}

int files_preflight(struct call *call, struct error *err)
{
    (void)err;
    files_allow_any_origin(call->http);
    http_add_header(call->http, "Access-Control-Allow-Methods", "GET, POST");
    http_add_header(call->http, "Access-Control-Allow-Headers", "*");
    call_reply(call, 204, NULL);
    return 0;
}
