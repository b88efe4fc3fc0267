# shellcheck shell=sh
# What the operator adds with --packages.

# shellcheck disable=SC2046 # one argument for each
apt_install $(cat packages.txt)
