# shellcheck shell=sh
# The image of the desktop template: what the e2b-desktop SDKs run, and a few programs to work with.

# Naming dbus-x11 keeps apt from choosing systemd as the session's bus.
apt_install dbus-x11 libgtk-3-bin net-tools scrot x11-utils x11-xserver-utils x11vnc xclip xdg-utils xdotool xvfb \
    librsvg2-common tango-icon-theme xfce4-appfinder xfce4-panel xfce4-session xfce4-settings xfdesktop4 xfwm4 \
    firefox-esr mousepad thunar xfce4-terminal \
    fonts-dejavu-core fonts-liberation fonts-noto-color-emoji fonts-wqy-microhei

# PATH [MODE], from standard input.
write() {
    mkdir -p "${1%/*}"
    cat >"$1"
    chmod "${2:-644}" "$1"
}

# Unpacked, not installed: the stream uses none of their dependencies, which include a second Node.
mkdir /tmp/stream
(cd /tmp/stream && apt-get -qq download novnc python3-websockify && for deb in *.deb; do dpkg -x "$deb" .; done)
mv /tmp/stream/usr/share/novnc /opt/noVNC
ln -s vnc.html /opt/noVNC/index.html
mkdir /opt/noVNC/utils/websockify
mv /tmp/stream/usr/lib/python3/dist-packages/websockify /opt/noVNC/utils/websockify
(cd /tmp/stream && cp --parents usr/share/doc/*/copyright /)
write /opt/noVNC/utils/websockify/run 755 <<'END'
#!/bin/sh
PYTHONPATH=${0%/*} exec /usr/bin/python3 -m websockify "$@"
END
python3 -m compileall -q /opt/noVNC/utils/websockify

# The SDKs' commands do not descend from the session, so they must find its bus and its kind by themselves.
# xdotool types nothing but ASCII without a UTF-8 locale.
write /etc/profile.d/desktop.sh <<'END'
export LANG="${LANG:-C.UTF-8}" XDG_CURRENT_DESKTOP="${XDG_CURRENT_DESKTOP:-XFCE}" NO_AT_BRIDGE="${NO_AT_BRIDGE:-1}"
export DBUS_SESSION_BUS_ADDRESS="${DBUS_SESSION_BUS_ADDRESS:-unix:path=/tmp/.session-bus-${UID:-$(id -u)}}"
END
write /usr/local/bin/startxfce4 755 <<'END'
#!/bin/sh
. /etc/profile.d/desktop.sh
dbus-send --session --dest=org.freedesktop.DBus / org.freedesktop.DBus.Peer.Ping 2>/dev/null ||
    dbus-daemon --session --address="$DBUS_SESSION_BUS_ADDRESS" --fork
# Xfce would draw text at 96 dots an inch, whatever Xvfb was given.
xfconf-query -c xsettings -p /Xft/DPI -s "$(xdpyinfo | sed -n 's/^ *resolution: *\([0-9]*\)x.*/\1/p')"
exec /usr/bin/startxfce4 "$@"
END

# Without -noreset the server starts over when its last client leaves, and drops one that is just connecting.
# Its screen saver would blank screenshots after ten minutes.
write /usr/local/bin/Xvfb 755 <<'END'
#!/bin/sh
exec /usr/bin/Xvfb -noreset -s 0 "$@"
END

# The SDKs give this command a minute, and its timeout would end a program that still held its output.
write /usr/local/bin/xdg-open 755 <<'END'
#!/bin/sh
exec /usr/bin/xdg-open "$@" >>"$HOME/.xsession-errors" 2>&1
END

# This is how the SDKs stop a stream. x11vnc's handler for SIGTERM deadlocks if it interrupts a call to the
# X server, and a new stream is refused until the old one has gone.
write /usr/local/bin/pkill 755 <<'END'
#!/bin/sh
[ "$*" = x11vnc ] || exec /usr/bin/pkill "$@"
/usr/bin/pkill -INT x11vnc || exit
timeout 10 pidwait x11vnc || /usr/bin/pkill -KILL x11vnc || true
END

write /usr/local/bin/xdotool 755 <<'END'
#!/bin/sh
[ "$# $1 $2 $4" != "5 type --delay --" ] || exec /usr/bin/python3 -IS /usr/lib/coppice/type-text "$3" "$5"
exec /usr/bin/xdotool "$@"
END
write /usr/lib/coppice/type-text <<'END'
"""DELAY_MS TEXT: the SDKs' `write`.

xdotool binds a character that the keyboard lacks only while its key is down, so a busy program misses it. It also
drops newlines and types accented capitals in lower case. Here such characters take turns on the spare keys, and stay.
"""
import os, re, subprocess, sys

def run(*command):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout

def spare_keys():
    """Those with no symbol, or with one character twice, as bound below. The first is left to xdotool."""
    spare = r"(?m)^ *(\d+)\s*$|^ *(\d+)\s+(0x00[a-f].|0x1[01].{5}) \S+\s+\3 "
    return [empty or bound for empty, bound, _ in re.findall(spare, run("xmodmap", "-pk"))][1:]

def take_turn():
    with open(f"/tmp/.typed-{os.getuid()}", "ab", buffering=0) as count:
        count.write(b".")
        return count.tell()

delay_ms, text = sys.argv[1:]
keys = [] if text.isascii() else spare_keys()
for piece in re.findall("[\0-\x7f]+|.", re.sub("\r?\n", "\r", text)):
    if piece.isascii() or not keys:
        run("/usr/bin/xdotool", "type", "--delay", delay_ms, "--", piece)
    else:
        key, symbol = keys[take_turn() % len(keys)], f"U{ord(piece):04X}"
        run("xmodmap", "-e", f"keycode {key} = {symbol} {symbol}")
        run("/usr/bin/xdotool", "key", "--delay", delay_ms, key)
END

# Compositing costs processor time at each change of the screen, and the key agents would hold nothing.
settings=/etc/xdg/xfce4/xfconf/xfce-perchannel-xml
write $settings/xfwm4.xml <<'END'
<channel name="xfwm4" version="1.0">
  <property name="general" type="empty">
    <property name="use_compositing" type="bool" value="false"/>
  </property>
</channel>
END
sed -i '/^<channel /a\
  <property name="startup" type="empty">\
    <property name="ssh-agent" type="empty"><property name="enabled" type="bool" value="false"/></property>\
    <property name="gpg-agent" type="empty"><property name="enabled" type="bool" value="false"/></property>\
  </property>' $settings/xfce4-session.xml

sed -i 's/^WebBrowser=.*/WebBrowser=firefox/' /etc/xdg/xfce4/helpers.rc
write /etc/xdg/mimeapps.list <<'END'
[Default Applications]
text/plain=org.xfce.mousepad.desktop
text/html=firefox-esr.desktop
application/pdf=firefox-esr.desktop
image/jpeg=firefox-esr.desktop
image/png=firefox-esr.desktop
image/svg+xml=firefox-esr.desktop
image/webp=firefox-esr.desktop
inode/directory=thunar.desktop
END
# The name that most callers of `launch` try.
sed '/^\[Desktop Entry\]/a NoDisplay=true' /usr/share/applications/firefox-esr.desktop |
    write /usr/share/applications/firefox.desktop

# Firefox opens on the page that was asked for, with nothing in front of it.
write /etc/firefox/policies/policies.json <<'END'
{
  "policies": {
    "DisableAppUpdate": true,
    "DisableFirefoxStudies": true,
    "DisableTelemetry": true,
    "DontCheckDefaultBrowser": true,
    "Homepage": {"StartPage": "none"},
    "NewTabPage": false,
    "NoDefaultBookmarks": true,
    "OfferToSaveLogins": false,
    "OverrideFirstRunPage": "",
    "OverridePostUpdatePage": "",
    "SkipTermsOfUse": true,
    "UserMessaging": {
      "ExtensionRecommendations": false,
      "FeatureRecommendations": false,
      "MoreFromMozilla": false,
      "SkipOnboarding": true,
      "UrlbarInterventions": false
    }
  }
}
END
