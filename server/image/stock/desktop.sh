# shellcheck shell=sh
# The image of the desktop template: what the e2b-desktop SDKs run, and a few programs to work with.

# Naming dbus-x11 keeps apt from choosing systemd as the session's bus.
apt_install dbus-x11 libgtk-3-bin net-tools scrot x11-utils x11-xserver-utils x11vnc xclip xdg-utils xdotool xvfb \
    librsvg2-common tango-icon-theme xfce4-appfinder xfce4-panel xfce4-session xfce4-settings xfdesktop4 xfwm4 \
    firefox-esr mousepad ristretto thunar xfce4-terminal \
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
exec /usr/bin/startxfce4 "$@"
END

# Without -noreset the server starts over when its last client leaves, and drops one that is just connecting.
write /usr/local/bin/Xvfb 755 <<'END'
#!/bin/sh
exec /usr/bin/Xvfb "$@" -noreset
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

write /etc/xdg/mimeapps.list <<'END'
[Default Applications]
text/plain=org.xfce.mousepad.desktop
text/html=firefox-esr.desktop
application/pdf=firefox-esr.desktop
image/jpeg=org.xfce.ristretto.desktop
image/png=org.xfce.ristretto.desktop
inode/directory=thunar.desktop
END
# Programs written for E2B launch the browser by this name too.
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
