/* What goes into an image, and the name that the cache knows it by. */
#include "coppice/image.h"

#include "coppice/buffer.h"
#include "coppice/embed.h"
#include "coppice/memory.h"
#include "coppice/scope.h"
#include "coppice/text.h"
#include "image/steps.h"

#include <openssl/sha.h>
#include <stdbool.h>
#include <string.h>

#define MAX_PACKAGES 256
#define MAX_PACKAGE_NAME_LENGTH 100
#define LETTERS_AND_DIGITS "abcdefghijklmnopqrstuvwxyz0123456789"

EMBED_FILE(layer_script, "server/image/stock/layer.sh");
EMBED_FILE(base_script, "server/image/stock/base.sh");
EMBED_FILE(conda_installer, "server/image/stock/conda_install.py");
EMBED_FILE(pip_lock, "server/image/stock/pip.lock");
EMBED_FILE(rattler_lock, "server/image/stock/rattler.lock");
EMBED_FILE(node_lock, "server/image/stock/node.lock");
EMBED_FILE(packages_script, "server/image/stock/packages.sh");
EMBED_FILE(interpreter_script, "server/image/stock/code-interpreter.sh");
EMBED_FILE(interpreter_lock, "server/image/stock/code-interpreter.lock");
EMBED_FILE(desktop_script, "server/image/stock/desktop.sh");

static const struct recipe_file base_files[] = {
    {"base.sh", base_script},
    {"release", "trixie"},
    {"conda_install.py", conda_installer},
    {"pip.lock", pip_lock},
    {"rattler.lock", rattler_lock},
    {"node.lock", node_lock},
    {0},
};

static const struct recipe_file layer_files[LAYER_COUNT][3] = {
    [LAYER_CODE_INTERPRETER] = {{"code-interpreter.sh", interpreter_script},
                                {"code-interpreter.lock", interpreter_lock}},
    [LAYER_DESKTOP] = {{"desktop.sh", desktop_script}},
};

/* Debian's rule, and no minus at the end, which asks apt to remove a package. */
static bool is_package_name(const char *name)
{
    size_t length = strlen(name);
    return length >= 2 && length <= MAX_PACKAGE_NAME_LENGTH && strchr(LETTERS_AND_DIGITS, name[0]) &&
           strspn(name, LETTERS_AND_DIGITS "+-.") == length && name[length - 1] != '-';
}

static int compare_names(const void *a, const void *b)
{
    return strcmp(*(const char *const *)a, *(const char *const *)b);
}

/* One name a line, sorted and without repeats, so that any spelling of a set finds the same image. */
static int list_packages(const char *packages, struct buffer *lines, struct error *err)
{
    scoped_free char *copy = packages ? xstrdup(packages) : NULL;
    const char *names[MAX_PACKAGES];
    size_t count = 0;
    for (char *rest = copy, *name; (name = strsep(&rest, ","));) {
        if (!is_package_name(name))
            return error_set(err, EINVAL, "\"%s\" is not the name of a Debian package", name);
        if (count == MAX_PACKAGES)
            return error_set(err, E2BIG, "at most %d packages can be added", MAX_PACKAGES);
        names[count++] = name;
    }
    qsort(names, count, sizeof names[0], compare_names);
    for (size_t i = 0; i < count; i++)
        if (i == 0 || strcmp(names[i], names[i - 1]) != 0)
            buffer_printf(lines, "%s\n", names[i]);
    return 0;
}

int image_check_packages(const char *packages, struct error *err)
{
    scoped_buffer struct buffer lines = {0};
    return list_packages(packages, &lines, err);
}

/* Puts a recipe of these files on top of *top, if that is one. */
static void add_recipe(struct recipe *top, const struct recipe_file *files)
{
    struct recipe added = {0};
    scoped_buffer struct buffer contents = {0}, name = {0};
    if (top->name) {
        added.below = xcalloc(1, sizeof *added.below);
        *added.below = *top;
        buffer_printf(&name, "%s+", top->name);
    }
    struct recipe_file *next = added.files;
    while (files->name)
        *next++ = *files++;
    *next++ = (struct recipe_file){"layer.sh", layer_script};
    for (const struct recipe_file *file = added.files; file < next; file++)
        buffer_append(&contents, file->text, strlen(file->text) + 1);

    unsigned char digest[SHA256_DIGEST_LENGTH];
    hex_encode(&name, SHA256((const unsigned char *)contents.data, contents.length, digest), 8);
    added.name = xstrdup(name.data);
    *top = added;
}

int recipe_make(const struct stock_image *image, struct recipe *ret, struct error *err)
{
    scoped_buffer struct buffer packages = {0};
    if (list_packages(image->packages, &packages, err) < 0)
        return error_result(err);

    *ret = (struct recipe){0};
    add_recipe(ret, base_files);
    if (packages.length) {
        char *list = xstrdup(packages.data);
        add_recipe(ret,
                   (struct recipe_file[]){{"packages.sh", packages_script}, {"packages.txt", list}, {0}});
        ret->package_list = list;
    }
    if (image->layer != LAYER_NONE)
        add_recipe(ret, layer_files[image->layer]);
    return 0;
}

void recipe_free(struct recipe *recipe)
{
    if (recipe->below)
        recipe_free(recipe->below);
    free(recipe->below);
    free(recipe->name);
    free(recipe->package_list);
}

char *image_name(const struct stock_image *image)
{
    scoped(recipe_free) struct recipe recipe = {0};
    recipe_make(image, &recipe, &(struct error){0});
    return take_pointer(&recipe.name);
}
