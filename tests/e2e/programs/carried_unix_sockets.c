#include "sockets.h"

#include <grp.h>

static const struct address UNNAMED = {.size = sizeof(sa_family_t), .any = {AF_UNIX}};

static void unbound_and_bound_sockets_can_still_be_used(void)
{
    int fresh = socket(AF_UNIX, SOCK_SEQPACKET, 0), server = bound(SOCK_SEQPACKET, named("later"));
    int automatic = bound(SOCK_DGRAM, UNNAMED);
    struct address chosen = own_address(automatic);
    fork_point();
    CHECK(!connects(fresh, named("later")) && errno == ECONNREFUSED);
    CHECK(listen(server, 1) == 0 && connects(fresh, named("later")));
    check_talk(fresh, accepted(server));
    CHECK(same(own_address(automatic), chosen));
}

static void listeners_keep_every_kind_of_name(void)
{
    CHECK(mkdir("run", 0755) == 0 && symlink("run", "link") == 0);
    const char *names[] = {"/tmp/absolute",          "here",      "run/below",         "../user/run/above",
                           "/home/user/link/linked", "@abstract", "/dev/shm/in-memory"};
    int listeners[COUNT(names)];
    for (size_t i = 0; i < COUNT(names); i++)
        listeners[i] = listening(bound(i % 2 ? SOCK_SEQPACKET : SOCK_STREAM, named(names[i])), 4);
    CHECK(chdir("/") == 0);
    fork_point();
    CHECK(chdir("/home/user") == 0);
    for (size_t i = 0; i < COUNT(names); i++) {
        CHECK(same(own_address(listeners[i]), named(names[i])));
        check_serves(listeners[i], named(names[i]));
    }
    CHECK(system("test $(ls -A run | wc -l) = 3 && ! ls -A / . | grep -q coppice") == 0);
}

static void listeners_follow_their_files(void)
{
    CHECK(mkdir("old", 0755) == 0);
    int moved = listening(bound(SOCK_STREAM, named("/home/user/old/socket")), 4);
    int replaced = listening(bound(SOCK_STREAM, named("shared")), 4);
    int early_client = connected(SOCK_STREAM, named("shared"));
    CHECK(rename("old", "new") == 0 && unlink("shared") == 0);
    int successor = listening(bound(SOCK_STREAM, named("shared")), 4);
    int relinked = listening(bound(SOCK_STREAM, named("draft")), 4);
    CHECK(link("draft", "final") == 0 && unlink("draft") == 0);
    close(bound(SOCK_STREAM, named("stale")));
    fork_point();
    CHECK(same(own_address(moved), named("/home/user/old/socket")) && access("old", F_OK) < 0);
    check_serves(moved, named("new/socket"));
    check_serves(successor, named("shared"));
    check_talk(early_client, accepted(replaced));
    CHECK(same(own_address(replaced), named("shared")) && !events_of(replaced));
    check_serves(relinked, named("final"));
    CHECK(access("draft", F_OK) < 0);
    CHECK(!connects(socket(AF_UNIX, SOCK_STREAM, 0), named("stale")) && errno == ECONNREFUSED);
}

static void as_root_socket_files_keep_owners_modes_and_times(void)
{
    CHECK(mkdir("run", 0755) == 0);
    listening(bound(SOCK_STREAM, named("/home/user/run/direct")), 1);
    listening(bound(SOCK_STREAM, named("run/indirect")), 1);
    const char *paths[] = {"run/direct", "run/indirect", "run"};
    for (size_t i = 0; i < COUNT(paths); i++)
        CHECK(chown(paths[i], 12, 34) == 0 && chmod(paths[i], 0751) == 0 &&
              utimensat(AT_FDCWD, paths[i], (struct timespec[]){{5, 0}, {6, 0}}, 0) == 0);
    fork_point();
    for (size_t i = 0; i < COUNT(paths); i++) {
        struct stat status;
        CHECK(stat(paths[i], &status) == 0 && status.st_uid == 12 && status.st_gid == 34);
        CHECK((status.st_mode & ALLPERMS) == 0751 && status.st_mtime == 6);
    }
}

