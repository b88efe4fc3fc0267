#include "cli/cli.h"
#include "coppice/image.h"
#include "coppice/memory.h"
#include "coppice/scope.h"
#include "coppice/text.h"

#include <getopt.h>
#include <pwd.h>
#include <string.h>

#define DEFAULT_LISTEN "127.0.0.1:7862"
#define DEFAULT_ENGINE "process"

static void set(char **setting, const char *value)
{
    free(*setting);
    *setting = xstrdup(value);
}

static int read_flags(struct settings *settings, int argc, char **argv, const char *accepted,
                      struct error *err)
{
    static const struct option flags[] = {
        {"listen", required_argument, NULL, 'l'},
        {"data", required_argument, NULL, 'd'},
        {"cache", required_argument, NULL, 'c'},
        {"engine", required_argument, NULL, 'e'},
        {"packages", required_argument, NULL, 'p'},
        {"help", no_argument, NULL, 'h'},
        {0},
    };
    optind = 0;
    for (int flag, index = 0; (flag = getopt_long(argc, argv, ":h", flags, &index)) != -1;) {
        if (flag == '?')
            return error_set(err, EINVAL, "unknown option \"%s\"", argv[optind - 1]);
        if (flag == ':')
            return error_set(err, EINVAL, "%s needs a value", argv[optind - 1]);
        if (flag == 'h')
            settings->wants_help = true;
        else if (!strchr(accepted, flag))
            return error_set(err, EINVAL, "%s does not take --%s", argv[0], flags[index].name);
        else if (!*optarg)
            return error_set(err, EINVAL, "--%s needs a value", flags[index].name);
        else if (flag == 'l')
            set(&settings->listen, optarg);
        else if (flag == 'd')
            set(&settings->data_dir, optarg);
        else if (flag == 'c')
            set(&settings->cache_dir, optarg);
        else if (flag == 'p')
            set(&settings->packages, optarg);
        else
            set(&settings->engine, optarg);
    }
    return optind < argc ? error_set(err, EINVAL, "unexpected argument \"%s\"", argv[optind]) : 0;
}

/* An empty variable counts as unset. */
static const char *variable(const char *name, const char *fallback)
{
    const char *value = getenv(name);
    return value && *value ? value : fallback;
}

static void fall_back(char **setting, const char *name, const char *fallback)
{
    const char *value = variable(name, fallback);
    if (!*setting && value)
        set(setting, value);
}

static int resolve_folder(char **folder, const char *xdg_name, const char *under_home, struct error *err)
{
    const char *xdg = variable(xdg_name, NULL);
    if (!*folder && xdg)
        *folder = xasprintf("%s/coppice", xdg);
    if (!*folder) {
        const struct passwd *user = getpwuid(getuid());
        const char *home = variable("HOME", user ? user->pw_dir : NULL);
        if (!home)
            return error_set(err, ENOENT, "there is no home folder: set HOME or %s", xdg_name);
        *folder = xasprintf("%s/%s/coppice", home, under_home);
    }
    if (**folder == '/')
        return 0;

    scoped_free char *current = getcwd(NULL, 0);
    if (!current)
        return error_errno(err, "find the current folder");
    scoped_free char *absolute = xasprintf("%s/%s", current, *folder);
    set(folder, absolute);
    return 0;
}

int settings_read(struct settings *settings, int argc, char **argv, const char *accepted, struct error *err)
{
    if (read_flags(settings, argc, argv, accepted, err) < 0)
        return error_result(err);
    fall_back(&settings->listen, "COPPICE_LISTEN", DEFAULT_LISTEN);
    fall_back(&settings->engine, "COPPICE_ENGINE", DEFAULT_ENGINE);
    fall_back(&settings->data_dir, "COPPICE_DATA", NULL);
    fall_back(&settings->cache_dir, "COPPICE_CACHE", NULL);
    fall_back(&settings->packages, "COPPICE_PACKAGES", NULL);
    if (strchr(accepted, 'p') && image_check_packages(settings->packages, err) < 0)
        return error_result(err);
    if (strchr(accepted, 'e') && !text_equal(settings->engine, DEFAULT_ENGINE))
        return error_set(err, EINVAL, "the engine \"%s\" is not supported: use \"process\"",
                         settings->engine);
    if (resolve_folder(&settings->data_dir, "XDG_DATA_HOME", ".local/share", err) < 0)
        return error_result(err);
    return resolve_folder(&settings->cache_dir, "XDG_CACHE_HOME", ".cache", err);
}

void settings_free(struct settings *settings)
{
    free(settings->listen);
    free(settings->engine);
    free(settings->data_dir);
    free(settings->cache_dir);
    free(settings->packages);
}
