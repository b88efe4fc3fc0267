/* What ADD takes from a URL. The host's own curl and git fetch it, with their usual proxies and credentials.
 */
#include "cli/client/client.h"
#include "cli/dockerfile/dockerfile.h"
#include "coppice/memory.h"
#include "coppice/text.h"

#include <spawn.h>
#include <string.h>
#include <sys/wait.h>

/* URL NAME CHECKSUM */
static const char download[] = "curl -fsSL --proto =http,https -o \"./$2\" -- \"$1\"\n"
                               "chmod 600 \"./$2\"\n"
                               "[ -z \"$3\" ] || [ \"sha256:$(sha256sum <\"./$2\")\" = \"$3  -\" ] ||\n"
                               "  { echo 'the checksum differs' >&2; exit 1; }\n";
/* URL REFERENCE CHECKSUM KEEPS_GIT */
static const char checkout[] =
    "git init -q\n"
    "git remote add origin -- \"$1\"\n"
    "git fetch -q --depth 1 -- origin \"${2:-HEAD}\" 2>/dev/null || git fetch -q -- origin \"${2:-HEAD}\"\n"
    "git checkout -q FETCH_HEAD\n"
    "git submodule -q update --init --recursive --depth 1\n"
    "case $(git rev-parse HEAD) in \"$3\"*) ;; *) echo 'the checksum differs' >&2; exit 1 ;; esac\n"
    "[ -n \"$4\" ] || find . -name .git -prune -exec rm -rf {} +\n";

static int run_script(const char *folder, const char *script, const char *const args[static 4],
                      struct error *err)
{
    scoped_free char *text = xasprintf("cd \"$0\"; umask 022; exec >&2\n%s", script);
    const char *argv[] = {"sh", "-ec", text, folder, args[0], args[1], args[2], args[3], NULL};
    pid_t pid;
    int status;
    if ((errno = posix_spawnp(&pid, argv[0], NULL, NULL, (char *const *)argv, environ)) ||
        waitpid(pid, &status, 0) < 0)
        return error_errno(err, "run sh");
    return status ? error_set(err, EIO, "it could not be fetched") : 0;
}

int remote_fetch(const cJSON *step, const char *folder, char **ret_path, struct error *err)
{
    const char *url = member_text(step, "url"), *checksum = member_text(step, "checksum");
    if (cJSON_IsTrue(member(step, "isGit"))) {
        scoped_free char *copy = xstrdup(url);
        char *rest = copy;
        const char *address = strsep(&rest, "#"), *reference = strsep(&rest, ":");
        *ret_path = xstrdup(rest ? rest : ".");
        return run_script(folder, checkout,
                          (const char *[]){address, reference ? reference : "", checksum,
                                           cJSON_IsTrue(member(step, "keepsGit")) ? "yes" : ""},
                          err);
    }
    scoped_free char *address = xstrndup(url, strcspn(url, "#?"));
    const char *path = strchr(strstr(address, "://") + strlen("://"), '/'),
               *name = path ? strrchr(path, '/') + 1 : "";
    *ret_path = xstrdup(name[strspn(name, ".")] ? name : "__unnamed__");
    return run_script(folder, download, (const char *[]){url, *ret_path, checksum, ""}, err);
}
