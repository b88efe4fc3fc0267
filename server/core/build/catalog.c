/* Templates' names and tags. A build's are kept in its node, so they reach the disk in the same transaction
 * as the node does. A build that has lost its last tag is deleted once that loss is durable. */
#include "coppice/clock.h"
#include "coppice/memory.h"
#include "coppice/text.h"
#include "core/build/build.h"
#include "core/sandbox/spec.h"

#include <cjson/cJSON.h>
#include <openssl/sha.h>
#include <stdio.h>

#define TAG_CHARACTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789._-"
#define STOCK_BUILD_ID "00000000-0000-0000-0000-000000000000"

struct commit {
    struct operation operation;
    done_callback *done;
};

static void set_name(struct template_info *template, const char *name)
{
    unsigned char digest[SHA256_DIGEST_LENGTH];
    scoped_buffer struct buffer digits = {0};
    hex_encode(&digits, SHA256((const unsigned char *)name, strlen(name), digest), TEMPLATE_ID_LENGTH / 2);
    snprintf(template->id, sizeof template->id, "t%s", digits.data);
    snprintf(template->name, sizeof template->name, "%s", name);
}

static char *copy_member(const cJSON *object, const char *name)
{
    const char *text = cJSON_GetStringValue(cJSON_GetObjectItemCaseSensitive(object, name));
    return text ? xstrdup(text) : NULL;
}

enum engine_kind template_name_engine(const char *name)
{
    const char *dash = strrchr(name, '-');
    return dash ? engine_named(dash + 1) : ENGINE_KINDS;
}

struct template_info *template_from_node(const struct node *node)
{
    struct template_info *template = xcalloc(1, sizeof *template);
    if (!node->kept) {
        *template = (struct template_info){.build_id = STOCK_BUILD_ID, .is_stock = true};
        snprintf(template->id, sizeof template->id, "%s", node->id);
        snprintf(template->name, sizeof template->name, "%s", node->name);
        pairs_set(&template->tags, TEMPLATE_DEFAULT_TAG, timestamp_format(node->created_at_ms).text);
        return template;
    }
    cJSON *json = cJSON_Parse(node->resumption);
    scoped_free char *name = copy_member(json, "name"), *build_id = copy_member(json, "build");
    set_name(template, name ? name : node->id);
    snprintf(template->build_id, sizeof template->build_id, "%s", build_id ? build_id : STOCK_BUILD_ID);
    template->start_command = copy_member(json, "start");
    template->ready_command = copy_member(json, "ready");
    template->size = size_read(json);
    template->max_size = size_read(cJSON_GetObjectItemCaseSensitive(json, "max_size"));
    const cJSON *tags = cJSON_GetObjectItemCaseSensitive(json, "tags"), *tag;
    cJSON_ArrayForEach (tag, tags)
        if (tag->string && cJSON_IsString(tag))
            pairs_set(&template->tags, tag->string, tag->valuestring);
    cJSON_Delete(json);
    return template;
}

static char *describe(const struct template_info *template, const struct pairs *tags)
{
    cJSON *json = cJSON_CreateObject();
    cJSON_AddStringToObject(json, "name", template->name);
    cJSON_AddStringToObject(json, "build", template->build_id);
    if (template->start_command)
        cJSON_AddStringToObject(json, "start", template->start_command);
    if (template->ready_command)
        cJSON_AddStringToObject(json, "ready", template->ready_command);
    size_describe(json, template->size);
    size_describe(cJSON_AddObjectToObject(json, "max_size"), template->max_size);
    cJSON *object = cJSON_AddObjectToObject(json, "tags");
    for (size_t i = 0; i < tags->count; i++)
        cJSON_AddStringToObject(object, tags->items[i].key, tags->items[i].value);
    char *text = cJSON_PrintUnformatted(json);
    cJSON_Delete(json);
    return text;
}

char *template_describe_untagged(const struct template_info *template)
{
    return describe(template, &(struct pairs){0});
}

void template_info_release(struct template_info *template)
{
    pairs_free(&template->tags);
    free(template->start_command);
    free(template->ready_command);
}

void template_free(struct template_info *template)
{
    if (template)
        template_info_release(template);
    free(template);
}

