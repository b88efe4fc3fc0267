#include "coppice/fs.h"
#include "coppice/memory.h"
#include "coppice/store.h"

#include <criterion/criterion.h>
#include <fcntl.h>
#include <sqlite3.h>

static char folder[] = "/tmp/coppice-store-XXXXXX";
static char *path;
static struct store *store;
static sqlite3 *outsider; /* what a user's sqlite3 sees */
static uint64_t sequence;
static struct buffer seen;
static struct error err;

static void set_up(void)
{
    cr_assert_not_null(mkdtemp(folder));
    path = xasprintf("%s/lineage.db", folder);
    cr_assert_eq(store_open(uv_default_loop(), folder, &store, &err), 0, "%s", err.message);
    cr_assert_eq(sqlite3_open(path, &outsider), SQLITE_OK);
}

static void tear_down(void)
{
    remove_tree_at(AT_FDCWD, folder, &err);
}

TestSuite(store, .init = set_up, .fini = tear_down);

static void drain(void)
{
    while (!store_drain(store))
        uv_run(uv_default_loop(), UV_RUN_ONCE);
}

static void close_store(void)
{
    drain();
    store_close(store);
    uv_run(uv_default_loop(), UV_RUN_DEFAULT);
}

static void record(struct event event)
{
    event.sequence = ++sequence;
    store_record(store, &event);
}

static void add(const char *id, const char *parent_id, bool ended)
{
    struct node node = {
        .id = id,
        .parent_id = parent_id,
        .root_id = "root",
        .kind = NODE_SANDBOX,
        .state = ended ? NODE_ENDED : NODE_RUNNING,
        .ended_at_ms = ended ? 2500 : 0,
        .metadata = "{}",
    };
    record((struct event){.kind = EVENT_NODE_ADDED, .node_id = id, .node = &node});
}

static int add_row(void *context, int count, char **values, char **names)
{
    (void)context, (void)names;
    for (int i = 0; i < count; i++)
        buffer_printf(&seen, "%s%s", values[i] ? values[i] : "NULL", i + 1 < count ? "," : ";");
    return 0;
}

static const char *query(const char *sql)
{
    buffer_clear(&seen);
    cr_assert_eq(sqlite3_exec(outsider, sql, add_row, NULL, NULL), SQLITE_OK, "%s", sqlite3_errmsg(outsider));
    return seen.length ? seen.data : "";
}

static int steps_of(const char *sql)
{
    sqlite3_stmt *statement = NULL;
    cr_assert_eq(sqlite3_prepare_v2(outsider, sql, -1, &statement, NULL), SQLITE_OK);
    cr_assert_eq(sqlite3_step(statement), SQLITE_ROW);
    while (sqlite3_step(statement) == SQLITE_ROW) {
    }
    int steps = sqlite3_stmt_status(statement, SQLITE_STMTSTATUS_VM_STEP, 0);
    sqlite3_finalize(statement);
    return steps;
}

static void add_small_tree(void)
{
    add("root", NULL, false);
    add("a", "root", true);
    add("b", "root", true);
    add("a1", "a", true);
    add("a2", "a", true);
    add("a11", "a1", false);
}

static void on_done(void *context, const struct error *failure)
{
    *(int *)context = failure ? failure->code : 0;
}

static int wait_for(const int *outcome)
{
    while (*outcome < 0)
        uv_run(uv_default_loop(), UV_RUN_ONCE);
    return *outcome;
}

Test(store, ancestry_pairs_each_node_with_all_above_it)
{
    add_small_tree();
    drain();
    cr_assert_str_eq(query("SELECT * FROM ancestry ORDER BY descendant_id, distance"),
                     "root,a,1;a,a1,1;root,a1,2;a1,a11,1;a,a11,2;root,a11,3;a,a2,1;root,a2,2;root,b,1;");
}

Test(store, ancestry_queries_do_no_more_work_in_a_larger_lineage)
{
    const char *const queries[] = {
        "SELECT * FROM ancestry WHERE descendant_id = 'a11'",
        "SELECT * FROM ancestry WHERE ancestor_id = 'a'",
        "SELECT count(*) FROM ancestry JOIN nodes ON id = descendant_id WHERE ancestor_id = 'a' GROUP BY "
        "state",
    };
    int steps[ARRAY_LENGTH(queries)];
    add_small_tree();
    drain();
    for (size_t i = 0; i < ARRAY_LENGTH(queries); i++)
        steps[i] = steps_of(queries[i]);
    for (int i = 0; i < 2000; i++) {
        scoped_free char *id = xasprintf("n%d", i);
        scoped_free char *parent_id = i ? xasprintf("n%d", i / 4) : xstrdup("b");
        add(id, parent_id, true);
    }
    drain();
    for (size_t i = 0; i < ARRAY_LENGTH(queries); i++)
        cr_assert_leq(steps_of(queries[i]), 2 * steps[i], "%s", queries[i]);
}

