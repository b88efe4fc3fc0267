"""Templates from OCI images, which the real skopeo fetches from loopback or from a file."""

import json
import subprocess
import tarfile

import pytest
from e2b import BuildException, Sandbox, Template, wait_for_port

from building import build, control, output
from harness import fork_through_sdk, wait_until
from images import Image, busybox_layer, entry, folder, hard_link, symlink, tar
from support import point_sdks_at

NO_SUDO = "The image lacks sudo, and it could not be installed"


@pytest.fixture
def puller(registry_server, monkeypatch):
    point_sdks_at(registry_server, monkeypatch)
    yield registry_server
    registry_server.kill_sandboxes()


def start_from(reference, **credentials):
    return Sandbox.create(build(Template().from_image(reference, **credentials)).name)


def test_an_image_without_glibc_builds_serves_and_forks(puller, registry, tmp_path):
    (tmp_path / "index.html").write_text("hello")
    image = Image(busybox_layer(), Env=["PATH=/opt/bin:/bin", "FROM_IMAGE=yes"], WorkingDir="/site")
    template = (
        Template(file_context_path=tmp_path)
        .from_image(registry.publish("tiny", image))
        .copy("index.html", "./")
        .run_cmd("echo $FROM_IMAGE >>index.html")
        .set_start_cmd("httpd -f -p 8080", wait_for_port(8080))
    )
    (child,) = fork_through_sdk(Sandbox.create(build(template).name), 1)
    assert output(child, "wget -qO- 127.0.0.1:8080") == "helloyes"
    assert output(child, "id -un; pwd; echo $PATH").split() == ["user", "/site", "/opt/bin:/bin"]
    assert output(child, "cat /run/coppice/sandbox-id") == child.sandbox_id
    assert output(child, "cat /etc/resolv.conf").startswith("nameserver")

    registry.requests.clear()
    assert "CACHED [2/2] RUN echo $FROM_IMAGE >>index.html" in build(template).log
    assert len([path for path in registry.requests if "/blobs/" in path]) == 1  # the configuration alone


def test_layers_replace_hide_and_link_as_the_format_says(puller, registry):
    lower = tar(
        *[entry(name, b"old") for name in ("d/gone", "d/stays", "d/swapped/x", "o/old", "o/sub/old")],
        folder("usr/lib"),
        symlink("lib", "/usr/lib"),
    )
    upper = tar(
        entry("d/.wh.gone"),
        entry("d/swapped", b"file", uid=33, gid=44, mode=0o4755),
        entry("o/sub/new", b"new"),
        entry("o/.wh..wh..opq"),
        entry("lib/through", b"through"),
        hard_link("twin", "lib/through"),
        entry("d/disk", type=tarfile.BLKTYPE),
    )
    sandbox = start_from(registry.publish("layered", Image(busybox_layer(), lower, upper, User="33")))
    assert output(sandbox, "echo /d/* /o/* /o/sub/*") == "/d/stays /d/swapped /o/sub /o/sub/new"
    assert output(sandbox, "stat -c %u:%g:%a /d/swapped; cat /usr/lib/through /twin; id -u").split() == [
        "33:44:4755",
        "throughthrough33",
    ]


def test_a_layer_cannot_touch_the_host(puller, registry, tmp_path):
    (tmp_path / "precious").write_text("host")
    before = (tmp_path / "precious").stat()
    inside = str(tmp_path).lstrip("/")
    layer = tar(
        folder(inside),
        symlink("absolute", tmp_path),
        symlink("relative", "../" * 30 + inside),
        symlink("replaced", tmp_path / "precious"),
        symlink("etc", tmp_path),
        symlink("dev", tmp_path),
        entry("absolute/one", b"1"),
        entry("relative/two", b"2"),
        entry(f"{tmp_path}/three", b"3"),
        entry("replaced", b"4"),
        entry("absolute/.wh.precious"),
    )
    sandbox = start_from(registry.publish("links", Image(busybox_layer(), layer)))
    assert output(sandbox, f"cd {tmp_path}; cat one two three /replaced") == "1234"

    for bad, message in [
        (tar(entry("../" * 30 + f"{inside}/four", b"4")), "could leave the archive's root"),
        (tar(hard_link("stolen", tmp_path / "precious")), "link to .*No such file"),
        (tar(symlink("out", tmp_path), hard_link("stolen", "out/precious")), "link to .*No such file"),
        (tar(entry(".wh...")), "a whiteout must name a file"),
        (tar(entry("owned", uid=70000)), "owner is outside"),
        (entry("bomb", size=33 << 30)[0].tobuf(), "exceed the limit of 32 GiB"),
    ]:
        with pytest.raises(BuildException, match=rf"\[base\] FROM .*: layer 1: entry .*{message}"):
            start_from(registry.publish("bad", Image(bad)))
    assert [path.name for path in tmp_path.iterdir()] == ["precious"]
    assert (tmp_path / "precious").stat() == before
    assert not (puller.data_dir / "builds/images/work").exists()


