"""The data folder is whole by itself, can be copied while it is served, and does not grow without bound."""

import fcntl
import json
import os
import shutil
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from building import build_directly
from harness import BINARY, CACHE, RELEASED_BINARY, Server, wait_until
from images import Image, busybox_layer
from storage import PRODUCT_DEFAULTS, stored
from stored_data import image_of, run, start_from

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="only root can copy and move images")


def coppice(*arguments):
    return subprocess.run([BINARY, *map(str, arguments)], capture_output=True, text=True, check=False)


def sandbox_with(server, word, template="base"):
    sandbox = start_from(server, template)
    run(server, sandbox, f"echo {word} > word")
    return sandbox


def word_in(server, tag):
    return run(server, start_from(server, tag), "cat word").strip()


def keep(server, word, template="base"):
    sandbox = sandbox_with(server, word, template)
    server.call("POST", f"/v1/sandboxes/{sandbox}/branch", {"tag": word})
    server.call("DELETE", f"/v1/sandboxes/{sandbox}")


def cache_like(image, cache, image_id):
    """The same files, as an image that was built anew."""
    folder = cache / "images" / image.name
    folder.mkdir(parents=True)
    (folder / "id").write_text(image_id)
    for file in image.glob("root.*"):
        (folder / file.name).hardlink_to(file)
    if (CACHE / "microvm").exists():
        (cache / "microvm").symlink_to(CACHE / "microvm")
    return cache


@pytest.mark.any_engine
def test_what_is_stored_opens_after_the_cache_was_cleared_and_the_folder_moved(server, scratch, start_server):
    image, cache = image_of(server), scratch / "cache"
    env = PRODUCT_DEFAULTS | {"COPPICE_CACHE": str(cache_like(image, cache, "1" * 32))}
    first = start_server(scratch / "data", env=env)
    keep(first, "kept")
    paused, crashed = sandbox_with(first, "paused"), sandbox_with(first, "crashed")
    first.call("POST", f"/v1/sandboxes/{paused}/pause")
    run(first, crashed, "sync")
    first.kill()

    shutil.rmtree(cache)
    cache_like(image, cache, "2" * 32)
    second = start_server((scratch / "data").rename(scratch / "moved"), env=env)
    second.call("POST", f"/v1/sandboxes/{paused}/resume")
    assert run(second, paused, "cat word") == "paused\n"
    assert (word_in(second, "kept"), word_in(second, f"recovered-{crashed}")) == ("kept", "crashed")

    second.kill_sandboxes()
    for tag in "kept", f"recovered-{crashed}":
        second.call("DELETE", f"/v1/snapshots/{tag}")
    second.restart()
    wait_until(lambda: not (second.data_dir / "images" / ("1" * 32)).exists(), "the unused image to go")
    assert (second.data_dir / "images" / ("2" * 32)).exists()


def test_the_images_of_a_released_folder_are_adopted_at_the_first_start(server, scratch, start_server):
    with Server(scratch / "data", binary=RELEASED_BINARY) as released:
        keep(released, "old")
    start_server(scratch / "data").stop()
    cache = cache_like(image_of(server), scratch / "cache", "2" * 32)
    (state,) = (scratch / "data/engine/snapshots").glob("*/state")
    assert bytes(scratch / "data/images") in state.read_bytes()
    assert word_in(start_server(scratch / "data", env={"COPPICE_CACHE": str(cache)}), "old") == "old"


def test_the_cache_loses_what_was_unused_for_a_month_unless_it_may_be_the_only_copy(
    server, scratch, start_server
):
    image = image_of(server)
    cache = cache_like(image, scratch / "cache", "1" * 32)
    recipe = image.name.partition("-")[0]
    long_ago = (time.time() - 31 * 24 * 3600,) * 2
    fresh = ["images/c-1/used", "tarballs/c.tar"]
    staying = ["images/released-1/id", "images/b-1/used", "images/b-1/pinned", f"tarballs/{recipe}.tar"]
    going = ["images/a-1/used", f"images/{recipe}+a-1/used", "tarballs/a.tar", f"tarballs/{recipe}+a.tar"]
    for name in fresh + staying + going:
        (cache / name).parent.mkdir(exist_ok=True)
        (cache / name).touch()
        os.utime(cache / name, None if name in fresh else long_ago)

    start_server(scratch / "data", env={"COPPICE_CACHE": str(cache)}).call("POST", "/v1/prune")
    assert [name for name in fresh + staying + going if (cache / name).exists()] == fresh + staying
    assert (cache / "images" / image.name / "used").exists()


def build_from_archive(server, folder, name):
    Image(busybox_layer()).save(folder / "image.tar")
    steps = [{"type": "RUN", "args": [f"echo {name} > ~/word"]}]
    status = build_directly(server, {"fromImage": "oci-archive:image.tar", "steps": steps}, name)
    assert status["status"] == "ready", status


