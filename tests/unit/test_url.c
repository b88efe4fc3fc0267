#include "api/common/route.h"

#include <criterion/criterion.h>

Test(query, is_split_before_it_is_decoded)
{
    struct error err;
    scoped(query_free) struct query query = {0};
    cr_assert_eq(query_parse("a=1%262%3D3&&flag&b+c=%252F+%C3%A9&a=later", &query, &err), 0);
    cr_assert_str_eq(query_get(&query, "a"), "1&2=3");
    cr_assert_str_eq(query_get(&query, "flag"), "");
    cr_assert_str_eq(query_get(&query, "b c"), "%2F \u00e9");
    cr_assert_null(query_get(&query, "A"));
}

Test(query, refuses_bad_escapes_nul_and_invalid_utf8)
{
    const char *bad[] = {"a=%", "a=%4", "a=%zz", "a=x%00y", "%ff=1"};
    for (size_t i = 0; i < ARRAY_LENGTH(bad); i++) {
        struct error err;
        scoped(query_free) struct query query = {0};
        cr_assert_eq(query_parse(bad[i], &query, &err), -EINVAL, "%s", bad[i]);
    }
}

Test(route, a_star_is_exactly_one_segment)
{
    scoped_free char *id = NULL;
    cr_assert(route_matches("/s/*/fork", "/s/a%2Fb/fork", &id));
    cr_assert_str_eq(id, "a%2Fb");
    const char *others[] = {"", "/s//fork", "/s/a/b/fork", "/s/a/fork/", "/s/a/for", "/s/a"};
    for (size_t i = 0; i < ARRAY_LENGTH(others); i++)
        cr_assert_not(route_matches("/s/*/fork", others[i], NULL), "%s", others[i]);
}

Test(route, a_plus_is_any_rest)
{
    cr_assert(route_matches("/volumes+", "/volumes", NULL));
    cr_assert(route_matches("/volumes+", "/volumes/a/b", NULL));
    cr_assert_not(route_matches("/volumes+", "/volume", NULL));
}
