#include "core/ids.h"

#include <stdlib.h>
#include <uv.h>

void make_id(char prefix, char out[static ID_LENGTH + 1])
{
    /* Its length divides 256, so its letters are equally likely. */
    static const char alphabet[] = "0123456789abcdefghjkmnpqrstvwxyz";
    if (uv_random(NULL, NULL, out, ID_LENGTH, 0, NULL) < 0)
        abort();
    for (size_t i = 1; i < ID_LENGTH; i++)
        out[i] = alphabet[(unsigned char)out[i] % (sizeof alphabet - 1)];
    out[0] = prefix;
    out[ID_LENGTH] = '\0';
}