@pytest.mark.any_engine
def test_a_backup_of_a_busy_server_is_whole_elsewhere(scratch, start_server):
    server = start_server(scratch / "data", env={"COPPICE_ARCHIVES": str(scratch)})
    build_from_archive(server, scratch, "built")
    keep(server, "kept")
    paused = sandbox_with(server, "paused")
    server.call("POST", f"/v1/sandboxes/{paused}/pause")
    is_copied = threading.Event()

    def churn():
        sandbox = sandbox_with(server, "churned")
        while not is_copied.is_set():
            snapshot = server.call("POST", f"/v1/sandboxes/{sandbox}/branch")["id"]
            server.call("POST", f"/v1/sandboxes/{sandbox}/pause")
            server.call("POST", f"/v1/sandboxes/{sandbox}/resume")
            server.call("DELETE", f"/v1/snapshots/{snapshot}")

    with ThreadPoolExecutor() as pool:
        churning = pool.submit(churn)
        try:
            wait_until(
                lambda: len(server.sql("SELECT id FROM nodes WHERE kind = 'snapshot'")) > 2, timeout_s=600
            )
            result = coppice("backup", "--data", server.data_dir, scratch / "copy")
        finally:
            is_copied.set()
    churning.result()
    assert (result.returncode, result.stderr) == (0, "")
    server.stop()
    subprocess.run(["rm", "-rf", server.data_dir], check=True)

    copy = start_server(scratch / "copy")
    assert copy.key == server.key
    assert run(copy, start_from(copy, "built"), "cat ~/word") == "built\n"
    snapshots = [
        each for (each,) in copy.sql("SELECT id FROM nodes WHERE kind = 'snapshot' AND state = 'ready'")
    ]
    assert {"kept"} <= {word_in(copy, each) for each in snapshots} <= {"kept", "churned"}
    for (sandbox,) in copy.sql("SELECT id FROM nodes WHERE state = 'paused'"):
        copy.call("POST", f"/v1/sandboxes/{sandbox}/resume")
        assert run(copy, sandbox, "cat word") == ("paused\n" if sandbox == paused else "churned\n")


def test_deletions_wait_for_a_backup_and_sandboxes_do_not(private_server):
    server = private_server
    keep(server, "kept")
    paused = start_from(server, "base")
    server.call("POST", f"/v1/sandboxes/{paused}/pause")
    before = stored(server, "snapshots")
    folder = os.open(server.data_dir, os.O_RDONLY)
    fcntl.flock(folder, fcntl.LOCK_EX)
    server.call("DELETE", "/v1/snapshots/kept")
    server.call("POST", f"/v1/sandboxes/{paused}/resume")
    wait_until(lambda: "waiting for a backup" in server.log())
    server.kill_sandboxes()
    wait_until(lambda: not stored(server, "sandboxes"))
    assert stored(server, "snapshots") == before
    os.close(folder)
    wait_until(lambda: not stored(server, "snapshots"))


def test_a_backup_refuses_a_folder_that_has_anything(server, scratch):
    (scratch / "precious").write_text("mine")
    result = coppice("backup", "--data", server.data_dir, scratch)
    assert (result.returncode, "is not empty" in result.stderr, os.listdir(scratch)) == (
        1,
        True,
        ["precious"],
    )
    assert "is no data folder" in coppice("backup", "--data", scratch, scratch / "copy").stderr


def test_df_says_what_takes_the_space_and_prune_frees_only_what_can_be_made_again(scratch, start_server):
    server = start_server(scratch / "data", env={"COPPICE_ARCHIVES": str(scratch)})

    def space():
        return json.loads(
            coppice("df", "--json", "--data", server.data_dir, "--cache", scratch / "none").stdout
        )

    def prune():
        env = {"COPPICE_URL": server.url, "COPPICE_API_KEY": server.key}
        subprocess.run([BINARY, "prune"], env=env, check=True)

    empty = space()
    steps = [{"type": "RUN", "args": [script]} for script in ("head -c 64M /dev/urandom > big", "rm big")]
    assert build_directly(server, {"fromTemplate": "base", "steps": steps}, "small")["status"] == "ready"
    build_from_archive(server, scratch, "pulled")
    keep(server, "kept")
    full = space()
    assert full["snapshots"] - empty["snapshots"] > 64 << 20
    assert full["images"] > empty["images"] > 0

    prune()
    assert not os.listdir(server.data_dir / "builds/steps")
    assert run(server, start_from(server, "pulled"), "cat ~/word") == "pulled\n"
    assert (word_in(server, "kept"), run(server, start_from(server, "small"), "ls")) == ("kept", "")
    server.kill_sandboxes()
    for tag in "small", "pulled", "kept":
        server.call("DELETE", f"/v1/snapshots/{tag}")
    prune()
    assert space()["images"] == empty["images"]
    wait_until(lambda: space()["snapshots"] == empty["snapshots"])


def test_the_oldest_output_of_ended_sandboxes_goes_beyond_the_lineages_limit(start_server):
    server = start_server(env={"COPPICE_LINEAGE_MIB": "3"})
    running, *ended = sandboxes = [start_from(server, "base") for _ in range(5)]
    for sandbox in sandboxes:
        run(server, sandbox, "head -c 900000 /dev/zero | tr '\\0' x")
    for sandbox in ended:
        server.call("DELETE", f"/v1/sandboxes/{sandbox}")

    def kept():
        query = "SELECT sum(length(text)), max(truncated) FROM output WHERE sandbox_id = ?"
        return [server.sql(query, sandbox)[0] for sandbox in (running, *ended)]

    whole, gone = (900000, 0), (0, 1)
    wait_until(lambda: kept() == [whole, gone, gone, whole, whole])


def test_an_idempotency_key_outlasts_the_server(private_server):
    server = private_server

    def create(key, timeout=300):
        headers = {"X-API-Key": server.key, "Idempotency-Key": key}
        return server.request("POST", "/sandboxes", {"templateID": "base", "timeout": timeout}, headers)

    first, _ = create("one"), create("damaged")
    server.crash()
    os.truncate(server.data_dir / "replies/damaged", 20)
    server.start()
    again = create("one")
    assert (again.status, again.body) == (201, first.body)
    assert create("one", timeout=301).json()["error_code"] == "idempotency_request_mismatch"
    assert len(server.sandbox_ids()) == 2
    assert create("damaged").status == 201
