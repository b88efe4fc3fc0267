/* An OpenSSL 3 provider whose one generator asks the kernel for every byte, and so has no state that a fork
 * could copy. It is loaded into sandboxes' programs, whatever their C library, so it links with nothing. */
#include <errno.h>
#include <openssl/core_dispatch.h>
#include <openssl/core_names.h>
#include <openssl/evp.h>
#include <stdbool.h>
#include <stdint.h>
#include <sys/syscall.h>

#define STRENGTH_BITS 256
#define MAX_REQUEST_BYTES (1 << 16)

static void *new_context(void *provider)
{
    return provider;
}

static int succeed(void)
{
    return 1;
}

static int generate(void *context, unsigned char *bytes, size_t size)
{
    (void)context;
    while (size) {
        long got = SYS_getrandom;
        __asm__ volatile("syscall" : "+a"(got) : "D"(bytes), "S"(size), "d"(0) : "rcx", "r11", "memory");
        if (got < 0 && got != -EINTR)
            return 0;
        bytes += got > 0 ? got : 0;
        size -= got > 0 ? (size_t)got : 0;
    }
    return 1;
}

static bool is_named(const OSSL_PARAM *parameter, const char *name)
{
    const char *key = parameter->key;
    while (*key && *key == *name)
        key++, name++;
    return *key == *name;
}

static int get_parameters(void *context, OSSL_PARAM *parameter)
{
    (void)context;
    for (; parameter && parameter->key; parameter++) {
        uint32_t value = is_named(parameter, OSSL_RAND_PARAM_STATE)         ? EVP_RAND_STATE_READY
                         : is_named(parameter, OSSL_RAND_PARAM_STRENGTH)    ? STRENGTH_BITS
                         : is_named(parameter, OSSL_RAND_PARAM_MAX_REQUEST) ? MAX_REQUEST_BYTES
                                                                            : 0;
        if (value && parameter->data_size == sizeof(uint32_t))
            *(uint32_t *)parameter->data = value;
        else if (value && parameter->data_size == sizeof(uint64_t))
            *(uint64_t *)parameter->data = value;
        else
            continue;
        parameter->return_size = parameter->data_size;
    }
    return 1;
}

/* Each function ignores the arguments that it does not declare. */
#define FUNCTION(id, function) \
    { \
        OSSL_FUNC_##id, (void (*)(void))(function) \
    }

static const OSSL_ALGORITHM *query(void *provider, int operation, int *ret_no_cache)
{
    static const OSSL_DISPATCH generator[] = {
        FUNCTION(RAND_NEWCTX, new_context),
        FUNCTION(RAND_FREECTX, succeed),
        FUNCTION(RAND_INSTANTIATE, succeed),
        FUNCTION(RAND_UNINSTANTIATE, succeed),
        FUNCTION(RAND_RESEED, succeed),
        FUNCTION(RAND_ENABLE_LOCKING, succeed),
        FUNCTION(RAND_GENERATE, generate),
        FUNCTION(RAND_GET_CTX_PARAMS, get_parameters),
        {0},
    };
    static const OSSL_ALGORITHM algorithms[] = {{"GETRANDOM", "provider=coppice", generator, NULL}, {0}};
    (void)provider;
    *ret_no_cache = 0;
    return operation == OSSL_OP_RAND ? algorithms : NULL;
}

int OSSL_provider_init(const OSSL_CORE_HANDLE *handle, const OSSL_DISPATCH *core, const OSSL_DISPATCH **ret,
                       void **ret_context)
{
    static const OSSL_DISPATCH provider[] = {FUNCTION(PROVIDER_QUERY_OPERATION, query), {0}};
    (void)core;
    *ret = provider;
    *ret_context = (void *)handle;
    return 1;
}
