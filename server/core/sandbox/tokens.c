/* A sandbox's tokens follow from its ID and the data folder's secret, so they outlast a pause and a restart
 * without being stored. */
#include "coppice/fs.h"
#include "coppice/memory.h"
#include "core/sandbox/record.h"

#include <fcntl.h>
#include <openssl/hmac.h>

#define SECRET_FILE "token-secret"

static int make_secret(struct core *core, int dir_fd, struct error *err)
{
    arc4random_buf(core->sandboxes->token_secret, TOKEN_SECRET_BYTES);
    return replace_file_at(dir_fd, SECRET_FILE, core->sandboxes->token_secret, TOKEN_SECRET_BYTES, err);
}

int tokens_load_secret(struct core *core, const char *data_dir, struct error *err)
{
    scoped_fd int dir_fd = open(data_dir, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (dir_fd < 0)
        return error_errno(err, "open %s", data_dir);
    scoped_buffer struct buffer secret = {0};
    int r = read_file_at(dir_fd, SECRET_FILE, KIB, &secret, err);
    if (r < 0)
        return r == -ENOENT ? make_secret(core, dir_fd, err) : r;
    if (secret.length != TOKEN_SECRET_BYTES)
        return error_set(err, EBADMSG,
                         "%s/" SECRET_FILE " is damaged; remove it, and paused sandboxes get new tokens",
                         data_dir);
    memcpy(core->sandboxes->token_secret, secret.data, TOKEN_SECRET_BYTES);
    return 0;
}

static void write_token(char out[static SANDBOX_TOKEN_LENGTH + 1], const unsigned char *bytes)
{
    for (size_t i = 0; i < SANDBOX_TOKEN_LENGTH; i++)
        out[i] = "0123456789abcdef"[(i % 2 ? bytes[i / 2] : bytes[i / 2] >> 4) & 15];
    out[SANDBOX_TOKEN_LENGTH] = '\0';
}

void tokens_derive(const struct core *core, struct sandbox_info *info)
{
    unsigned char digest[EVP_MAX_MD_SIZE];
    if (!HMAC(EVP_sha512(), core->sandboxes->token_secret, TOKEN_SECRET_BYTES,
              (const unsigned char *)info->id, strlen(info->id), digest, NULL))
        abort();
    write_token(info->access_token, digest);
    write_token(info->traffic_token, digest + SANDBOX_TOKEN_LENGTH / 2);
}