static void connections_keep_names_and_data_with_or_without_their_listener(void)
{
    const char *names[] = {"kept", "@kept", "closed", "@closed"};
    const char *client_names[] = {"client", "@client", "other", "@other"};
    int clients[4][3], servers[4][3];
    for (size_t i = 0; i < COUNT(names); i++) {
        int listener = listening(bound(SOCK_STREAM, named(names[i])), 4);
        for (int j = 0; j < 3; j++) {
            clients[i][j] = j ? socket(AF_UNIX, SOCK_STREAM, 0) : bound(SOCK_STREAM, named(client_names[i]));
            CHECK(connects(clients[i][j], named(names[i])));
            servers[i][j] = accepted(listener);
            put(clients[i][j], "question");
            put(servers[i][j], "answer");
        }
        if (i >= 2)
            close(listener);
    }
    fork_point();
    for (size_t i = 0; i < COUNT(names); i++)
        for (int j = 0; j < 3; j++) {
            CHECK(same(own_address(servers[i][j]), named(names[i])));
            CHECK(same(peer_address(clients[i][j]), named(names[i])));
            CHECK(same(peer_address(servers[i][j]), j ? UNNAMED : named(client_names[i])));
            CHECK(gives(servers[i][j], "question") && gives(clients[i][j], "answer"));
            check_talk(clients[i][j], servers[i][j]);
        }
}

static void connections_outlive_their_other_end(void)
{
    int listener = listening(bound(SOCK_SEQPACKET, named("server")), 4);
    int client = connected(SOCK_SEQPACKET, named("server")), gone = accepted(listener);
    put(gone, "last");
    close(gone);
    gone = connected(SOCK_SEQPACKET, named("server"));
    int server = accepted(listener);
    put(server, "never read");
    close(gone);
    fork_point();
    CHECK(same(peer_address(client), named("server")) && gives(client, "last") && gives(client, ""));
    CHECK(send(client, "x", 1, MSG_NOSIGNAL) < 0 && errno == EPIPE);
    CHECK(same(own_address(server), named("server")) && fails_with(server, ECONNRESET) && gives(server, ""));
    CHECK(!events_of(listener));
}

static void clients_wait_in_order_and_the_backlog_stays(void)
{
    int listener = listening(bound(SOCK_STREAM, named("server")), 2), clients[3];
    for (int i = 2; i >= 0; i--)
        clients[i] = socket(AF_UNIX, SOCK_STREAM, 0);
    for (int i = 0; i < 3; i++)
        CHECK(connects(clients[i], named("server")));
    fork_point();
    CHECK(!connects(socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0), named("server")) && errno == EAGAIN);
    for (int i = 0; i < 3; i++)
        check_talk(clients[i], accepted(listener));
    CHECK(!events_of(listener));
}

static void become(uid_t uid, gid_t gid, gid_t group)
{
    CHECK(seteuid(0) == 0 && setgroups(1, &group) == 0 && setegid(gid) == 0 && seteuid(uid) == 0);
}

static bool peer_is(int fd, uid_t uid, gid_t gid, gid_t group)
{
    struct ucred peer;
    gid_t found;
    return getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &peer, &(socklen_t){sizeof peer}) == 0 &&
           getsockopt(fd, SOL_SOCKET, SO_PEERGROUPS, &found, &(socklen_t){sizeof found}) == 0 &&
           peer.uid == uid && peer.gid == gid && found == group;
}

static void as_root_peers_keep_their_credentials(void)
{
    umask(0);
    become(11, 12, 13);
    int listener = listening(bound(SOCK_STREAM, named("/tmp/server")), 4), pair[2];
    become(21, 22, 23);
    int client = connected(SOCK_STREAM, named("/tmp/server")), server = accepted(listener);
    become(31, 32, 33);
    CHECK(socketpair(AF_UNIX, SOCK_STREAM, 0, pair) == 0);
    int waiting = connected(SOCK_STREAM, named("/tmp/server"));
    become(0, 0, 0);
    fork_point();
    CHECK(peer_is(client, 11, 12, 13) && peer_is(server, 21, 22, 23));
    CHECK(peer_is(pair[0], 31, 32, 33) && peer_is(pair[1], 31, 32, 33));
    struct ucred peer;
    CHECK(getsockopt(accepted(listener), SOL_SOCKET, SO_PEERCRED, &peer, &(socklen_t){sizeof peer}) == 0);
    CHECK(peer.uid == 31 && peer.gid == 32 && peer_is(waiting, 11, 12, 13));
    CHECK(peer_is(connected(SOCK_STREAM, named("/tmp/server")), 11, 12, 13));
}