struct snapshot *template_next_build(struct core *core, const char *name_or_id, struct snapshot *after)
{
    for (struct snapshot *each = after ? snapshot_next(after) : snapshot_first(core); each;
         each = snapshot_next(each)) {
        const struct template_info *template = each->template;
        if (template && template->tags.count &&
            (text_equal(template->name, name_or_id) || text_equal(template->id, name_or_id)))
            return each;
    }
    return NULL;
}

struct snapshot *template_find(struct core *core, const char *reference)
{
    scoped_free char *name = xstrndup(reference, strcspn(reference, ":"));
    const char *tag = reference[strlen(name)] ? reference + strlen(name) + 1 : TEMPLATE_DEFAULT_TAG;
    struct snapshot *build = template_next_build(core, name, NULL);
    while (build && !pairs_get(&build->template->tags, tag) && !text_equal(build->template->build_id, tag))
        build = template_next_build(core, name, build);
    return build;
}

/* NAME for the default tag, and otherwise NAME:TAG. */
static char *tagged_name(const char *name, const char *tag)
{
    return text_equal(tag, TEMPLATE_DEFAULT_TAG) ? xstrdup(name) : xasprintf("%s:%s", name, tag);
}

static int check_word(const char *word, const char *what, const char *characters, struct error *err)
{
    size_t length = strlen(word);
    if (length && length <= TEMPLATE_MAX_NAME_LENGTH && strspn(word, characters) == length &&
        !strchr("./-", *word))
        return 0;
    return error_set(
        err, EINVAL,
        "'%.140s' cannot be a template's %s: use 1 to %d letters, digits and \"._-\", starting with "
        "neither . nor -",
        word, what, TEMPLATE_MAX_NAME_LENGTH);
}

static int read_tags(const char *name, const char *const *tags, size_t count, struct pairs *out,
                     struct error *err)
{
    scoped_free char *prefix = xasprintf("%s:", name);
    for (size_t i = 0; i < count; i++) {
        const char *rest = text_after(tags[i], prefix), *tag = rest ? rest : tags[i];
        if (check_word(tag, "tag", TAG_CHARACTERS, err) < 0)
            return error_result(err);
        pairs_set(out, tag, "");
        if (out->count > TEMPLATE_MAX_TAGS)
            return error_set(err, E2BIG, "a build has at most %d tags", TEMPLATE_MAX_TAGS);
    }
    return 0;
}

static int refuse_stock(const struct snapshot *snapshot, struct error *err)
{
    if (snapshot && snapshot_is_stock(snapshot))
        return error_set(err, EINVAL, "'%s' is a built-in template and cannot be changed or deleted",
                         snapshot->info.name);
    return 0;
}

int template_check_free(struct core *core, const struct template_info *template, struct error *err)
{
    const struct snapshot *namesake = template_next_build(core, template->name, NULL);
    if (refuse_stock(namesake, err) < 0)
        return error_result(err);
    if (tree_lookup(core, template->name) ||
        (namesake && !text_equal(namesake->template->name, template->name)))
        return error_set(err, EEXIST, "'%s' is already an ID", template->name);
    for (size_t i = 0; i < template->tags.count; i++) {
        scoped_free char *name = tagged_name(template->name, template->tags.items[i].key);
        const struct snapshot *owner = snapshot_find(core, name);
        if (owner && !owner->template)
            return error_set(err, EEXIST, "a snapshot named '%s' already exists", name);
    }
    return 0;
}

int template_parse_name(struct core *core, const char *name, const char *const *tags, size_t tag_count,
                        struct template_info *ret, struct error *err)
{
    scoped_free char *bare = xstrndup(name, strcspn(name, ":"));
    if (check_word(bare, "name", TAG_CHARACTERS "/", err) < 0 ||
        read_tags(bare, &name, name[strlen(bare)] ? 1 : 0, &ret->tags, err) < 0 ||
        read_tags(bare, tags, tag_count, &ret->tags, err) < 0)
        return error_result(err);
    set_name(ret, bare);
    if (!ret->tags.count)
        pairs_set(&ret->tags, TEMPLATE_DEFAULT_TAG, "");
    return template_check_free(core, ret, err);
}

