// JS e2b 0.16, as its users call it. test_e2b_legacy.py runs this.
import assert from "node:assert/strict";
import { randomBytes } from "node:crypto";
import { test } from "node:test";
import { setTimeout } from "node:timers/promises";
import { CurrentWorkingDirectoryDoesntExistError, Sandbox } from "e2b-0.16";

async function open(context, options = {}) {
  const sandbox = await Sandbox.create(options);
  context.after(() => sandbox.close());
  return sandbox;
}

async function until(condition) {
  const deadline = Date.now() + 60_000;
  while (!(await condition())) {
    assert.ok(Date.now() < deadline, `waited for ${condition}`);
    await setTimeout(20);
  }
}

test("create, list, keep alive and kill", async (context) => {
  const sandbox = await open(context, { metadata: { owner: "me" } });
  const listed = async () => (await Sandbox.list()).find((each) => each.sandboxID === sandbox.id);
  await sandbox.keepAlive(600_000);
  assert.deepEqual((await listed()).metadata, { owner: "me" });
  const sleeper = await sandbox.process.start("sleep 1000");
  await Sandbox.kill(sandbox.id);
  assert.equal(await listed(), undefined);
  assert.equal((await sleeper.wait()).exitCode, -1);
});

test("processes", async (context) => {
  const errors = [];
  const onStderr = (out) => errors.push(out.line);
  const { process } = await open(context, { cwd: "~/work", envVars: { A: "a" }, onStderr });
  const cmd = "whoami; pwd; echo oops >&2; printf $A$B; exit 3";
  const output = await process.startAndWait({ cmd, envVars: { B: "é" } });
  assert.deepEqual([output.stdout, output.exitCode, errors], ["user\n/home/user/work\naé", 3, ["oops"]]);
  await assert.rejects(process.start({ cmd, cwd: "/missing" }), CurrentWorkingDirectoryDoesntExistError);

  const many = await Promise.all([...Array(10).keys()].map((n) => process.startAndWait(`echo ${n}`)));
  assert.equal(many.map((each) => each.stdout).join(""), "0123456789");

  const cat = await process.start("cat");
  await cat.sendStdin("a\0b\n");
  await until(() => cat.output.stdout === "a\0b");
  await cat.kill();
  assert.equal(cat.output.exitCode, -1);
  await assert.rejects(cat.sendStdin("more"), /is not running/);
});

test("terminals", async (context) => {
  const sandbox = await open(context);
  const size = { cols: 80, rows: 24 };
  const terminal = await sandbox.terminal.start({ size });
  await terminal.resize({ cols: 100, rows: 30 });
  await terminal.sendData("echo $TERM $(stty size)\n");
  await until(() => terminal.data.includes("xterm 30 100"));
  await terminal.kill();
  const brief = await sandbox.terminal.start({ size, cmd: "echo $A$PWD", cwd: "/tmp", envVars: { A: "a" } });
  assert.match((await brief.wait()).data, /a\/tmp\r\n/);
});

test("files and watches", async (context) => {
  const sandbox = await open(context);
  const [files, content, events] = [sandbox.filesystem, randomBytes(3 << 20), []];
  await files.makeDir("/tmp/a/b");
  const watcher = files.watchDir("/tmp/a");
  watcher.addEventListener((event) => events.push(`${event.operation} ${event.name} ${event.isDir}`));
  await watcher.start();
  await sandbox.process.startAndWait("cd /tmp/a; touch b/deep; echo >x; chmod 600 x; mv x y; rm y; mkdir z");
  await until(() => events.includes("Create z true"));
  await watcher.stop();
  const ofFiles = ["Create x", "Write x", "Chmod x", "Rename x", "Create y", "Remove y"];
  assert.deepEqual(events, [...ofFiles.map((event) => `${event} false`), "Create z true"]);

  await files.write("/tmp/a/b/text", "é\0\\u0000\n");
  assert.equal(await files.read("/tmp/a/b/text"), "é\0\\u0000\n");
  await files.writeBytes("/tmp/a/b/deep", content);
  assert.ok(content.equals(await files.readBytes("/tmp/a/b/deep")));
  assert.deepEqual((await files.list("/tmp/a/b"))[1], { name: "text", isDir: false });
  await files.remove("/tmp/a");
  await assert.rejects(files.list("/tmp/a"), /\/tmp\/a/);
  await assert.rejects(files.write("/tmp/half", "\ud800"), /malformed JSON/);

  const path = await sandbox.uploadFile(content, "up é.bin");
  assert.ok(content.equals(await sandbox.downloadFile(path, "buffer")));
  await assert.rejects(sandbox.downloadFile("/missing"), /Failed to download/);
});

test("ports", async (context) => {
  const ports = [];
  const sandbox = await open(context, { onScanPorts: (found) => ports.splice(0, Infinity, ...found) });
  await sandbox.filesystem.write("~/index.html", "page");
  const server = await sandbox.process.start("python3 -m http.server 8000 --bind ::1");
  await until(() => ports.length);
  assert.deepEqual(ports, [{ ip: "::1", port: 8000, state: "LISTEN" }]);
  assert.equal(await (await fetch(`https://${sandbox.getHostname(8000)}`)).text(), "page");
  await server.kill();
  await until(() => !ports.length);
});

test("a terminal lives on in each child", async (context) => {
  const source = await open(context);
  const options = { terminalID: "shell", size: { cols: 80, rows: 24 } };
  const terminal = await source.terminal.start(options);
  await terminal.sendData("n=40; echo is$n\n");
  await until(() => terminal.data.includes("is40"));
  const reply = await fetch(`https://api.${process.env.E2B_DOMAIN}/sandboxes/${source.id}/fork`, {
    method: "POST",
    headers: { "X-API-Key": process.env.E2B_API_KEY },
    body: JSON.stringify({ count: 2 }),
  });
  const terminals = [terminal];
  for (const { sandbox } of await reply.json()) {
    const child = await Sandbox.reconnect(`${sandbox.sandboxID}-${sandbox.clientID}`);
    context.after(() => child.close());
    terminals.push(await child.terminal.start(options));
  }
  assert.equal(terminals.length, 3);
  for (const [index, each] of terminals.entries()) {
    await each.sendData(`echo now$((n += ${index + 1}))\n`);
    await until(() => each.data.includes(`now${41 + index}`));
  }
});