static void datagrams_keep_their_senders(void)
{
    int server = bound(SOCK_DGRAM, named("log")), known = bound(SOCK_DGRAM, named("@known"));
    int gone = bound(SOCK_DGRAM, named("gone")), anonymous = connected(SOCK_DGRAM, named("log"));
    send_to(known, named("log"), "");
    send_to(gone, named("log"), "two");
    put(anonymous, "three");
    send_to(known, named("log"), "four");
    CHECK(close(gone) == 0 && unlink("gone") == 0);
    fork_point();
    CHECK(gives_from(server, "", named("@known")) && gives_from(server, "two", named("gone")));
    CHECK(gives_from(server, "three", (struct address){0}) && gives_from(server, "four", named("@known")));
    CHECK(fails_with(server, EAGAIN) && access("gone", F_OK) < 0);
    put(anonymous, "five");
    CHECK(gives(server, "five"));
}

static void datagram_sockets_stay_connected(void)
{
    int one = bound(SOCK_DGRAM, named("one")), other = bound(SOCK_DGRAM, named("@other"));
    CHECK(connects(one, named("@other")) && connects(other, named("one")));
    /* More than a socket takes from anyone but its peer. */
    for (int i = 0; i < 30; i++) {
        put(one, "there");
        put(other, "back");
    }
    int gone = bound(SOCK_DGRAM, named("gone")), orphan = connected(SOCK_DGRAM, named("gone"));
    close(gone);
    fork_point();
    for (int i = 0; i < 30; i++)
        CHECK(gives(other, "there") && gives(one, "back"));
    check_talk(one, other);
    CHECK(write(orphan, "x", 1) < 0 && errno == ECONNREFUSED);
}

static void full_buffers_and_peek_offsets_stay(void)
{
    int stream[2], peeked[2], large[2];
    CHECK(socketpair(AF_UNIX, SOCK_STREAM, 0, stream) == 0 && socketpair(AF_UNIX, SOCK_DGRAM, 0, large) == 0);
    CHECK(socketpair(AF_UNIX, SOCK_STREAM, 0, peeked) == 0);
    int usual = option(stream[0], SOL_SOCKET, SO_SNDBUF);
    uint64_t size = fill(stream[0]);
    put(with_option(peeked[0], SOL_SOCKET, SO_SNDBUF, 8192), "abcdef");
    char bytes[100000];
    CHECK(recv(with_option(peeked[1], SOL_SOCKET, SO_PEEK_OFF, 0), bytes, 2, MSG_PEEK) == 2);
    CHECK(write(large[0], memset(bytes, 'L', sizeof bytes), sizeof bytes) == sizeof bytes);
    fork_point();
    CHECK(option(stream[0], SOL_SOCKET, SO_SNDBUF) == usual &&
          option(peeked[0], SOL_SOCKET, SO_SNDBUF) == 16384);
    CHECK(close(stream[0]) == 0 && read_to_end(stream[1]) == size);
    CHECK(recv(peeked[1], bytes, 1, MSG_PEEK) == 1 && bytes[0] == 'c' && gives(peeked[1], "abcdef"));
    CHECK(read(large[1], bytes, sizeof bytes) == sizeof bytes && is_filled(bytes, sizeof bytes, 'L'));
    CHECK(fails_with(large[1], EAGAIN));
}

SCENARIOS(SCENARIO(unbound_and_bound_sockets_can_still_be_used), SCENARIO(listeners_keep_every_kind_of_name),
          SCENARIO(listeners_follow_their_files), SCENARIO(as_root_socket_files_keep_owners_modes_and_times),
          SCENARIO(connections_keep_names_and_data_with_or_without_their_listener),
          SCENARIO(connections_outlive_their_other_end),
          SCENARIO(clients_wait_in_order_and_the_backlog_stays),
          SCENARIO(as_root_peers_keep_their_credentials), SCENARIO(datagrams_keep_their_senders),
          SCENARIO(datagram_sockets_stay_connected), SCENARIO(full_buffers_and_peek_offsets_stay))
