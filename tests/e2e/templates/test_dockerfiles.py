"""What Docker's reference says of each instruction holds in the template."""

import hashlib
import lzma
import subprocess
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

from building import new_name
from command_line import Client
from images import Image, busybox_layer, digest, entry, folder, symlink, tar

BASE = "FROM template:base\nUSER root\nWORKDIR /w\n"
LISTING = "find . ! -type d | LC_ALL=C sort | xargs"


class Built:
    def __init__(self, cli, context, text, *options):
        (context / "Dockerfile").write_text(text, newline="")
        self.cli, self.name = cli, new_name()
        done = cli.run("template", "build", *options, self.name, context)
        self.log = done.stderr.decode()
        assert done.returncode == 0, self.log

    def __call__(self, script):
        return self.cli("run", self.name, "sh", "-ec", script)


@pytest.fixture
def build(registry_server, tmp_path):
    return partial(Built, Client(registry_server), tmp_path)


def write(context, *paths):
    for path in paths:
        (context / path).parent.mkdir(parents=True, exist_ok=True)
        (context / path).write_text(path)


def test_an_arg_lasts_for_the_build_and_yields_to_env(build):
    text = """
ARG BASE=base OUTER=outer HIDDEN=hidden
FROM --platform=$BUILDPLATFORM template:${BASE}
ENV V=kept W=kept
ARG A B=b V W=lost OUTER TOKEN TARGETARCH SEARCH=$PATH:/more
RUN echo "${A-unset} $B $V $W $OUTER ${HIDDEN-unset} ${#TOKEN} $TARGETARCH $https_proxy" >seen
RUN [ $SEARCH = "${SEARCH%:*}:/more" ]
ENV COPIED=$B
"""
    built = build(text, "--build-arg", "TOKEN=s3 '$cret\\", "--build-arg", "https_proxy=proxy")
    assert built("cat seen") == "unset b kept kept outer unset 10 amd64 proxy"
    assert (
        built("env | grep -E '^(A|B|V|W|OUTER|TOKEN|TARGETARCH|COPIED|https_proxy)=' | sort | xargs")
        == "COPIED=b V=kept W=kept"
    )
    assert "cret" not in built.log + built("sudo cat /proc/[0-9]*/environ 2>/dev/null || true")


def test_a_changed_arg_runs_its_step_again(build):
    text = f"{BASE}ARG N\nRUN echo $N >n"
    assert [build(text, "--build-arg", f"N={n}")("cat n") for n in (1, 2)] == ["1", "2"]


def test_words_are_expanded_as_docker_does(build):
    words = {
        "${S:-d}|${E:-d}|${E-d}|${UNSET:-$S}": "a.b.c|d||a.b.c",
        "${S:+y}|${E:+y}|${E+y}|${UNSET:+y}": "y||y|",
        "${S#*.}|${S##*.}|${S%.*}|${S%%.*}|${S/./-}|${S//./-}": "b.c|c|a.b|a|a-b.c|a-b-c",
        """'$S'"$S"\\$S\\ $""": "$Sa.b.c$S $",
        '"`id` $(id) \\" \\n"': '`id` $(id) " \\n',
        "\\\\$HOME|${HOME#/}|$1": "\\/root|root|",
        "$W0": "",
    }
    text = " ".join(f"W{number}={word}" for number, word in enumerate(words))
    built = build(f"{BASE}ARG S=a.b.c E=\nENV {text}\nENV OLD two  'spaces'")
    names = " ".join(f"W{number}" for number in range(len(words)))
    assert built(f"printenv {names} OLD").split("\n") == [*words.values(), "two  spaces"]


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_heredocs(build, newline):
    text = f"""{BASE}ARG WHO=you
RUN cat <<EOF >a.py && cat << 'TWO' >b
from os import sep

# $WHO \\
too
EOF
$WHO
TWO
RUN <<EOF
echo $((1 << 2)) >c
cat <<<here >>c
EOF
RUN <<-"EOF"
\t#!/usr/bin/env python3
\topen('d', 'w').write('$WHO\\n')
\tEOF
COPY --chmod=750 --chown=user <<EOF <<'two' new/
"$WHO" '$HOME' \\$WHO \\n
EOF
$WHO
two
COPY <<EOF e
EOF
"""
    built = build(text.replace("\n", newline))
    assert (
        built("cat a.py b c d new/EOF new/two e")
        == "from os import sep\n\n# you too\n$WHO\n4\nhere\n$WHO\n\"you\" '/root' $WHO \\n\n$WHO"
    )
    assert built("stat -c '%a %U' new/two e") == "750 user\n644 root"


