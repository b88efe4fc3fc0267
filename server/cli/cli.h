#pragma once

#include "coppice/error.h"

#include <stdbool.h>

/* Each comes from a flag, else from its COPPICE_ variable, else from its default. Folders are absolute. */
struct settings {
    char *listen;
    char *engine;
    char *data_dir;
    char *cache_dir;
    char *packages; /* may be NULL */
    bool wants_help;
};

/* Reads a subcommand's arguments; argv[0] is its name. `accepted` has the first letter of each flag that it
 * takes. The caller frees a zeroed *settings whatever the outcome. */
int settings_read(struct settings *settings, int argc, char **argv, const char *accepted, struct error *err);
void settings_free(struct settings *settings);

/* The API key and the address, which a server leaves in its data folder for clients. The caller frees *ret.
 */
#define KEY_FILE "api-key"
#define URL_FILE "url"
/* COPPICE_API_KEY, else the one in the data folder, else a new one if `create` is set. */
int key_find(const char *data_dir, bool create, char **ret, struct error *err);
int data_file_read(const char *data_dir, const char *name, char **ret, struct error *err);
int data_file_write(const char *data_dir, const char *name, const char *line, struct error *err);

int command_serve(const struct settings *settings, struct error *err);
int command_env(const struct settings *settings, struct error *err);
