"""Python's e2b 0.17, as its users call it. test_e2b_legacy.py runs this in that release's own environment."""

import io
import os
import queue
import time
import unittest

import requests
from e2b import CurrentWorkingDirectoryDoesntExistException, FilesystemException, ProcessException, Sandbox

WAIT_S = 60


def wait_until(condition):
    deadline = time.monotonic() + WAIT_S
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def settle(sandbox, subscriptions=0):
    """The SDK unsubscribes on one thread while another walks its subscriptions, and dies if they meet."""
    wait_until(lambda: len(sandbox._subscribers) == subscriptions)


def run(sandbox, script, **options):
    before = len(sandbox._subscribers)
    output = sandbox.process.start(script, **options).wait(WAIT_S)
    settle(sandbox, before)
    return output


class LegacySdk(unittest.TestCase):
    def open(self, **options):
        return self.enterContext(Sandbox(**options))

    def test_create_list_keep_alive_and_kill(self):
        sandbox = self.open(metadata={"owner": "me"})
        sandbox.keep_alive(600)
        [listed] = [each for each in Sandbox.list() if each.sandbox_id == sandbox.id]
        self.assertEqual((listed.alias, listed.metadata), ("base", {"owner": "me"}))
        Sandbox.kill(sandbox.id)
        self.assertNotIn(sandbox.id, [each.sandbox_id for each in Sandbox.list()])

    def test_processes(self):
        errors = []
        sandbox = self.open(cwd="~/work", env_vars={"A": "a"}, on_stderr=lambda out: errors.append(out.line))
        settle(sandbox, 3)  # it follows the journal
        output = run(sandbox, "whoami; pwd; echo oops >&2; printf $A$B; exit 3", env_vars={"B": "é"})
        self.assertEqual((output.stdout, output.exit_code), ("user\n/home/user/work\naé", 3))
        self.assertEqual(errors, ["oops"])

        with self.assertRaises(CurrentWorkingDirectoryDoesntExistException):
            sandbox.process.start("true", cwd="/missing")
        settle(sandbox, 3)

        cat = sandbox.process.start("cat")
        cat.send_stdin("a\0b\n")
        wait_until(lambda: cat.stdout == "a\0b")
        cat.kill()
        self.assertEqual(cat.exit_code, -1)
        with self.assertRaisesRegex(ProcessException, "is not running"):
            cat.send_stdin("more")

    def test_terminals(self):
        sandbox = self.open()
        terminal = sandbox.terminal.start(lambda _: None, cols=80, rows=24)
        terminal.resize(100, 30)
        terminal.send_data("echo $TERM $(stty size)\n")
        wait_until(lambda: "xterm 30 100" in terminal.data)
        terminal.kill()
        settle(sandbox)
        brief = sandbox.terminal.start(lambda _: None, cols=80, rows=24, cmd="pwd", cwd="/tmp")
        self.assertIn("/tmp\r\n", brief.finished.result(WAIT_S).data)

    def test_files_and_watches(self):
        sandbox = self.open()
        files, content, events = sandbox.filesystem, os.urandom(3 << 20), queue.Queue()
        files.make_dir("/tmp/a/b")
        files.make_dir("/tmp/a/b")
        watcher = files.watch_dir("/tmp/a")
        watcher.add_event_listener(events.put)
        watcher.start()
        files.write("/tmp/a/text", "é\0\\u0000\n")
        event = events.get(timeout=WAIT_S)
        self.assertEqual((event.path, event.name, event.operation), ("/tmp/a/text", "text", "Create"))
        watcher.stop()
        self.assertEqual(files.read("/tmp/a/text"), "é\0\\u0000\n")
        self.assertEqual([(e.name, e.is_dir) for e in files.list("/tmp/a")], [("b", True), ("text", False)])
        files.write_bytes("/tmp/a/bytes", content)
        self.assertEqual(files.read_bytes("/tmp/a/bytes"), content)
        files.remove("/tmp/a")
        with self.assertRaisesRegex(FilesystemException, "/tmp/a/text"):
            files.read("/tmp/a/text")
        with self.assertRaisesRegex(FilesystemException, "limit of 32 MiB"):
            files.write("/tmp/large", "x" * (32 << 20))

        upload = io.BytesIO(content)
        upload.name = "/some/where/up é.bin"
        self.assertEqual(sandbox.download_file(sandbox.upload_file(upload)), content)
        with self.assertRaisesRegex(Exception, "Not Found"):
            sandbox.download_file("/missing")

    def test_ports(self):
        ports = set()
        sandbox = self.open(on_scan_ports=lambda found: ports.update((p.ip, p.port, p.state) for p in found))
        sandbox.filesystem.write("~/index.html", "page")
        sandbox.process.start("python3 -m http.server 8000")
        wait_until(lambda: ("0.0.0.0", 8000, "LISTEN") in ports)
        self.assertEqual(requests.get(f"https://{sandbox.get_hostname(8000)}", timeout=WAIT_S).text, "page")

    def test_a_process_lives_on_in_a_child(self):
        script = "while read n; do echo $((sum += n)); done"
        source = self.open()
        adder = source.process.start(script, process_id="adder")
        adder.send_stdin("40\n")
        wait_until(lambda: adder.stdout == "40")
        url = f"https://api.{os.environ['E2B_DOMAIN']}/sandboxes/{source.id}/fork"
        [forked] = requests.post(url, headers={"X-API-Key": os.environ["E2B_API_KEY"]}, timeout=WAIT_S).json()
        adder.send_stdin("1\n")
        wait_until(lambda: adder.stdout == "40\n41")
        source.close()

        with Sandbox.reconnect("{sandboxID}-{clientID}".format(**forked["sandbox"])) as child:
            inherited = child.process.start(script, process_id="adder")
            inherited.send_stdin("2\n")
            wait_until(lambda: inherited.stdout)
            self.assertEqual(inherited.stdout, "42")


if __name__ == "__main__":
    unittest.main()
