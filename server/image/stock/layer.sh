#!/bin/sh
# Runs the script $1 inside the tree, with the functions below, and then tidies up.
set -eu
cd /tmp/recipe
export HOME=/root PATH="/usr/local/bin:$PATH" DEBIAN_FRONTEND=noninteractive APT_CONFIG=/tmp/host/apt.conf \
    SSL_CERT_FILE=/tmp/host/certificates.pem PIP_CERT=/tmp/host/certificates.pem PIP_NO_CACHE_DIR=1 \
    PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_ROOT_USER_ACTION=ignore PIP_PROGRESS_BAR=off PIP_TIMEOUT=120
cat >>$APT_CONFIG <<'END'
Dir::Etc::netrcparts "/tmp/host/netrc.d";
Acquire::https::CAInfo "/tmp/host/certificates.pem";
Acquire::Languages "none";
APT::Sandbox::User "root";
DPkg::Options:: "--force-unsafe-io";
DPkg::Use-Pty "false";
END

# PACKAGE...
apt_install() {
    echo "installing Debian's packages: $*"
    apt-get -qq --error-on=any update
    apt-get -qq install --no-install-recommends "$@" >/tmp/apt.log 2>&1 || {
        tail -n 30 /tmp/apt.log
        return 1
    }
}

# LOCK [OPTION...]. Only wheels, so that no package's code runs to install it.
pip_install() {
    echo "installing the Python packages of $1"
    python3 -m pip install --quiet --only-binary :all: --no-deps --require-hashes --requirement "$@"
}

# No package may start its daemon here.
printf '#!/bin/sh\nexit 101\n' >/usr/sbin/policy-rc.d
chmod 755 /usr/sbin/policy-rc.d

# shellcheck disable=SC1090 # each is checked by itself
. "./$1"

rm -rf /usr/sbin/policy-rc.d /etc/machine-id /var/lib/dbus/machine-id /var/lib/apt/lists/* /var/cache/apt/*.bin
apt-get clean
find /var/log -type f -delete
# As on E2B, any user may install programs.
chmod -R a+rwX /usr/local
