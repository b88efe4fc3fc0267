/* Checking, copying and describing what a client asks to have built. */
#include "coppice/memory.h"
#include "coppice/text.h"
#include "core/build/build.h"

#include <sys/param.h>

#define MAX_TEXT_BYTES (100 * KIB)
#define MAX_SHOWN_BYTES 160

static const struct {
    const char *name;
    size_t min_args, max_args;
    const char *usage;
} kinds[] = {
    [STEP_RUN] = {"RUN", 1, 2 + SANDBOX_MAX_PAIRS, "a command, and optionally a user"},
    [STEP_COPY] = {"COPY", 2, 6, "a source, a destination, and optionally an owner and a mode"},
    [STEP_ENV] = {"ENV", 2, (size_t)2 * SANDBOX_MAX_PAIRS, "names and values in turn"},
    [STEP_WORKDIR] = {"WORKDIR", 1, 2, "a folder"},
    [STEP_USER] = {"USER", 1, 1, "a name"},
};

const char *step_kind_name(enum step_kind kind)
{
    return kinds[kind].name;
}

static int check_length(size_t length, const char *what, struct error *err)
{
    return length > MAX_TEXT_BYTES
               ? error_set(err, E2BIG, "%s is longer than %zu KiB", what, MAX_TEXT_BYTES / KIB)
               : 0;
}

static int check_copy(const struct build_step *step, struct error *err)
{
    if (step->arg_count > 3 && copy_check_mode(step->args[3], err) < 0)
        return error_result(err);
    if (!*step->args[1])
        return error_set(err, EINVAL, "the destination is empty");
    const char *form = step->arg_count > 4 ? step->args[4] : COPY_FORM_ARRANGED;
    if (text_equal(form, COPY_FORM_TEXT))
        return 0;
    if (!text_equal(form, COPY_FORM_ARRANGED) && !text_equal(form, COPY_FORM_OWNED))
        return error_set(err, EINVAL, "COPY takes %s", kinds[STEP_COPY].usage);
    return upload_check_hash(step->files_hash, err);
}

static int check_step(const struct build_step *step, struct error *err)
{
    if (step->arg_count < kinds[step->kind].min_args || step->arg_count > kinds[step->kind].max_args ||
        !*step->args[0] || (step->kind == STEP_ENV && step->arg_count % 2))
        return error_set(err, EINVAL, "%s takes %s", kinds[step->kind].name, kinds[step->kind].usage);
    size_t length = 0;
    for (size_t i = 0; i < step->arg_count; i++)
        length += strlen(step->args[i]);
    if (check_length(length, "it", err) < 0)
        return error_result(err);
    return step->kind == STEP_COPY ? check_copy(step, err) : 0;
}

int recipe_check(const struct build_recipe *recipe, struct error *err)
{
    if (recipe->from_image && recipe->from_template)
        return error_set(err, EINVAL, "a build starts from an image or from a template, not from both");
    if (recipe->step_count > BUILD_MAX_STEPS)
        return error_set(err, E2BIG, "a build has at most %d steps", BUILD_MAX_STEPS);
    for (size_t i = 0; i < recipe->step_count; i++)
        if (check_step(&recipe->steps[i], err) < 0)
            return error_wrap(err, "step %zu", i + 1);
    if (recipe->pack && (!*recipe->pack || strlen(recipe->pack) >= PATH_MAX))
        return error_set(err, EINVAL, "what to pack must have 1 to %d bytes", PATH_MAX - 1);
    if (recipe->start_command && check_length(strlen(recipe->start_command), "the start command", err) < 0)
        return error_result(err);
    return recipe->ready_command ? check_length(strlen(recipe->ready_command), "the ready command", err) : 0;
}

#define TEXTS_OF(recipe) \
    { \
        &(recipe)->from_template, &(recipe)->from_image, &(recipe)->username, &(recipe)->password, \
            &(recipe)->start_command, &(recipe)->ready_command, &(recipe)->pack \
    }

void recipe_copy(const struct build_recipe *recipe, struct build_recipe *ret)
{
    *ret = *recipe;
    const char **texts[] = TEXTS_OF(ret);
    for (size_t i = 0; i < ARRAY_LENGTH(texts); i++)
        *texts[i] = *texts[i] ? xstrdup(*texts[i]) : NULL;
    ret->steps = xcalloc(recipe->step_count, sizeof *ret->steps);
    for (size_t i = 0; i < recipe->step_count; i++) {
        const struct build_step *from = &recipe->steps[i];
        struct build_step *step = &ret->steps[i];
        *step = *from;
        step->files_hash = xstrdup(from->files_hash ? from->files_hash : "");
        step->args = xcalloc(from->arg_count, sizeof *step->args);
        for (size_t j = 0; j < from->arg_count; j++)
            step->args[j] = xstrdup(from->args[j]);
    }
}

void recipe_release(struct build_recipe *recipe)
{
    const char **texts[] = TEXTS_OF(recipe);
    for (size_t i = 0; i < ARRAY_LENGTH(texts); i++)
        free((void *)*texts[i]);
    for (size_t i = 0; i < recipe->step_count; i++) {
        struct build_step *step = &recipe->steps[i];
        for (size_t j = 0; j < step->arg_count; j++)
            free((void *)step->args[j]);
        free((void *)step->args);
        free((void *)step->files_hash);
    }
    free(recipe->steps);
    *recipe = (struct build_recipe){0};
}

void build_describe_step(const struct build *build, struct buffer *out)
{
    const struct build_recipe *recipe = &build->recipe;
    size_t number = build->info.step;
    if (number == 0) {
        buffer_printf(out, "[base] FROM %.*s", MAX_SHOWN_BYTES,
                      recipe->from_image ? recipe->from_image : recipe->from_template);
        return;
    }
    if (number > recipe->step_count) {
        buffer_printf(out, "%s%.*s", recipe->pack ? "[pack] " : "[finalize]", MAX_SHOWN_BYTES,
                      recipe->pack ? recipe->pack : "");
        return;
    }
    const struct build_step *step = &recipe->steps[number - 1];
    buffer_printf(out, "[%zu/%zu] %s", number, recipe->step_count, kinds[step->kind].name);
    /* A variable's value may be a secret. */
    size_t shown = step->kind == STEP_RUN || step->kind == STEP_WORKDIR ? 1
                   : step->kind == STEP_COPY                            ? MIN(step->arg_count, 4)
                                                                        : step->arg_count,
           stride = step->kind == STEP_ENV ? 2 : 1;
    for (size_t i = 0; i < shown && out->length < MAX_SHOWN_BYTES; i += stride) {
        const char *arg = step->args[i];
        int length = (int)strnlen(arg, MAX_SHOWN_BYTES);
        if (length)
            buffer_printf(out, " %.*s%s", length, arg, arg[length] ? "..." : "");
    }
}
