#!/bin/sh
# Runs inside a builder, as `steps.sh FUNCTION ARGUMENT...`. Any image will do that has a POSIX shell and mkdir,
# chown, chmod, ln, cp, rm, sleep and tar. An answer is a row of texts on stdout, each ended by a NUL.

fail() {
    printf '%s\n' "$*" >&2
    exit 1
}

# Sets name, uid, gid and home from the line of /etc/passwd that has this name or number.
find_user() {
    while IFS=: read -r name _ uid gid _ home _ || [ -n "$name" ]; do
        if [ "$name" = "$1" ] || [ "$uid" = "$1" ]; then return 0; fi
    done </etc/passwd
    return 1
}

# Sets group_id, given a name or a number.
find_group() {
    [ -e /etc/group ] || return 1
    while IFS=: read -r group _ group_id _ || [ -n "$group" ]; do
        if [ "$group" = "$1" ] || [ "$group_id" = "$1" ]; then return 0; fi
    done </etc/group
    return 1
}

is_number() {
    case $1 in '' | *[!0-9]*) return 1 ;; esac
}

# FILE LINE. The file may lack its last newline.
append() {
    unfinished=''
    if [ -e "$1" ]; then while read -r unfinished; do :; done <"$1"; fi
    printf '%b%s\n' "${unfinished:+\\n}" "$2" >>"$1"
}

# find_user must have run.
let_sudo() {
    mkdir -p /etc/sudoers.d
    printf '%s ALL=(ALL:ALL) NOPASSWD: ALL\n' "$name" >"/etc/sudoers.d/coppice-$uid"
    chmod 0440 "/etc/sudoers.d/coppice-$uid"
}

# A name or a number. Leaves the variables of find_user set.
ensure_user() {
    if find_user "$1"; then return 0; fi
    case $1 in '' | -* | .* | *[!A-Za-z0-9_.-]*) fail "'$1' cannot name a user" ;; esac
    new_name=$1 new_id=1000
    if is_number "$1"; then
        new_name=user$1 new_id=$1
    else
        while find_user "$new_id" || find_group "$new_id"; do new_id=$((new_id + 1)); done
    fi
    find_group "$new_name" || find_group "$new_id" || {
        append /etc/group "$new_name:x:$new_id:"
        group_id=$new_id
    }
    append /etc/passwd "$new_name:x:$new_id:$group_id::/home/$new_name:/bin/bash"
    if [ -e /etc/shadow ]; then append /etc/shadow "$new_name:*:20000:0:99999:7:::"; fi
    mkdir -p "/home/$new_name"
    if [ -d /etc/skel ]; then cp -R /etc/skel/. "/home/$new_name"; fi
    chown -Rh "$new_id:$group_id" "/home/$new_name"
    find_user "$new_name"
    let_sudo
}

# A name or a number; find_user must have run. The user gets a second name, which has that group and no other.
ensure_group() {
    if is_number "$1"; then group_id=$1; else find_group "$1" || fail "unknown group '$1'"; fi
    [ "$group_id" != "$gid" ] || return 0
    line="${name}_$group_id:x:$uid:$group_id::$home:/bin/bash"
    find_user "${line%%:*}" || append /etc/passwd "$line"
    find_user "${line%%:*}"
}

# PATH OWNER. Only the folders that it creates get the owner.
make_folder() {
    if [ -z "$1" ] || [ -d "$1" ]; then return 0; fi
    make_folder "${1%/*}" "$2"
    if [ -d "$1" ]; then return 0; fi
    mkdir "$1"
    chown "$2" "$1"
}

