/* The modes that a COPY step sets, as chmod reads them under a umask of 0. */
#include "coppice/image.h"

#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#define EVERYONE 0111

/* The bits that the letters at the start of *text stand for, together. */
static mode_t take_letters(const char **text, const char *letters, const mode_t *bits)
{
    mode_t all = 0;
    for (const char *letter; **text && (letter = strchr(letters, **text)); ++*text)
        all |= bits[letter - letters];
    return all;
}

/* What follows an operator: permissions, or one class whose own are copied. */
static mode_t take_permissions(const char **text, mode_t mode, bool is_folder)
{
    static const char classes[] = "ogu";
    const char *class = **text ? strchr(classes, **text) : NULL;
    if (class) {
        ++*text;
        return (mode >> 3 * (class - classes) & 7) * EVERYONE;
    }
    mode_t search = is_folder || mode & EVERYONE ? EVERYONE : 0;
    return take_letters(text, "rwxXst",
                        (mode_t[]){4 * EVERYONE, 2 * EVERYONE, EVERYONE, search, S_ISUID | S_ISGID, S_ISVTX});
}

int copy_change_mode(const char *change, mode_t mode, bool is_folder)
{
    if (!*change)
        return (int)mode;
    if (!change[strspn(change, "01234567")])
        return strtoul(change, NULL, 8) <= ALLPERMS ? (int)strtoul(change, NULL, 8) : -1;
    for (;; change++) {
        mode_t whose = take_letters(
            &change, "ugoa", (mode_t[]){S_ISUID | S_IRWXU, S_ISGID | S_IRWXG, S_ISVTX | S_IRWXO, ALLPERMS});
        whose = whose ? whose : ALLPERMS;
        if (!strspn(change, "+-="))
            return -1;
        while (strspn(change, "+-=")) {
            char sign = *change++;
            mode_t bits = take_permissions(&change, mode, is_folder) & whose;
            mode = sign == '+' ? mode | bits : sign == '-' ? mode & ~bits : (mode & ~whose) | bits;
        }
        if (*change != ',')
            return *change ? -1 : (int)mode;
    }
}

int copy_check_mode(const char *change, struct error *err)
{
    if (copy_change_mode(change, 0, false) >= 0)
        return 0;
    return error_set(err, EINVAL, "the mode '%.20s' is neither octal, up to 7777, nor symbolic, like u+x",
                     change);
}
