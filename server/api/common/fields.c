#include "api/common/fields.h"

#include "coppice/memory.h"
#include "coppice/sandbox.h"
#include "coppice/text.h"

#include <assert.h>
#include <ctype.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

static const char *type_of(const cJSON *value)
{
    if (cJSON_IsString(value))
        return "a string";
    if (cJSON_IsNumber(value))
        return "a number";
    if (cJSON_IsBool(value))
        return "a boolean";
    if (cJSON_IsArray(value))
        return "an array";
    return cJSON_IsObject(value) ? "an object" : "null";
}

void fields_reject(struct fields *fields, const char *name, const char *problem)
{
    if (!fields->err->code)
        error_describe(fields->err, EINVAL, "\"%.100s\" %s", name, problem);
}

static void reject_type(struct fields *fields, const char *name, const char *expected, const cJSON *value)
{
    char problem[128];
    snprintf(problem, sizeof problem, "must %s, not %s", expected, type_of(value));
    fields_reject(fields, name, problem);
}

struct fields fields_open(const cJSON *object, const char *what, struct error *err)
{
    err->code = 0;
    if (object && !cJSON_IsObject(object)) {
        error_describe(err, EINVAL, "%s must be a JSON object, not %s", what, type_of(object));
        object = NULL;
    }
    return (struct fields){.object = object, .err = err};
}

static bool is_known(const struct fields *fields, const char *name)
{
    for (size_t i = 0; i < fields->known_count; i++)
        if (text_equal(fields->known[i], name))
            return true;
    return false;
}

const cJSON *fields_value(struct fields *fields, const char *name)
{
    if (!is_known(fields, name)) {
        assert(fields->known_count < FIELDS_MAX_KNOWN);
        fields->known[fields->known_count++] = name;
    }
    const cJSON *found = NULL, *item;
    cJSON_ArrayForEach (item, fields->object) {
        if (!text_equal(item->string, name))
            continue;
        if (found)
            fields_reject(fields, name, "is given twice");
        found = item;
    }
    return cJSON_IsNull(found) ? NULL : found;
}

void fields_require(struct fields *fields, const char *name)
{
    if (!fields_value(fields, name))
        fields_reject(fields, name, "is required");
}

static const cJSON *typed_value(struct fields *fields, const char *name,
                                cJSON_bool (*has_type)(const cJSON *), const char *expected)
{
    const cJSON *value = fields_value(fields, name);
    if (value && !has_type(value))
        reject_type(fields, name, expected, value);
    return fields->err->code ? NULL : value;
}

struct fields fields_object(struct fields *parent, const char *name, enum presence presence)
{
    if (presence == REQUIRED)
        fields_require(parent, name);
    return (struct fields){.object = typed_value(parent, name, cJSON_IsObject, "be an object"),
                           .err = parent->err,
                           .ignores_unknown = parent->ignores_unknown};
}

/* Apart from case and underscores. */
static bool are_spelled_alike(const char *a, const char *b)
{
    for (;; a++, b++) {
        a += strspn(a, "_");
        b += strspn(b, "_");
        if (!*a || tolower((unsigned char)*a) != tolower((unsigned char)*b))
            return *a == *b;
    }
}

static void judge_unknown(struct fields *fields, const char *name)
{
    for (size_t i = 0; i < fields->known_count; i++)
        if (are_spelled_alike(fields->known[i], name)) {
            scoped_free char *problem = xasprintf("is not a known field; \"%s\" is", fields->known[i]);
            fields_reject(fields, name, problem);
        }
    if (!fields->ignores_unknown)
        fields_reject(fields, name, "is not a known field");
}

int fields_close(struct fields *fields)
{
    const cJSON *item;
    cJSON_ArrayForEach (item, fields->object)
        if (!cJSON_IsNull(item) && !is_known(fields, item->string))
            judge_unknown(fields, item->string);
    return fields->err->code ? error_result(fields->err) : 0;
}

const char *fields_text(struct fields *fields, const char *name, enum presence presence)
{
    if (presence == REQUIRED)
        fields_require(fields, name);
    const cJSON *value = typed_value(fields, name, cJSON_IsString, "be a string");
    if (value)
        return value->valuestring;
    return presence == REQUIRED ? "" : NULL;
}

bool fields_boolean(struct fields *fields, const char *name, bool fallback)
{
    const cJSON *value = typed_value(fields, name, cJSON_IsBool, "be true or false");
    return value ? cJSON_IsTrue(value) : fallback;
}

int64_t fields_integer(struct fields *fields, const char *name, int64_t min, int64_t max, int64_t fallback)
{
    const cJSON *value = typed_value(fields, name, cJSON_IsNumber, "be an integer");
    if (!value)
        return fallback;
    double number = value->valuedouble;
    if (number >= (double)min && number <= (double)max && number == (double)(int64_t)number)
        return (int64_t)number;

    char problem[128];
    snprintf(problem, sizeof problem, "must be an integer from %" PRId64 " to %" PRId64 ", not %.15g", min,
             max, number);
    fields_reject(fields, name, problem);
    return fallback;
}

void fields_pairs(struct fields *fields, const char *name, struct pairs *pairs)
{
    const cJSON *object = typed_value(fields, name, cJSON_IsObject, "be an object"), *item;
    if (cJSON_GetArraySize(object) > SANDBOX_MAX_PAIRS) {
        error_describe(fields->err, E2BIG, "\"%s\" has more than %d entries", name, SANDBOX_MAX_PAIRS);
        return;
    }
    cJSON_ArrayForEach (item, object) {
        if (!cJSON_IsString(item))
            reject_type(fields, name, "hold only strings", item);
        else if (pairs_get(pairs, item->string))
            fields_reject(fields, item->string, "is given twice");
        else
            pairs_set(pairs, item->string, item->valuestring);
    }
}

const char **fields_texts(struct fields *fields, const char *name, size_t skip, size_t *ret_count)
{
    const cJSON *array = typed_value(fields, name, cJSON_IsArray, "be an array"), *item;
    const char **texts = xcalloc(skip + (size_t)cJSON_GetArraySize(array) + 1, sizeof *texts);
    size_t count = skip;
    cJSON_ArrayForEach (item, array) {
        if (cJSON_IsString(item))
            texts[count++] = item->valuestring;
        else
            reject_type(fields, name, "hold only strings", item);
    }
    *ret_count = count;
    return texts;
}

void fields_unsupported(struct fields *fields, const char *name)
{
    const cJSON *value = fields_value(fields, name);
    bool empty = (cJSON_IsObject(value) || cJSON_IsArray(value)) && !value->child;
    if (value && !empty && !cJSON_IsFalse(value))
        fields_reject(fields, name, "is not supported");
}
