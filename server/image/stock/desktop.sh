# shellcheck shell=sh
# The image of the desktop template: what the e2b-desktop SDKs run, and a few programs to work with.

apt_install xvfb