static void record_tags(struct snapshot *build)
{
    const struct template_info *template = build->template;
    const struct pairs *tags = &template->tags;
    char *description = describe(template, tags);
    free((void *)build->entry->node.resumption);
    build->entry->node.resumption = xstrdup(description);
    cJSON_free(description);

    if (!tags->count) {
        snapshot_rename(build, NULL);
        return;
    }
    bool is_default = pairs_get(tags, TEMPLATE_DEFAULT_TAG);
    scoped_free char *name =
        tagged_name(template->name, is_default ? TEMPLATE_DEFAULT_TAG : tags->items[0].key);
    snapshot_rename(build, name);
}

/* NULL stands for all tags. */
static void take_tags(struct core *core, const char *template_id, const struct pairs *taken)
{
    for (struct snapshot *build = NULL; (build = template_next_build(core, template_id, build));) {
        struct pairs *tags = &build->template->tags, left = {0};
        for (size_t i = 0; taken && i < tags->count; i++)
            if (!pairs_get(taken, tags->items[i].key))
                pairs_set(&left, tags->items[i].key, tags->items[i].value);
        bool changed = left.count != tags->count;
        pairs_free(tags);
        *tags = left;
        if (changed)
            record_tags(build);
    }
}

static void give_tags(struct snapshot *build, const struct pairs *tags)
{
    take_tags(build->core, build->template->id, tags);
    for (size_t i = 0; i < tags->count; i++)
        pairs_set(&build->template->tags, tags->items[i].key, timestamp_format(unix_time_ms()).text);
    record_tags(build);
}

void templates_delete_untagged(struct core *core)
{
    snapshots_for_each (snapshot, core)
        if (snapshot->template && !snapshot->template->tags.count)
            snapshot_delete(snapshot, &(struct error){0});
}

static void on_committed(void *context, const struct error *failure)
{
    struct commit *commit = context;
    /* Any of the others may hold a loss that is not durable yet. */
    if (!--commit->operation.core->builds->commits && !failure)
        templates_delete_untagged(commit->operation.core);
    if (operation_end(&commit->operation))
        commit->done(commit->operation.context, failure);
}

static struct operation *commit_changes(struct core *core, done_callback *done, void *context)
{
    struct commit *commit = operation_new(sizeof *commit, core, NULL, context);
    commit->done = done;
    core->builds->commits++;
    store_sync(core->store, on_committed, commit);
    return &commit->operation;
}

void template_publish(struct snapshot *build, const struct template_info *wanted, done_callback *done,
                      void *context)
{
    snapshot_list(build);
    give_tags(build, &wanted->tags);
    commit_changes(build->core, done, context);
}

static int read_added_tags(struct snapshot *build, const char *const *tags, size_t count,
                           struct template_info *wanted, struct error *err)
{
    if (!build->template)
        return error_set(err, EINVAL, "%s is a snapshot, not a template", build->info.id);
    if (!count)
        return error_set(err, EINVAL, "no tag is given");
    if (template_parse_name(build->core, build->template->name, tags, count, wanted, err) < 0)
        return error_result(err);
    scoped_pairs struct pairs all = {0};
    pairs_merge(&all, &build->template->tags);
    pairs_merge(&all, &wanted->tags);
    return all.count > TEMPLATE_MAX_TAGS
               ? error_set(err, E2BIG, "a build has at most %d tags", TEMPLATE_MAX_TAGS)
               : 0;
}

struct operation *template_add_tags(struct snapshot *build, const char *const *tags, size_t count,
                                    done_callback *done, void *context, struct error *err)
{
    scoped(template_info_release) struct template_info wanted = {0};
    if (read_added_tags(build, tags, count, &wanted, err) < 0)
        return NULL;
    give_tags(build, &wanted.tags);
    return commit_changes(build->core, done, context);
}

struct operation *template_remove_tags(struct core *core, const char *name_or_id, const char *const *tags,
                                       size_t count, done_callback *done, void *context, struct error *err)
{
    const struct snapshot *any = template_next_build(core, name_or_id, NULL);
    if (!any) {
        error_describe(err, ENOENT, "template \"%.200s\" was not found", name_or_id);
        return NULL;
    }
    scoped_pairs struct pairs taken = {0};
    if (refuse_stock(any, err) < 0 || read_tags(any->template->name, tags, count, &taken, err) < 0)
        return NULL;
    take_tags(core, any->template->id, count ? &taken : NULL);
    return commit_changes(core, done, context);
}
