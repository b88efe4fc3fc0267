#include "coppice/scope.h"
#include "host/egress/names.h"
#include "host/egress/packet.h"

#include <arpa/inet.h>
#include <criterion/criterion.h>
#include <string.h>

static struct policy policy;

static void free_policy(void)
{
    rule_list_free(&policy.operator_allow);
    rule_list_free(&policy.operator_deny);
    rule_list_free(&policy.allow);
    rule_list_free(&policy.deny);
}

TestSuite(egress, .fini = free_policy);

static void set(struct rule_list *list, const char *text)
{
    struct error err;
    rule_list_free(list);
    cr_assert_eq(rule_list_parse(list, text, true, &err), 0, "%s", err.message);
}

static uint32_t address_of(const char *text)
{
    struct in_addr address;
    cr_assert_eq(inet_pton(AF_INET, text, &address), 1);
    return ntohl(address.s_addr);
}

#define ALLOWS(text, ...) policy_allows(&policy, (struct destination){address_of(text), __VA_ARGS__})
#define PLAIN .is_host = false

Test(egress, private_ranges_end_where_they_should)
{
    static const char *const edges[][2] = {
        {"0.0.0.0", "0.255.255.255"},       {"10.0.0.0", "10.255.255.255"},
        {"100.64.0.0", "100.127.255.255"},  {"127.0.0.0", "127.255.255.255"},
        {"168.63.129.16", "168.63.129.16"}, {"169.254.0.0", "169.254.255.255"},
        {"172.16.0.0", "172.31.255.255"},   {"192.0.0.0", "192.0.0.255"},
        {"192.168.0.0", "192.168.255.255"}, {"198.18.0.0", "198.19.255.255"},
        {"224.0.0.0", "255.255.255.255"},
    };
    set(&policy.allow, "0.0.0.0/0");
    for (size_t i = 0; i < ARRAY_LENGTH(edges); i++) {
        uint32_t first = address_of(edges[i][0]), last = address_of(edges[i][1]);
        cr_expect_not(ALLOWS(edges[i][0], .has_allowed_name = true), "%s", edges[i][0]);
        cr_expect_not(ALLOWS(edges[i][1], .has_allowed_name = true), "%s", edges[i][1]);
        cr_expect(!first || policy_allows(&policy, (struct destination){.address = first - 1}));
        cr_expect(last == UINT32_MAX || policy_allows(&policy, (struct destination){.address = last + 1}));
    }
}

Test(egress, the_operator_opens_ranges_but_the_host_only_by_its_address)
{
    set(&policy.operator_allow, "0.0.0.0/0, 10.0.0.5, 127.0.0.1");
    cr_expect(ALLOWS("10.0.0.4", PLAIN));
    cr_expect(ALLOWS("10.0.0.5", .is_host = true));
    cr_expect_not(ALLOWS("10.0.0.6", .is_host = true));
    cr_expect_not(ALLOWS("203.0.113.1", .is_host = true));
    cr_expect_not(ALLOWS("127.0.0.1", .is_host = true));
    cr_expect_not(ALLOWS("192.0.0.1", PLAIN));
    cr_expect_not(ALLOWS("224.0.0.1", PLAIN));

    set(&policy.allow, "10.0.0.5");
    set(&policy.operator_deny, "10.0.0.4/31");
    cr_expect_not(ALLOWS("10.0.0.5", .is_host = true, .has_allowed_name = true));
}

Test(egress, allow_wins_over_deny)
{
    set(&policy.deny, "203.0.113.77/24,::/0");
    set(&policy.allow, "203.0.113.8/30");
    cr_expect(ALLOWS("198.51.100.1", PLAIN));
    cr_expect(ALLOWS("203.0.113.11", PLAIN));
    cr_expect_not(ALLOWS("203.0.113.12", PLAIN));
    cr_expect(ALLOWS("203.0.113.12", .has_allowed_name = true));
    policy.no_internet = true;
    cr_expect_not(ALLOWS("198.51.100.1", PLAIN));
    cr_expect(ALLOWS("203.0.113.8", PLAIN));
}

