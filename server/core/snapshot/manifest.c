#include "core/snapshot/manifest.h"

#include "coppice/memory.h"
#include "coppice/sandbox.h"

#define MANIFEST_VERSION 4
/* Linux refuses to pass a longer argument or variable to a program. */
#define MAX_EXEC_TEXT_BYTES (128 * KIB - 1)

int pairs_check(const struct pairs *pairs, const char *what, struct error *err)
{
    if (pairs->count > SANDBOX_MAX_PAIRS)
        return error_set(err, E2BIG, "%s has %zu entries; the limit is %d", what, pairs->count,
                         SANDBOX_MAX_PAIRS);
    size_t bytes = 0;
    for (size_t i = 0; i < pairs->count; i++)
        bytes += strlen(pairs->items[i].key) + strlen(pairs->items[i].value);
    if (bytes > SANDBOX_MAX_PAIRS_BYTES)
        return error_set(err, E2BIG, "%s has %zu bytes; the limit is %zu", what, bytes,
                         SANDBOX_MAX_PAIRS_BYTES);
    return 0;
}

int pairs_check_env(const struct pairs *env, struct error *err)
{
    for (size_t i = 0; i < env->count; i++) {
        const struct pair *pair = &env->items[i];
        if (!*pair->key || strchr(pair->key, '='))
            return error_set(err, EINVAL, "'%.100s' cannot name an environment variable", pair->key);
        if (strlen(pair->key) + 1 + strlen(pair->value) > MAX_EXEC_TEXT_BYTES)
            return error_set(err, E2BIG, "environment variable %.100s is longer than %zu bytes", pair->key,
                             MAX_EXEC_TEXT_BYTES);
    }
    return pairs_check(env, "the environment", err);
}

void pairs_encode(struct buffer *out, const struct pairs *pairs)
{
    wire_put_number(out, pairs->count);
    for (size_t i = 0; i < pairs->count; i++) {
        wire_put_text(out, pairs->items[i].key);
        wire_put_text(out, pairs->items[i].value);
    }
}

void pairs_decode(struct wire_reader *in, struct pairs *ret)
{
    ret->count = wire_get_number(in, SANDBOX_MAX_PAIRS);
    ret->items = xcalloc(ret->count, sizeof *ret->items);
    for (size_t i = 0; i < ret->count; i++) {
        ret->items[i].key = xstrdup(wire_get_text(in));
        ret->items[i].value = xstrdup(wire_get_text(in));
    }
}

static size_t length_of(const char *text)
{
    return text ? strlen(text) : 0;
}

int config_check(const struct command_config *config, struct error *err)
{
    if (!config->argc || !*config->argv[0])
        return error_set(err, EINVAL, "the command names no program");
    if (config->argc > COMMAND_MAX_ARGUMENTS)
        return error_set(err, E2BIG, "the command has %zu arguments; the limit is %d", config->argc,
                         COMMAND_MAX_ARGUMENTS);
    size_t bytes = length_of(config->user) + length_of(config->cwd) + length_of(config->tag);
    for (size_t i = 0; i < config->argc; i++) {
        size_t length = strlen(config->argv[i]);
        if (length > MAX_EXEC_TEXT_BYTES)
            return error_set(err, E2BIG, "argument %zu of the command is longer than %zu bytes", i,
                             MAX_EXEC_TEXT_BYTES);
        bytes += length;
    }
    if (bytes > COMMAND_MAX_CONFIG_BYTES)
        return error_set(err, E2BIG, "the command has %zu bytes; the limit is %zu", bytes,
                         COMMAND_MAX_CONFIG_BYTES);
    if (config->timeout_ms < 0)
        return error_set(err, EINVAL, "the command's timeout is negative");
    return pairs_check_env(&config->env, err);
}

void config_encode(struct buffer *out, const struct command_config *config)
{
    wire_put_text(out, config->user);
    wire_put_text(out, config->cwd);
    wire_put_text(out, config->tag);
    wire_put_number(out, config->argc);
    for (size_t i = 0; i < config->argc; i++)
        wire_put_text(out, config->argv[i]);
    pairs_encode(out, &config->env);
}

static const char *get_optional_text(struct wire_reader *in)
{
    const char *text = wire_get_text(in);
    return *text ? text : NULL;
}

bool config_decode(struct wire_reader in, struct command_config *ret)
{
    *ret = (struct command_config){0};
    ret->user = get_optional_text(&in);
    ret->cwd = get_optional_text(&in);
    ret->tag = get_optional_text(&in);
    ret->argc = wire_get_number(&in, COMMAND_MAX_ARGUMENTS);
    const char **argv = xcalloc(ret->argc + 1, sizeof *argv);
    for (size_t i = 0; i < ret->argc; i++)
        argv[i] = wire_get_text(&in);
    ret->argv = argv;
    pairs_decode(&in, &ret->env);
    return ret->argc && wire_is_complete(&in);
}

