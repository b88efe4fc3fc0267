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

EMBED_FILE(customize_script, "server/image/customize.sh");
EMBED_FILE(stock_packages, "server/image/packages.txt");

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

static void append_hash(struct buffer *name, const char *text)
{
    unsigned char digest[SHA256_DIGEST_LENGTH];
    SHA256((const unsigned char *)text, strlen(text), digest);
    hex_encode(name, digest, 8);
}

int recipe_make(const char *packages, struct recipe *ret, struct error *err)
{
    scoped_buffer struct buffer added = {0}, name = {0};
    if (list_packages(packages, &added, err) < 0)
        return error_result(err);

    scoped_free char *stock = xasprintf("%s%s", stock_packages, customize_script);
    append_hash(&name, stock);
    if (added.length) {
        buffer_printf(&name, "+");
        append_hash(&name, added.data);
    }
    *ret = (struct recipe){
        .name = xstrdup(name.data),
        .package_list = xasprintf("%s%s", stock_packages, added.length ? added.data : ""),
        .customize_script = customize_script,
    };
    return 0;
}

void recipe_free(struct recipe *recipe)
{
    free(recipe->name);
    free(recipe->package_list);
}
