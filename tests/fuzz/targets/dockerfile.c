#include "cli/dockerfile.h"
#include "../support/input.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    struct error err;
    scoped_free char *text = input_copy(data, size);
    scoped_json cJSON *recipe = cJSON_CreateObject(), *again = NULL;
    if (dockerfile_read(text, recipe, &err) < 0)
        return 0;
    scoped_free char *request = cJSON_PrintUnformatted(recipe);
    assert((again = cJSON_Parse(request)));
    return 0;
}
