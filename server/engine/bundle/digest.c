/* SHA-256 fails only for want of memory. */
#include "engine/bundle/bundle.h"

EVP_MD_CTX *digest_new(void)
{
    EVP_MD_CTX *digest = EVP_MD_CTX_new();
    if (!digest || !EVP_DigestInit_ex(digest, EVP_sha256(), NULL))
        abort();
    return digest;
}

void digest_add(EVP_MD_CTX *digest, const void *bytes, size_t length)
{
    if (digest && !EVP_DigestUpdate(digest, bytes, length))
        abort();
}

struct seal digest_seal(EVP_MD_CTX *digest)
{
    struct seal seal = {.frame = {0x5c, 0x2a, 0x4d, 0x18, SHA256_DIGEST_LENGTH}};
    if (!EVP_DigestFinal_ex(digest, seal.digest, NULL))
        abort();
    return seal;
}