static void note_node(void *context, const struct node *node)
{
    (void)context;
    buffer_printf(&seen, "%s %s;", node->id, node_state_name(node->state));
}

Test(store, loading_gives_the_unended_and_the_recent_with_their_ancestors)
{
    add_small_tree();
    add("c", "root", true);
    close_store();
    cr_assert_eq(store_open(uv_default_loop(), folder, &store, &err), 0);
    uint64_t last_sequence = 0;
    cr_assert_eq(store_load(store, 1, note_node, NULL, &last_sequence, &err), 0);
    cr_assert_str_eq(seen.data, "root running;a ended;a1 ended;a11 running;c ended;");
    cr_assert_eq(last_sequence, sequence);
}

Test(store, a_newer_database_is_refused_untouched)
{
    close_store();
    query("PRAGMA journal_mode = DELETE; PRAGMA user_version = 99");
    scoped_buffer struct buffer before = {0};
    scoped_buffer struct buffer after = {0};
    cr_assert_eq(read_file_at(AT_FDCWD, path, MIB, &before, &err), 0);
    cr_assert_eq(store_open(uv_default_loop(), folder, &store, &err), -ENOTSUP);
    cr_assert_not_null(strstr(err.message, "version 99"));
    cr_assert_eq(read_file_at(AT_FDCWD, path, MIB, &after, &err), 0);
    cr_assert_eq(before.length, after.length);
    cr_assert_arr_eq(before.data, after.data, before.length);
}

Test(store, a_batch_that_meets_a_lock_is_reported_and_not_lost)
{
    query("BEGIN IMMEDIATE");
    add("root", NULL, false);
    int outcome = -1;
    store_sync(store, on_done, &outcome);
    cr_assert_eq(wait_for(&outcome), EAGAIN);
    query("COMMIT");
    add("a", "root", false);
    drain();
    cr_assert_str_eq(query("SELECT node_id FROM events ORDER BY sequence"), "root;a;");
}

static void note_output(const struct event *event)
{
    if (event->kind == EVENT_OUTPUT)
        buffer_append(&seen, event->output.bytes, event->output.length);
    else
        buffer_append_text(&seen, "<gap>");
}

Test(store, output_is_replayed_exactly_up_to_a_sequence)
{
    record((struct event){.kind = EVENT_OUTPUT, .node_id = "a", .output = {OUTPUT_STDOUT, "x\0\xff", 3}});
    record((struct event){.kind = EVENT_OUTPUT, .node_id = "b", .output = {OUTPUT_STDOUT, "other", 5}});
    record((struct event){.kind = EVENT_OUTPUT_TRUNCATED, .node_id = "a", .output.stream = OUTPUT_STDOUT});
    int outcome = -1;
    struct feed_scope scope = {.output = true, .sandbox_ids = (const char *[]){"a"}, .sandbox_count = 1};
    struct history_read read = {.scope = &scope, .until = sequence};
    store_read_history(store, &read, on_done, &outcome);
    record((struct event){.kind = EVENT_OUTPUT, .node_id = "a", .output = {OUTPUT_STDOUT, "later", 5}});
    cr_assert_eq(wait_for(&outcome), 0);
    list_for_each (struct event_copy, copy, &read.events, link)
        note_output(&copy->event);
    event_copies_free(&read.events);
    cr_assert_eq(seen.length, 8);
    cr_assert_arr_eq(seen.data, "x\0\xff<gap>", 8);
}

Test(store, a_command_ends_with_its_sandbox)
{
    add("a", NULL, true);
    record((struct event){.kind = EVENT_COMMAND_STARTED,
                          .node_id = "a",
                          .command = {.id = 2, .pid = 5, .argv = "[\"sleep\"]", .user = "user"}});
    drain();
    cr_assert_str_eq(query("SELECT argv ->> 0, ended_at, exit_code FROM commands"), "sleep,2.5,NULL;");
}