def test_a_symbolic_mode_does_what_chmod_does(build, tmp_path):
    write(tmp_path, "tree/plain", "tree/folder/program")
    for path, mode in ("plain", 0o640), ("folder/program", 0o710), ("folder", 0o700):
        (tmp_path / "tree" / path).chmod(mode)
    modes = ["+x", "u=rwX,go=rX", "a-x,a+X", "g=u-w,o=g", "ug+s,+t", "go=", "=r"]
    copies = [f"COPY --chmod={mode} tree ours{number}" for number, mode in enumerate(modes)]
    built = build(BASE + "\n".join([*copies, "COPY tree tree", "COPY --chmod=g+w,o= <<EOF text\nEOF\n"]))

    listing = "stat -c %a plain folder folder/program"
    for number, mode in enumerate(modes):
        expected = built(f"cd tree; umask 0; chmod -R {mode} .; {listing}")
        assert built(f"cd ours{number}; {listing}") == expected, mode
    assert built("stat -c %a text") == "660"


def test_stages_are_inherited_copied_from_and_built_once(build, registry):
    tool = Image(tar(entry("tool", b"static", uid=7), folder("lib"), symlink("lib/link", "/tool")))
    text = f"""
FROM {registry.publish("tool", tool)} AS tools
FROM unneeded.invalid/image AS unneeded
FROM template:base AS builder
ARG KEPT=inherited
ENV OUT=/home/user/out
RUN mkdir -p out/sub other && cat /proc/sys/kernel/random/uuid >out/stamp && ln out/stamp out/sub/same && \\
    ln -s stamp out/link && touch other/a.jar other/b.txt && sudo chown 5:6 out/sub
CMD exit 1
FROM builder AS final
ENTRYPOINT ["true"]
USER root
WORKDIR /w
COPY --from=builder --link $OUT tree
COPY --from=2 /home/user/other/*.jar app.jar
COPY --from=BUILDER --chown=root /home/user/o* merged/
COPY --from=builder /home/user/out/link /home/user/none* followed/
COPY --from=tools --chmod=700 /tool /lib/link bin/
COPY --from={registry.address}/tool:latest /lib .
RUN echo $KEPT >kept
FROM unneeded
"""
    built = build(text, "--target", "final", "--no-cache")
    assert built(LISTING) == (
        "./app.jar ./bin/link ./bin/tool ./followed/link ./kept ./link ./merged/a.jar "
        "./merged/b.txt ./merged/link ./merged/stamp ./merged/sub/same "
        "./tree/link ./tree/stamp ./tree/sub/same"
    )
    assert built("cat $OUT/stamp tree/link merged/stamp followed/link | uniq | wc -l") == "1"
    assert (
        built("stat -c '%u:%g %h' tree/sub/same; stat -c %u:%g tree/sub merged/sub")
        == "1000:1000 2\n5:6\n0:0"
    )
    assert (
        built("stat -c '%u %a' bin/tool; cat bin/link kept; readlink link") == "7 700\nstaticinherited\n/tool"
    )
    again = build(text, "--target", "final")
    assert again("cat tree/stamp") == built("cat tree/stamp")


@pytest.mark.parametrize(("folder", "expected"), [("/site", "/site /site"), ("", "/ /home/user")])
def test_the_images_working_folder_holds(build, registry, folder, expected):
    image = registry.publish("placed", Image(busybox_layer(), Env=["PATH=/bin"], WorkingDir=folder))
    assert build(f"FROM {image}\nRUN pwd >/tmp/built")("echo $(cat /tmp/built) $PWD") == expected


def test_a_digest_decides_beside_a_tag(build, registry):
    image = Image(busybox_layer(), Env=["PATH=/bin"])
    registry.publish("pinned", image)
    built = build(
        f"FROM {registry.address}/pinned:1.0@{digest(image.manifest)}\nUSER 1001:0\nRUN id -u >/tmp/id"
    )
    assert built("cat /tmp/id; id -G") == "1001\n0"
    assert f"/v2/pinned/manifests/{digest(image.manifest)}" in registry.requests


