#include "cli/dockerfile/dockerfile.h"
#include "../support/input.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    struct error err;
    scoped_free char *text = input_copy(data, size);
    scoped_json cJSON *recipe = cJSON_CreateArray(), *again = NULL;
    if (dockerfile_read(text, &(struct pairs){0}, NULL, recipe, &(int){0}, &err) < 0)
        return 0;
    scoped_free char *request = cJSON_PrintUnformatted(recipe);
    assert((again = cJSON_Parse(request)));
    return 0;
}