Test(egress, a_closed_sandbox_looks_up_only_allowed_names)
{
    set(&policy.allow, "Exact.test.,*.wild.test");
    cr_expect(policy_allows_lookup(&policy, "any.test"));
    set(&policy.deny, "0.0.0.0/0");
    static const char *const allowed[] = {"exact.test", "a.wild.test", "a.b.wild.test"};
    static const char *const refused[] = {"a.exact.test", "wild.test", "notwild.test", "a.wild.test.x", ""};
    for (size_t i = 0; i < ARRAY_LENGTH(allowed); i++)
        cr_expect(policy_allows_lookup(&policy, allowed[i]), "%s", allowed[i]);
    for (size_t i = 0; i < ARRAY_LENGTH(refused); i++)
        cr_expect_not(policy_allows_lookup(&policy, refused[i]), "%s", refused[i]);
    set(&policy.allow, "8.8.8.8");
    cr_expect(policy_allows_lookup(&policy, "any.test"));
}

Test(egress, mistyped_entries_are_refused)
{
    static const char *const bad[] = {"1.2.3",   "1.2.3.256", "1.2.3.4/",  "1.2.3.4/33", "1.2.3.4/-0",
                                      "::1/129", "*",         "*.",        "a.*.test",   "a..test",
                                      "a.test,", "a.test:80", "a.test/24", "a b.test",   "http://a.test"};
    struct error err;
    for (size_t i = 0; i < ARRAY_LENGTH(bad); i++)
        cr_expect_eq(egress_check_list(bad[i], true, "list", &err), -EINVAL, "%s", bad[i]);
    cr_expect_eq(egress_check_list("a.test", false, "list", &err), -EINVAL);
}

Test(egress, an_answer_counts_for_later_rules_and_for_a_while_in_other_gateways)
{
    static struct name_record first, second, third, shared;
    set(&policy.allow, "*.wild.test");
    names_learn((struct names){&first, &shared}, &policy.allow, "a.b.wild.test", 1, 0);
    names_learn((struct names){&first, &shared}, &policy.allow, "other.test", 2, 0);
    cr_expect(names_cover((struct names){&second, &shared}, &policy.allow, 1, 3600));
    cr_expect(names_cover((struct names){&second, &shared}, &policy.allow, 1, 99999));
    cr_expect_not(names_cover((struct names){&third, &shared}, &policy.allow, 1, 7200));
    cr_expect_not(names_cover((struct names){&first, &shared}, &policy.allow, 2, 0));

    set(&policy.allow, "other.test");
    cr_expect(names_cover((struct names){&first, &shared}, &policy.allow, 2, 99999));
    cr_expect_not(names_cover((struct names){&second, &shared}, &policy.allow, 2, 0));
}

Test(egress, only_whole_plain_packets_are_recognised)
{
    static uint8_t frame[FRAME_MAX_BYTES];
    struct packet_end from = {.address = EGRESS_GUEST, .port = 4000}, to = {.address = 9, .port = 53};
    size_t size = packet_make_datagram(frame, &from, &to, (const uint8_t *)"hello", 5);
    struct packet packet = packet_parse(frame, size);
    cr_assert(packet.kind == PACKET_UDP && packet.to.address == 9 && packet.from.port == 4000);
    cr_assert(packet.payload_size == 5 && memcmp(packet.payload, "hello", 5) == 0);

    for (size_t cut = 1; cut < size; cut++) {
        scoped_free uint8_t *part = memcpy(malloc(cut), frame, cut);
        cr_expect_eq(packet_parse(part, cut).kind, PACKET_OTHER);
    }
    /* Another EtherType, options, a short length, two kinds of fragment, GRE, and a wrong UDP length. */
    static const uint8_t changes[][2] = {{12, 0x86}, {14, 0x46}, {17, 19}, {20, 0x20},
                                         {21, 1},    {23, 47},   {39, 9}};
    for (size_t i = 0; i < ARRAY_LENGTH(changes); i++) {
        packet_make_datagram(frame, &from, &to, (const uint8_t *)"hello", 5);
        frame[changes[i][0]] = changes[i][1];
        cr_expect_eq(packet_parse(frame, size).kind, PACKET_OTHER, "byte %d", changes[i][0]);
    }
}
