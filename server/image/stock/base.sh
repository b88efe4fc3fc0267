# shellcheck shell=sh
# The image of the templates base and python, and the bottom of the others.

# The manual's empty folders stay, because Java and PostgreSQL fail to install without them. A sandbox is
# disposable, so pip may install outside a virtual environment.
cat >/etc/dpkg/dpkg.cfg.d/coppice <<'END'
path-exclude=/usr/lib/python3*/EXTERNALLY-MANAGED
path-exclude=/usr/share/doc/*
path-include=/usr/share/doc/*/copyright
path-exclude=/usr/share/info/*
path-exclude=/usr/share/locale/*
path-exclude=/usr/share/man/*
path-include=/usr/share/man/man[1-8]
END
find /usr/share/doc /usr/share/info /usr/share/locale /usr/share/man ! -type d ! -name copyright -delete

# pip refuses to upgrade a package that has no list of its files, as Debian's have not. Given an empty list, it
# leaves them alone and installs in front of them.
mkdir -p /usr/lib/coppice
cat >/usr/lib/coppice/let-pip-upgrade <<'END'
for folder in /usr/lib/python3/dist-packages/*.dist-info; do
    if [ -e "$folder/METADATA" ]; then : >"$folder/RECORD"; else rm -rf "$folder"; fi
done
END
echo 'DPkg::Post-Invoke { "sh /usr/lib/coppice/let-pip-upgrade"; };' >/etc/apt/apt.conf.d/90coppice-pip

# Debian's numpy starts no threads, which every child of the python template would have to restore.
apt_install bash bubblewrap ca-certificates curl file g++ gcc git iputils-ping jq less libc6-dev libcap2-bin make \
    openssh-client patch procps python-is-python3 python3 python3-dev python3-numpy python3-venv sudo uidmap unzip \
    wget xz-utils zip

PYTHONPATH=$(echo /usr/share/python-wheels/pip-*.whl) pip_install pip.lock --ignore-installed
printf '%s\n' '[global]' 'disable-pip-version-check = true' 'root-user-action = ignore' >/etc/pip.conf

# Debian's Node is past its support, so it comes from conda-forge.
pip_install rattler.lock --target /tmp/rattler
echo "installing Node"
PYTHONPATH=/tmp/rattler python3 conda_install.py node.lock /opt/node
rm -rf /opt/node/share /opt/node/include/unicode
ln -s /opt/node/bin/node /usr/local/bin/node
# npm installs into /usr/local, where it can upgrade itself and where `require` looks last.
printf '%s\n' prefix=/usr/local update-notifier=false >/opt/node/etc/npmrc
mv /opt/node/lib/node_modules /usr/local/lib
ln -s /usr/local/lib/node_modules /opt/node/lib/node
(cd /opt/node/bin && mv corepack npm npx /usr/local/bin)

# A running Python and a login shell only notice `pip install --user` if its folders were there from the start.
for home in /etc/skel /root; do
    mkdir -p $home/.local/bin "$(HOME=$home python3 -m site --user-site)"
done
cp /etc/skel/.profile /root
useradd --uid 1000 --user-group --groups sudo --create-home --shell /bin/bash user
echo 'user ALL=(ALL:ALL) NOPASSWD: ALL' >/etc/sudoers.d/user
chmod 0440 /etc/sudoers.d/user
mkdir -m 777 /code

# useradd's own choice lies beyond a sandbox's 65,536 IDs.
echo 'user:1001:64535' | tee /etc/subuid >/etc/subgid

# The engine gives each sandbox its ID as the domain name, so the link is right in every fork.
mkdir -p /run/coppice
ln -s /proc/sys/kernel/domainname /run/coppice/sandbox-id