def test_a_private_image_needs_its_password_every_time(puller, registry):
    reference = registry.publish("private/app", Image(busybox_layer(), Env=["WHICH=private"]))
    assert output(start_from(reference, username="ada", password="secret"), "echo $WHICH") == "private"
    for credentials in ({}, {"username": "ada", "password": "wrong"}):
        with pytest.raises(BuildException, match="sign in first"):
            start_from(reference, **credentials)


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        ([b"forged"], "layer 2: it is sha256:.*diff_ids"),
        ([b"genuine", b"forged"], "3 layers, but .* list 2"),
        ([], "1 layers, but .* list 2"),
    ],
    ids=["replaced", "added", "dropped"],
)
def test_an_image_cannot_pose_as_another_by_its_configuration(puller, registry, contents, cause):
    genuine = Image(busybox_layer(), tar(entry("which", b"genuine")), Labels={"case": cause})
    forged = Image(busybox_layer(), *[tar(entry("which", content)) for content in contents])
    forged.blobs |= genuine.blobs
    configuration = json.loads(genuine.manifest)["config"]
    forged.manifest = json.dumps(json.loads(forged.manifest) | {"config": configuration}).encode()
    with pytest.raises(BuildException, match=cause):
        start_from(registry.publish("maker/app", forged))
    assert output(start_from(registry.publish("maker/app", genuine)), "cat /which") == "genuine"


def test_an_unusable_image_says_why(puller, registry):
    for reference, message in [
        (f"{registry.address}/missing", "manifest unknown"),
        (
            registry.publish("arm", Image(busybox_layer(), architecture="arm64")),
            "not an image for linux/amd64",
        ),
        (registry.publish("bare", Image(tar(entry("app", b"x")))), "/bin/sh: No such file"),
    ]:
        with pytest.raises(BuildException, match=message):
            start_from(reference)


def test_archives_come_only_from_the_folder_that_the_operator_names(puller):
    archives = puller.data_dir.with_name("archives")
    Image(busybox_layer(), Env=["WHICH=archived"]).save(archives / "oci.tar")
    subprocess.run(
        ["skopeo", "copy", "--quiet", "oci-archive:oci.tar", "docker-archive:docker.tar"],
        cwd=archives,
        check=True,
    )
    for reference in ("docker-archive:docker.tar", "oci-archive:oci.tar"):
        assert output(start_from(reference), "echo $WHICH") == "archived"
    for reference in (
        f"oci-archive:{archives}/oci.tar",
        "oci-archive:../archives/oci.tar",
        f"dir:{archives}",
    ):
        with pytest.raises(BuildException, match=r"with no folder|not the name of an image"):
            start_from(reference)


def test_archives_are_refused_by_default(private_server):
    with pytest.raises(BuildException, match="start the server with --archives"):
        start_from("oci-archive:image.tar")


def test_an_image_is_kept_exactly_while_something_stands_on_it(puller, registry):
    images = puller.data_dir / "builds/images"
    parent = build(
        Template().from_image(registry.publish("kept", Image(busybox_layer(), Env=["WHICH=kept"])))
    )
    paused = Sandbox.create(build(Template().from_template(parent.name)).name)
    paused.pause()
    start_from(registry.publish("unused", Image(busybox_layer(), Env=["WHICH=unused"])))
    for template in control(puller, "GET", "/templates").json():
        control(puller, "DELETE", f"/templates/{template['templateID']}")
    puller.restart()
    wait_until(lambda: len(list(images.iterdir())) == 1, "the unused images to go")
    assert output(paused.connect(), "echo $WHICH") == "kept"


def test_a_template_gets_e2bs_finishing(puller, registry):
    installer = b"#!/bin/sh\n[ \"$*\" = 'add --no-cache sudo' ] && ln -s id /bin/sudo\n"
    image = Image(busybox_layer(), tar(entry("bin/apk", installer)))
    template = Template().from_image(registry.publish("unfinished", image))
    built = build(template.run_cmd("mkdir -p /usr/local/lib /home/user/app", user="root"))
    assert NO_SUDO not in built.log
    script = "for at in /usr/local/lib /code; do :>$at/new; done; stat -c %U ~/app; readlink /bin/sudo"
    sandbox = Sandbox.create(built.name)
    assert output(sandbox, f"set -e; {script}").split() == ["user", "id"]
    assert "user ALL=(ALL:ALL) NOPASSWD: ALL" in output(sandbox, "cat /etc/sudoers.d/*", user="root")


def test_the_log_says_when_sudo_cannot_be_installed(puller, registry):
    template = Template().from_image(registry.publish("no-sudo", Image(busybox_layer())))
    assert NO_SUDO in build(template.skip_cache()).log
