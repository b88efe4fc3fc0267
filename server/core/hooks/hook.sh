#!/bin/sh
# Makes the cryptographic generators of the runtimes that are installed ask the kernel each time, since a fork
# copies whatever they keep. Runs as root in a template's builder, with its own text, the provider as a format
# for printf and Node's preload; and again, with no arguments, whenever apt has installed something.
set -eu
PATH=$PATH:/usr/local/bin:/usr/bin:/bin
home=/usr/lib/coppice
note='# Coppice: random bytes come from the kernel, so that forks of a sandbox share none.'

# FILE PATTERN
has_line() {
    [ -f "$1" ] || return 1
    while read -r line; do
        # shellcheck disable=SC2254 # it is a pattern
        case $line in $2) return 0 ;; esac
    done <"$1"
    return 1
}

if [ $# != 0 ] && [ ! -e $home/hook-generators ]; then
    mkdir -p $home
    printf %s "$1" >$home/hook-generators
    # shellcheck disable=SC2059 # its escapes are the bytes
    printf "$2" >$home/openssl-random.so
    printf %s "$3" >$home/node.cjs
    if [ -d /etc/apt/apt.conf.d ]; then
        echo "DPkg::Post-Invoke { \"if [ -e $home/hook-generators ]; then sh $home/hook-generators; fi\"; };" \
            >/etc/apt/apt.conf.d/90coppice-generators
    fi
fi

# Only OpenSSL 3 ships a file with this section. Programs that bring version 1.1 read it too, and would fail on
# providers. They ignore the pragma and so expand the variable, which leads them to settings of their own.
# shellcheck disable=SC2016
for file in /etc/ssl/openssl.cnf /etc/pki/tls/openssl.cnf; do
    if has_line $file 'openssl_conf = openssl_init' && ! has_line $file '# Coppice:*'; then
        printf '%s\n' 'openssl_conf = coppice_none' '[coppice_none]' >$home/openssl-1
        printf '%s\n' '.pragma = dollarid:off' 'nodejs_conf = coppice_node' \
            '[coppice_node]' 'providers = provider_sect' 'random = coppice_random' \
            '[openssl_init]' 'providers = provider_sect' 'random = coppice_random' \
            '[provider_sect]' 'default = default_sect' 'coppice = coppice_provider' \
            '[default_sect]' 'activate = 1' \
            '[coppice_provider]' "module = $home/openssl-random.so" 'activate = 1' \
            '[coppice_random]' 'random = GETRANDOM' >$home/'openssl-$coppice_version'
        printf '%s\n' '' "$note" '[default]' '.pragma = dollarid:on' 'coppice_version = 1' \
            ".include = $home/"'openssl-$coppice_version' >>$file
        ln -sf $file $home/openssl.cnf
    fi
done

# The default generator reads ahead. A source under another name makes it DRBG, which can reseed at each use.
for file in /etc/java*/security/java.security /usr/lib/jvm/*/conf/security/java.security \
    /opt/java/*/conf/security/java.security "${JAVA_HOME:-}/conf/security/java.security"; do
    if has_line "$file" 'securerandom.drbg.config=*' && ! has_line "$file" '# Coppice:*'; then
        printf '%s\n' '' "$note" \
            securerandom.source=file:/dev/./urandom securerandom.drbg.config=pr_and_reseed \
            securerandom.strongAlgorithms=DRBG:SUN >>"$file"
    fi
done

# Packages give ping a capability that a sandbox lacks, with which it cannot start. It needs none.
if [ -e /bin/ping ]; then
    PATH=$PATH:/usr/sbin:/sbin setcap -r /bin/ping 2>/dev/null || true
fi

# tempfile reseeds when the PID changes, which it does not in a fork. Virtual environments share this file.
for python in /usr/bin/python3 /usr/local/bin/python3 "$(command -v python3 || true)"; do
    case " ${done:-} " in *" $python "*) continue ;; esac
    done="${done:-} $python"
    [ -x "$python" ] || continue
    "$python" -I -S -c '
import os
path = os.path.join(os.path.dirname(os.__file__), "tempfile.py")
with open(path, "rb") as file:
    text = file.read()
if b"import Random as _Random" in text:
    with open(path, "wb") as file:
        file.write(text.replace(b"import Random as _Random", b"import SystemRandom as _Random"))
    import tempfile  # which compiles it
' || echo "coppice: the tempfile module of $python was left as it is" >&2
done
