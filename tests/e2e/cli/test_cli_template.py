"""coppice template build, ls and rm."""

import os

import pytest

from building import new_name
from command_line import Client

pytestmark = pytest.mark.core

DOCKERFILE = r"""
# A comment
from e2bdev/base
ENV GREETING="hello there" LITERAL='$HOME' \
    # between the lines
    FOLDER=/srv/app
ENV OLD_STYLE two words
WORKDIR $FOLDER
COPY --chown=user . .
COPY ["a b.txt", "*.md", "/docs"]
RUN ["sh", "-c", "id -un >builder; echo \"it's\" built"]
EXPOSE 80
HEALTHCHECK --interval=1s CMD test -e /tmp/up
ENTRYPOINT ["sh", "-c"]
CMD ["touch /tmp/up; exec sleep 777"]
"""


@pytest.fixture
def cli(server):
    return Client(server)


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_dockerfile_becomes_a_template(cli, tmp_path, newline):
    (tmp_path / "Dockerfile").write_text("\ufeff" + DOCKERFILE, newline=newline)
    (tmp_path / ".dockerignore").write_text("Dockerfile\n**/*.key\nlogs/\n!logs/keep\n", newline=newline)
    (tmp_path / "logs").mkdir()
    (tmp_path / "src").mkdir()
    for path in ("a b.txt", "x.md", "top.key", "src/deep.key", "src/main", "logs/keep", "logs/drop"):
        (tmp_path / path).write_text(path)
    (tmp_path / "large").write_bytes(os.urandom(3 << 20))
    name = new_name()

    built = cli.run("template", "build", name, tmp_path)
    assert (built.returncode, built.stdout) == (0, f"{name}\n".encode()), built.stderr
    assert b"\nit's built\n" in built.stderr
    assert b"EXPOSE has no effect" in built.stderr
    script = 'echo "$GREETING|$LITERAL|$OLD_STYLE|$PWD|$USER|$(cat builder)"'
    script += "; echo */* /docs/* *.key; pgrep -c sleep"
    assert cli("run", name, "sh", "-c", script).splitlines() == [
        "hello there|$HOME|two words|/srv/app|user|root",
        "logs/keep src/main /docs/a b.txt /docs/x.md *.key",
        "1",
    ]

    os.utime(tmp_path / "x.md", (1, 1))
    assert b"it's built\n" not in cli.run("template", "build", name, tmp_path).stderr
    assert b"\nit's built\n" in cli.run("template", "build", "--no-cache", name, tmp_path).stderr


def test_templates_are_listed_and_removed_by_tag_or_whole(cli, tmp_path):
    name = new_name()
    (tmp_path / "other").write_text("FROM template:base")
    for tag in ("v1", "v2", "v3"):
        options = ["--file", tmp_path / "other", "--start", f"echo {tag} >tag", "--ready", "test -s tag"]
        cli("template", "build", f"{name}:{tag}", *options)
    assert cli("run", f"{name}:v2", "cat", "tag") == "v2"
    assert cli("template", "rm", f"{name}:v2") == f"{name}:v2"
    rows = {line.split()[0]: line.split()[2] for line in cli("template", "ls").splitlines()}
    assert (rows["NAME"], rows["base"], rows[name]) == ("TAGS", "default", "v1,v3")

    assert cli.json("template", "rm", name) == {"removed": [name]}
    assert [name] not in [each["names"] for each in cli.json("template", "ls")]
    assert [cli.run("template", *words).returncode for words in (["rm", name], ["rm", "base"], ["rm"])] == [
        5,
        1,
        2,
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "there is no FROM"),
        ("RUN true", "line 1: FROM must come first"),
        ("FROM template:base\n\nVOLUMES /v", "line 3: 'VOLUMES' is no instruction"),
        ("FROM\u00a0template:base", "no-break space"),
        ("FROM $BASE", "$BASE is empty"),
        ("FROM --platform=linux/arm64 template:base", "can only be linux/amd64"),
        ("FROM scratch", "a stage needs /bin/sh"),
        ("FROM template:base AS a\nFROM template:base AS A", "there is a stage A already"),
        ("FROM template:base\nCOPY --from=0 a b", "0 is no earlier stage"),
        ("FROM template:base\nCOPY --from=b a b\nFROM template:base AS b", "must come before its use"),
        ("FROM template:base AS a\nFROM a\nCOPY --from=a /missing .", "no file matches it"),
        ("FROM template:base\nCOPY $FOLDER/a .", "$FOLDER depends on the base image"),
        ("FROM template:base\nCOPY --parents a b", "--parents is not supported"),
        ("FROM template:base\nRUN --network=none true", "--network=none is not supported"),
        ("FROM template:base\nRUN --mount=type=secret,id=a,required true", "a required secret"),
        ("FROM template:base\nRUN cat <<EOF\nEOF.", "line 2: no line has only EOF"),
        ("FROM template:base\nRUN cat <<EOF\na\nEOF ", "blanks around EOF in line 4"),
        ("FROM template:base\nCOPY <<EOF a\n  EOF", "blanks around EOF in line 3"),
        ("FROM template:base\nARG A=\nENV B=${A:?needed}", "A is not set: needed"),
        ("FROM template:base\nARG A=1234567890\n" + "ARG A=$A$A\n" * 20, "longer than 100 KiB"),
        ("FROM template:base\nCOPY missing .", "COPY missing: no file matches it"),
        ("FROM template:base\nCOPY ../up .", "could leave"),
        ('FROM template:base\nENV A="b', "a quote is not closed"),
        ("FROM template:base\nRUN exit \\\n 6", "[1/1] RUN exit  6: exit status 6"),
    ],
)
def test_a_bad_dockerfile_names_the_cause(cli, tmp_path, text, message):
    (tmp_path / "Dockerfile").write_text(text)
    run = cli.run("template", "build", new_name(), tmp_path)
    assert (run.returncode, run.stdout) == (1, b"")
    assert message in run.stderr.decode()
