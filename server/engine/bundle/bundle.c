/* A bundle's label, and the choice of the engine that does the rest. */
#include "engine/bundle/bundle.h"

#include "coppice/json_text.h"
#include "coppice/text.h"
#include "coppice/version.h"
#include "engine/engines.h"

#include <cjson/cJSON.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#define MAX_LABEL_BYTES (64 * KIB)
#define MAX_EXACT_NUMBER 0x1p53

int bundle_export(struct engine_snapshot *snapshot, const struct bundle_label *label, bool with_image, int fd,
                  struct error *err)
{
    enum engine_kind kind = engine_of_snapshot(snapshot);
    scoped_buffer struct buffer text = {0};
    buffer_printf(&text,
                  "{\"format\":%d,\"coppice\":\"" COPPICE_VERSION "\",\"engine\":\"%s\",\"id\":\"%s\","
                  "\"memory_bytes\":%" PRIu64 ",\"name\":",
                  BUNDLE_FORMAT, engine_name(kind), label->id, label->memory_bytes);
    json_quote(&text, label->name, strlen(label->name));
    buffer_append_text(&text, "}\n");

    scoped(bundle_writer_free) struct bundle_writer writer = {.fd = fd, .with_image = with_image};
    if (bundle_writer_open(&writer, err) < 0 || bundle_put_bytes(&writer, LABEL_ENTRY, &text, err) < 0 ||
        (kind == ENGINE_MICROVM ? machines_pack : process_engine_pack)(snapshot, &writer, err) < 0)
        return error_result(err);
    return bundle_writer_finish(&writer, err);
}

static void free_json(cJSON **json)
{
    cJSON_Delete(*json);
}

static const char *label_text(const cJSON *label, const char *name)
{
    const char *text = cJSON_GetStringValue(cJSON_GetObjectItemCaseSensitive(label, name));
    return text && strlen(text) < BUNDLE_TEXT_SIZE && utf8_is_valid(text, strlen(text)) ? text : "";
}

static uint64_t label_number(const cJSON *label, const char *name)
{
    double number = cJSON_GetNumberValue(cJSON_GetObjectItemCaseSensitive(label, name));
    return number >= 0 && number <= MAX_EXACT_NUMBER ? (uint64_t)number : 0;
}

/* Members that it does not know are for later releases. */
static int read_label(struct bundle_reader *reader, struct bundle_label *label, struct error *err)
{
    scoped_buffer struct buffer text = {0};
    if (bundle_get_bytes(reader, LABEL_ENTRY, MAX_LABEL_BYTES, &text, err) < 0)
        return error_result(err);
    scoped(free_json) cJSON *json = cJSON_ParseWithLength(text.data, text.length);
    uint64_t format = label_number(json, "format");
    if (!format)
        return error_set(err, EINVAL, "its " LABEL_ENTRY " is damaged");
    if (format > BUNDLE_FORMAT)
        return error_set(err, ENOTSUP, "it has format %" PRIu64 ", and this release reads up to %d", format,
                         BUNDLE_FORMAT);
    if (!engine_is_offered(reader->import->kind = engine_named(label_text(json, "engine"))))
        return error_set(err, ENOTSUP, "it was made by the %.40s engine, and this server runs the %s engine",
                         label_text(json, "engine"), engine_name(engine_default()));
    snprintf(label->id, sizeof label->id, "%s", label_text(json, "id"));
    snprintf(label->name, sizeof label->name, "%s", label_text(json, "name"));
    label->memory_bytes = label_number(json, "memory_bytes");
    return 0;
}

int bundle_import(struct bundle_import *import, int fd, struct error *err)
{
    scoped(bundle_reader_free) struct bundle_reader reader = {.import = import, .fd = fd};
    struct engine_snapshot *snapshot = NULL;
    if (bundle_reader_open(&reader, err) < 0 || read_label(&reader, &import->label, err) < 0 ||
        (import->kind == ENGINE_MICROVM ? machines_unpack : process_engine_unpack)(&reader, &snapshot, err) <
            0)
        return error_result(err);
    if (bundle_reader_finish(&reader, err) < 0) {
        engine_snapshot_delete(snapshot);
        return error_result(err);
    }
    import->snapshot = snapshot;
    import->stored_bytes = reader.stored_bytes - reader.image_bytes;
    return 0;
}