def test_sources_are_matched_as_docker_does(build, tmp_path):
    write(tmp_path, "a/1.jar", "a/deep/2", "b/3", "[id].js", "x.log", "b/y.log", "real/4")
    (tmp_path / "alias").symlink_to("/real")
    (tmp_path / ".dockerignore").write_text("*")
    (tmp_path / "Dockerfile.dockerignore").write_text("**.log")
    text = f"""{BASE}ARG FROM=a
ENV TO=b
COPY $FROM/*.jar app.jar
COPY none* absent/
COPY package-lock.json* ${{TO}} one/
COPY [ab] flat
COPY ["[id].js", "page.js"]
COPY alias followed
"""
    assert (
        build(text)(LISTING) == "./app.jar ./flat/1.jar ./flat/3 ./flat/deep/2 ./followed/4 ./one/3 ./page.js"
    )


def test_add_unpacks_archives_and_fetches_addresses(build, tmp_path):
    (tmp_path / "a.data").write_bytes(lzma.compress(tar(entry("one", uid=3), entry("sub/two"))))
    write(tmp_path, "b.data", "empty.tar", "work/sub/tracked")
    git = "git init -q && git add . && git -c user.name=a -c user.email=a@b.test commit -qm a"
    git += " && git clone -q --bare . ../r.git && git -C ../r.git update-server-info"
    subprocess.run(git, shell=True, cwd=tmp_path / "work", check=True)
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as site:
        threading.Thread(target=site.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{site.server_port}"
        checksum = f"--checksum=sha256:{hashlib.sha256(b'b.data').hexdigest()}"
        built = build(
            f"{BASE}ADD *.data empty.tar local/\nADD {url}/a.data?v=1 web/\n"
            f"ADD {checksum} {url}/b.data named\nADD {url}/r.git#:sub git"
        )
        with pytest.raises(AssertionError, match="the checksum differs"):
            build(f"{BASE}ADD {checksum} {url}/a.data .")
        site.shutdown()
    assert (
        built(LISTING)
        == "./git/tracked ./local/b.data ./local/empty.tar ./local/one ./local/sub/two ./named ./web/a.data"
    )
    assert built("stat -c %u local/one; stat -c %a named") == "3\n600"


def test_mounts_are_there_for_their_step_alone(build, tmp_path):
    write(tmp_path, "lock", "src/main")
    text = f"""FROM template:base AS other
RUN echo from-stage >note
{BASE}RUN mkdir /cache && touch /cache/hidden own
RUN --mount=type=cache,target=/cache --mount=type=secret,id=none ls -A /cache >/tmp/seen; touch /cache/kept
RUN --mount=type=cache,dst=/cache --mount=type=tmpfs,target=scratch ls /cache >>/tmp/seen; touch scratch/gone
RUN --mount=target=. --mount=type=bind,from=other,source=/home/user/note,target=/note \\
    ls >>/tmp/seen && cat /note >>/tmp/seen
RUN --mount=source=lock,target=lock cat lock >>/tmp/seen
"""
    built = build(text)
    assert built("cat /tmp/seen").split() == ["kept", "Dockerfile", "lock", "src", "from-stage", "lock"]
    assert built("ls -A /cache /w; ls -A / | grep -E 'note|coppice' || true").split() == [
        "/cache:",
        "hidden",
        "/w:",
        "own",
    ]


def test_shell_volume_groups_and_another_escape(build):
    text = """# syntax=docker/dockerfile:1
# escape=`
FROM template:base
SHELL ["python3", "-c"]
RUN open('shell', 'w').write( `
    'py\\thon')
VOLUME /data $HOME/more
STOPSIGNAL SIGINT
USER user:root
CMD open('/tmp/started', 'w')
"""
    built = build(text)
    assert (
        built("cat shell; echo; id -u; id -G; ls -d /data ~/more /tmp/started")
        == "py\thon\n1000\n0\n/data\n/home/user/more\n/tmp/started"
    )


def test_a_start_command_that_has_ended_is_not_waited_for(build):
    """The builder's processes are numbered in turn, and each second of waiting takes one."""
    last_pid = "cut -d' ' -f5 /proc/loadavg"
    plain, ended = (int(build(f"FROM template:python\n{command}")(last_pid)) for command in ("", "CMD true"))
    assert ended - plain < 15