# WORKDIR PATH. Sets path; find_user must have run.
make_absolute() {
    case $2 in
    /*) path=$2 ;;
    \~ | \~/*) path=$home${2#?} ;;
    *) path=${1:-$home}/$2 ;;
    esac
}

# The SDKs run commands in login shells, and /etc/profile replaces PATH.
keep_path() {
    mkdir -p /etc/profile.d
    printf '%s\n' "$1" >/etc/profile.d/coppice.path
    echo 'read -r PATH </etc/profile.d/coppice.path' >/etc/profile.d/00-coppice.sh
}

# The image's own lists of packages stay as they are.
install_sudo() {
    if command -v apt-get >/dev/null; then
        mkdir -p /tmp/coppice-sudo/partial
        set -- -qq -o Dir::State::Lists=/tmp/coppice-sudo -o Dir::Cache=/tmp/coppice-sudo -o Dir::Cache::Archives=. \
            -o Acquire::Retries=0
        apt-get "$@" update && DEBIAN_FRONTEND=noninteractive apt-get "$@" install --no-install-recommends sudo
    elif command -v apk >/dev/null; then
        apk add --no-cache sudo
    else
        dnf -y --setopt=cachedir=/tmp/coppice-sudo install sudo
    fi
}

# [PATH]. Gives an image what the SDKs expect of it.
provision() {
    mkdir -p /tmp /root /run/coppice
    chmod 1777 /tmp
    ln -sf /proc/sys/kernel/domainname /run/coppice/sandbox-id
    rm -f /etc/hostname /etc/hosts
    echo coppice >/etc/hostname
    printf '127.0.0.1\tlocalhost\n127.0.1.1\tcoppice\n::1\tlocalhost ip6-localhost ip6-loopback\n' >/etc/hosts
    # The SDKs ask for /bin/bash by name.
    if [ ! -e /bin/bash ]; then
        # shellcheck disable=SC2016 # the new script expands it
        printf '#!/bin/sh\nexec %s "$@"\n' "$(command -v bash || echo /bin/sh)" >/bin/bash
        chmod 755 /bin/bash
    fi
    if ! command -v sudo >/dev/null; then
        install_sudo >/dev/null 2>&1 </dev/null || echo "The image lacks sudo, and it could not be installed" >&2
        rm -rf /tmp/coppice-sudo
    fi
    ensure_user user
    let_sudo
    if [ -n "${1:-}" ]; then keep_path "$1"; fi
}

# What E2B does after a template's last step.
finish() {
    ensure_user user
    mkdir -p /code /usr/local /home/user
    chown -Rh "$uid:$gid" /home/user
    chmod -R a+rwX /code /usr/local
}

# USER WORKDIR NEW_USER NEW_WORKDIR, of which all but the first may be empty. Answers with the two that now hold.
set_defaults() {
    if [ -n "$3" ]; then ensure_user "${3%%:*}"; else find_user "$1" || fail "unknown user '$1'"; fi
    case $3 in *:*) ensure_group "${3#*:}" ;; esac
    path=$2
    if [ -n "$4" ]; then
        make_absolute "$2" "$4"
        make_folder "$path" "$uid:$gid"
        cd "$path"
        path=$PWD
    fi
    printf '%s\0' "$name" "$path"
}

# USER WORKDIR DESTINATION OWNER. Answers with the owner's IDs and the path, which for a folder ends in a slash.
locate() {
    find_user "$1" || fail "unknown user '$1'"
    make_absolute "$2" "$3"
    case $path in */. | */..) path=$path/ ;; esac
    if [ -d "$path" ]; then path=$path/; fi
    owner=${4%%:*}
    if [ -n "$owner" ] && ! find_user "$owner"; then
        is_number "$owner" || fail "unknown user '$owner'"
        uid=$owner gid=$owner
    fi
    case $4 in *:*)
        gid=${4#*:}
        is_number "$gid" || { find_group "$gid" && gid=$group_id; } || fail "unknown group '$gid'"
        ;;
    esac
    printf '%s\0' "$uid" "$gid" "$path"
}

# FOLDER OWNER, with a tar on stdin. GNU tar would otherwise replace a link such as /bin with a folder.
unpack() {
    make_folder "$1" "$2"
    case $(tar --version 2>/dev/null </dev/null) in
    *GNU*) exec tar -x -p -f - -C "$1" --keep-directory-symlink --warning=no-timestamp ;;
    *) exec tar -x -p -f - -C "$1" ;;
    esac
}

# PATH OWNER MODE CONTENTS
write_text() {
    make_folder "${1%/*}" "$2"
    printf %s "$4" >"$1"
    chown "$2" "$1"
    chmod "$3" "$1"
}

# PATTERN. Writes a tar of the files that it names and of the contents of the folders, or of the one file alone.
pack() {
    IFS='' pattern=/${1#/} gathered=/.coppice-pack
    set --
    for match in $pattern; do
        if [ -e "$match" ]; then set -- "$@" "$match"; fi
    done
    case $pattern in *[*?[]*) ;; *) [ $# = 1 ] || fail "no file matches it" ;; esac
    if [ $# = 1 ] && [ -d "$1" ]; then exec tar -c -f - -C "$1" .; fi
    if [ $# = 1 ]; then exec tar -c -h -f - -C "${1%/*}/" "./${1##*/}"; fi
    mkdir "$gathered"
    for match; do
        if [ -d "$match" ]; then cp -a "$match/." "$gathered"; else cp -pL "$match" "$gathered"; fi
    done
    exec tar -c -f - -C "$gathered" .
}

# INTERPRETER_PID. Waits 20 seconds, or until all that the start command started has ended.
await_start() {
    for _ in 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17 18 19 20; do
        sleep 1
        runs=''
        for process in /proc/[0-9]*; do
            case ${process#/proc/} in 1 | "$$" | "$1") ;; *) runs=yes ;; esac
        done
        [ -n "$runs" ] || return 0
    done
}

# Stands in for ss, which the SDKs' waitForPort runs: lists the listening ports, or only the last argument's.
# shellcheck disable=SC2016 # the ready command's shell expands it
ss_fallback='command -v ss >/dev/null || ss() {
    for wanted; do :; done
    for table in tcp tcp6 udp udp6; do
        [ -e /proc/net/$table ] || continue
        while read -r _ address _ state _; do
            case $table$state in tcp*0A | udp*07) port=:$((0x${address#*:})) ;; *) continue ;; esac
            case $wanted in $port | [!:]* | "") echo "$table LISTEN *$port " ;; esac
        done </proc/net/$table
    done
}
'

# The first three see the template's variables untouched.
case $1 in
expand) eval "printf '%s\\0' $2" ;;
run)
    /bin/bash -l -c "$2"
    set -- $?
    # What it left in the background would keep its output, and so the step, open.
    kill -9 -1 2>/dev/null
    exit "$1"
    ;;
await_ready)
    until /bin/bash -l -c "$ss_fallback$2"; do
        PATH=$PATH:/usr/bin:/bin sleep 0.1 2>/dev/null || PATH=$PATH:/usr/bin:/bin sleep 1
    done
    ;;
*)
    set -eu
    PATH=/usr/sbin:/usr/bin:/sbin:/bin:$PATH
    "$@"
    ;;
esac
