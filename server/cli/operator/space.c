/* coppice df and coppice prune. */
#include "cli/cli.h"
#include "cli/client/client.h"
#include "cli/client/display.h"
#include "coppice/engine.h"
#include "coppice/memory.h"
#include "coppice/text.h"

#include <fts.h>
#include <search.h>
#include <stdio.h>
#include <sys/stat.h>

#define MAX_PLACES 6

/* A file with several names counts for the first. */
static const struct use {
    const char *key, *label, *remedy;
    const char *places[MAX_PLACES]; /* in the data folder; none for the cache */
} uses[] = {
    {"snapshots",
     "Snapshots, pauses and steps",
     "delete or kill them; prune drops cached steps",
     {"engine/objects", "engine/snapshots", "engine/baselines", "microvm/objects", "microvm/snapshots",
      "microvm/baselines"}},
    {"running",
     "Running sandboxes",
     "kill them",
     {"engine/sandboxes", "microvm/sandboxes", "microvm/unsealed"}},
    {"recovered",
     "Recovered files",
     "delete the snapshots recovered-ID",
     {"engine/remains", "microvm/remains"}},
    {"images", "Images", "prune drops the unused", {"images", "builds/images"}},
    {"uploads", "Uploads of builds", "prune", {"builds/uploads"}},
    {"lineage", "Lineage", "--retention-days, --lineage-mib", {"lineage.db", "lineage.db-wal"}},
    {"audit", "Audit trail", "--audit-days", {"audit.db", "audit.db-wal"}},
    {"cache", "Cache, beyond those images", "remove it; it is built again", {NULL}},
};

struct file_id {
    dev_t device;
    ino_t inode;
};

static int compare_ids(const void *left, const void *right)
{
    return memcmp(left, right, sizeof(struct file_id));
}

static bool is_first_sight(void **seen, const struct stat *status)
{
    struct file_id *id = xcalloc(1, sizeof *id);
    *id = (struct file_id){status->st_dev, status->st_ino};
    struct file_id **found = tsearch(id, seen, compare_ids);
    if (found && *found == id)
        return true;
    free(id);
    return false;
}

static uint64_t measure(const char *path, void **seen)
{
    FTS *walk =
        fts_open((char *[]){(char *)path, NULL}, FTS_PHYSICAL | FTS_COMFOLLOW | FTS_NOCHDIR | FTS_XDEV, NULL);
    uint64_t bytes = 0;
    for (const FTSENT *entry; walk && (entry = fts_read(walk));)
        if (entry->fts_info == FTS_F &&
            (entry->fts_statp->st_nlink == 1 || is_first_sight(seen, entry->fts_statp)))
            bytes += (uint64_t)entry->fts_statp->st_blocks * S_BLKSIZE;
    if (walk)
        fts_close(walk);
    return bytes;
}

static uint64_t measure_use(const struct settings *settings, const struct use *use, void **seen)
{
    uint64_t bytes = use->places[0] ? 0 : measure(settings->cache_dir, seen);
    for (size_t i = 0; i < MAX_PLACES && use->places[i]; i++) {
        scoped_free char *path = xasprintf("%s/%s", settings->data_dir, use->places[i]);
        bytes += measure(path, seen);
    }
    return bytes;
}

int cli_df(const struct settings *settings, struct client *client, struct error *err)
{
    (void)client;
    if (access(settings->data_dir, R_OK | X_OK) < 0)
        return error_errno(err, "open %s", settings->data_dir);
    /* Images belong to the sandboxes' users. */
    if (engine_enter(err) < 0)
        return error_result(err);
    scoped_json cJSON *json = cJSON_CreateObject();
    void *seen = NULL;
    if (!settings->json)
        printf("%-28s %10s  %s\n", "USE", "MIB", "TO FREE IT");
    for (const struct use *use = uses; use < uses + ARRAY_LENGTH(uses); use++) {
        uint64_t bytes = measure_use(settings, use, &seen);
        cJSON_AddNumberToObject(json, use->key, (double)bytes);
        if (!settings->json)
            printf("%-28s %10.1f  %s\n", use->label, (double)bytes / MIB, use->remedy);
    }
    tdestroy(seen, free);
    if (settings->json)
        print_json(json);
    return 0;
}

int cli_prune(const struct settings *settings, struct client *client, struct error *err)
{
    scoped_buffer struct buffer reply = {0};
    int r = client_request_text(client, "POST", "/v1/prune", NULL, &reply, err);
    if (r == 0 && settings->json)
        puts("{}");
    return r;
}
