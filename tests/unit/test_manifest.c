#include "coppice/memory.h"
#include "core/snapshot/manifest.h"

#include <criterion/criterion.h>

static struct error err;

static void add_command(struct buffer *table, uint64_t id, unsigned flags)
{
    const char *const argv[] = {"sleep", "", "9"};
    scoped_buffer struct buffer config = {0};
    config_encode(&config, &(struct command_config){.argv = argv, .argc = ARRAY_LENGTH(argv), .tag = "nap"});
    if (!table->length)
        wire_put_number(table, WIRE_TABLE_VERSION);
    wire_put_command(table, &(struct wire_command){.id = id,
                                                   .pid = 7,
                                                   .flags = flags,
                                                   .remaining_ms = 1500,
                                                   .fds = {-1, 6, 8, -1},
                                                   .config = {.next = config.data, .left = config.length}});
}

static struct buffer wrap(const struct buffer *table)
{
    scoped_pairs struct pairs env = {0};
    pairs_set(&env, "KEY", "value");
    struct buffer encoded = {0};
    manifest_encode(&encoded, &env, (struct defaults){"ada", "/srv", {512, 1}}, "import numpy",
                    (struct wire_reader){0}, (struct wire_reader){table->data, table->length, false});
    return encoded;
}

static bool is_accepted(const struct buffer *table)
{
    scoped_buffer struct buffer encoded = wrap(table);
    return manifest_decode(encoded.data, encoded.length, &(struct manifest){0}, &err) == 0;
}

Test(manifest, carries_the_environment_and_the_commands)
{
    scoped_buffer struct buffer table = {0};
    add_command(&table, 4, WIRE_EXITED);
    scoped_buffer struct buffer encoded = wrap(&table);
    struct manifest manifest;
    cr_assert_eq(manifest_decode(encoded.data, encoded.length, &manifest, &err), 0);
    cr_assert_str_eq(manifest.prelude, "import numpy");
    cr_assert(manifest.defaults.size.memory_mib == 512 && manifest.defaults.size.cpus == 1);
    scoped_pairs struct pairs env = {0};
    pairs_decode(&manifest.env, &env);
    cr_assert_str_eq(pairs_get(&env, "KEY"), "value");

    struct wire_reader commands = manifest_commands(&manifest);
    struct wire_command entry = {0};
    cr_assert(wire_get_command(&commands, &entry));
    cr_assert(entry.id == 4 && entry.pid == 7 && entry.flags == WIRE_EXITED && entry.remaining_ms == 1500);
    cr_assert(entry.fds[WIRE_STDIN] == -1 && entry.fds[WIRE_STDERR] == 8);
    struct command_config config;
    cr_assert(config_decode(entry.config, &config));
    cr_assert(config.argc == 3 && !config.user);
    cr_assert_str_eq(config.argv[1], "");
    cr_assert_str_eq(config.tag, "nap");
    config_release(&config);
    cr_assert_not(wire_get_command(&commands, &entry));
}

Test(manifest, carries_the_defaults)
{
    scoped_buffer struct buffer table = {0};
    add_command(&table, 1, 0);
    scoped_buffer struct buffer encoded = wrap(&table);
    struct manifest manifest;
    cr_assert_eq(manifest_decode(encoded.data, encoded.length, &manifest, &err), 0);
    cr_assert_str_eq(manifest.defaults.user, "ada");
    cr_assert_str_eq(manifest.defaults.workdir, "/srv");
}

Test(manifest, every_truncation_is_refused_and_no_damage_reads_out_of_bounds)
{
    scoped_buffer struct buffer table = {0};
    add_command(&table, 1, 0);
    add_command(&table, 2, WIRE_INTERPRETER);
    scoped_buffer struct buffer encoded = wrap(&table);
    for (size_t length = 0; length < encoded.length; length++) {
        /* An exact allocation, so that the sanitizer sees a read past it. */
        scoped_free char *cut = memcpy(xcalloc(length, 1), encoded.data, length);
        cr_assert_eq(manifest_decode(cut, length, &(struct manifest){0}, &err), -EBADMSG);

        scoped_free char *damaged = memcpy(xcalloc(encoded.length, 1), encoded.data, encoded.length);
        damaged[length] ^= (char)0xff;
        int result = manifest_decode(damaged, encoded.length, &(struct manifest){0}, &err);
        cr_assert(result == 0 || result == -EBADMSG);
    }
}

Test(manifest, a_table_cannot_repeat_an_id)
{
    scoped_buffer struct buffer table = {0};
    add_command(&table, 3, 0);
    cr_assert(is_accepted(&table));
    add_command(&table, 3, 0);
    cr_assert_not(is_accepted(&table));
}

Test(manifest, a_table_has_a_bounded_number_of_interpreters)
{
    scoped_buffer struct buffer table = {0};
    for (uint64_t id = 1; id <= WIRE_MAX_INTERPRETERS; id++)
        add_command(&table, id, WIRE_INTERPRETER);
    cr_assert(is_accepted(&table));
    add_command(&table, WIRE_MAX_INTERPRETERS + 1, WIRE_INTERPRETER);
    cr_assert_not(is_accepted(&table));
}

Test(manifest, a_context_in_an_unknown_language_is_refused)
{
    for (enum language language = LANGUAGE_BASH; language <= LANGUAGE_COUNT; language++) {
        scoped_buffer struct buffer contexts = {0}, encoded = {0};
        manifest_put_context(&contexts, &(struct saved_context){.info = {"c1", language, "/srv"}});
        manifest_encode(&encoded, &(struct pairs){0}, (struct defaults){0}, NULL,
                        (struct wire_reader){contexts.data, contexts.length, false}, manifest_empty_table());
        cr_assert_eq(manifest_decode(encoded.data, encoded.length, &(struct manifest){0}, &err),
                     language < LANGUAGE_COUNT ? 0 : -EBADMSG);
    }
}

Test(manifest, a_table_has_a_bounded_number_of_commands)
{
    scoped_buffer struct buffer table = {0};
    for (uint64_t id = 1; id <= WIRE_MAX_COMMANDS; id++)
        add_command(&table, id, 0);
    cr_assert(is_accepted(&table));
    add_command(&table, WIRE_MAX_COMMANDS + 1, 0);
    cr_assert_not(is_accepted(&table));
}

Test(manifest, a_bad_variable_is_named)
{
    scoped_pairs struct pairs env = {0};
    pairs_set(&env, "A=B", "c");
    cr_assert_eq(pairs_check_env(&env, &err), -EINVAL);
    cr_assert_str_eq(err.message, "'A=B' cannot name an environment variable");
}