void config_release(struct command_config *config)
{
    free((void *)config->argv);
    pairs_free(&config->env);
    *config = (struct command_config){0};
}

struct wire_reader manifest_empty_table(void)
{
    static const uint64_t version = WIRE_TABLE_VERSION;
    return (struct wire_reader){.next = (const char *)&version, .left = sizeof version};
}

void manifest_encode(struct buffer *out, const struct pairs *env, struct defaults defaults,
                     const char *prelude, struct wire_reader contexts, struct wire_reader table)
{
    scoped_buffer struct buffer encoded_env = {0};
    pairs_encode(&encoded_env, env);
    wire_put_number(out, MANIFEST_VERSION);
    wire_put_blob(out, encoded_env.data, encoded_env.length);
    wire_put_text(out, prelude);
    wire_put_blob(out, contexts.next, contexts.left);
    wire_put_blob(out, table.next, table.left);
    wire_put_text(out, defaults.user);
    wire_put_text(out, defaults.workdir);
    wire_put_number(out, defaults.size.memory_mib);
    wire_put_number(out, defaults.size.cpus);
}

void manifest_put_context(struct buffer *out, const struct saved_context *context)
{
    wire_put_text(out, context->info.id);
    wire_put_number(out, context->info.language);
    wire_put_text(out, context->info.cwd);
    wire_put_text(out, context->loss);
    wire_put_number(out, context->command_id);
}

bool manifest_get_context(struct wire_reader *in, struct saved_context *ret)
{
    if (!in->left)
        return false;
    ret->info.id = wire_get_text(in);
    ret->info.language = (enum language)wire_get_number(in, LANGUAGE_COUNT - 1);
    ret->info.cwd = get_optional_text(in);
    ret->loss = get_optional_text(in);
    ret->command_id = wire_get_number(in, WIRE_MAX_ID);
    return !in->failed;
}

static bool contexts_are_valid(struct wire_reader in)
{
    size_t count = 0;
    for (struct saved_context context; manifest_get_context(&in, &context);)
        count++;
    return count <= CODE_MAX_CONTEXTS + LANGUAGE_COUNT && wire_is_complete(&in);
}

bool command_is_valid(const struct wire_command *entry)
{
    scoped(config_release) struct command_config config = {0};
    return entry->pid && (entry->flags & WIRE_INTERPRETER || config_decode(entry->config, &config));
}

static bool table_is_valid(struct wire_reader table)
{
    if (wire_get_number(&table, UINT64_MAX) != WIRE_TABLE_VERSION)
        return false;
    size_t count = 0;
    size_t interpreters = 0;
    uint64_t last_id = 0;
    for (struct wire_command entry; wire_get_command(&table, &entry); last_id = entry.id) {
        if (++count > WIRE_MAX_COMMANDS || entry.id <= last_id || !command_is_valid(&entry))
            return false;
        interpreters += (entry.flags & WIRE_INTERPRETER) != 0;
    }
    return interpreters <= WIRE_MAX_INTERPRETERS && wire_is_complete(&table);
}

int manifest_decode(const void *bytes, size_t length, struct manifest *ret, struct error *err)
{
    struct wire_reader in = {.next = bytes, .left = length};
    if (wire_get_number(&in, UINT64_MAX) != MANIFEST_VERSION)
        return error_set(err, EBADMSG, "its manifest is damaged, or from a newer Coppice");
    struct manifest manifest = {0};
    manifest.env = wire_get_blob(&in);
    manifest.prelude = get_optional_text(&in);
    manifest.contexts = wire_get_blob(&in);
    manifest.table = wire_get_blob(&in);
    manifest.defaults.user = get_optional_text(&in);
    manifest.defaults.workdir = get_optional_text(&in);
    manifest.defaults.size.memory_mib = (uint32_t)wire_get_number(&in, LIMIT_MAX_MEMORY_MIB);
    manifest.defaults.size.cpus = (uint32_t)wire_get_number(&in, LIMIT_MAX_CPUS);

    struct wire_reader encoded_env = manifest.env;
    scoped_pairs struct pairs env = {0};
    pairs_decode(&encoded_env, &env);
    if (!wire_is_complete(&in) || !wire_is_complete(&encoded_env) || pairs_check_env(&env, err) < 0)
        return error_set(err, EBADMSG, "its manifest is damaged");
    if (!contexts_are_valid(manifest.contexts))
        return error_set(err, EBADMSG, "its list of contexts is malformed");
    if (!table_is_valid(manifest.table))
        return error_set(err, EBADMSG, "its table of commands is malformed");
    *ret = manifest;
    return 0;
}

struct wire_reader manifest_commands(const struct manifest *manifest)
{
    struct wire_reader table = manifest->table;
    wire_get_number(&table, WIRE_TABLE_VERSION);
    return table;
}
