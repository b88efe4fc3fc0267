// The unmodified JS SDKs against the server that test_e2b_js.py names in the environment.
import assert from "node:assert/strict";
import { randomBytes, randomUUID } from "node:crypto";
import { test } from "node:test";
import { Sandbox as Interpreter } from "@e2b/code-interpreter";
import { Sandbox, Template, waitForFile } from "e2b";

// Without these the SDKs would call E2B's cloud.
for (const name of ["E2B_API_URL", "E2B_SANDBOX_URL", "E2B_VOLUME_API_URL"]) {
  assert.match(process.env[name] ?? "", /^http:\/\/127\.0\.0\.1:/);
}

test("create, list, connect and kill", async () => {
  const metadata = { "k 1": `a&b=%${randomUUID()}` };
  const sandbox = await Sandbox.create({ metadata, envs: { COLOUR: "green" } });
  const listed = await Sandbox.list({ query: { metadata, state: ["running"] } }).nextItems();
  assert.deepEqual(
    listed.map((info) => info.sandboxId),
    [sandbox.sandboxId],
  );
  await sandbox.setTimeout(60_000);
  assert.deepEqual((await sandbox.getInfo()).metadata, metadata);

  const again = await Sandbox.connect(sandbox.sandboxId);
  assert.equal((await again.commands.run("echo $COLOUR")).stdout, "green\n");
  assert.equal(await Sandbox.kill(sandbox.sandboxId), true);
  assert.equal(await Sandbox.kill(sandbox.sandboxId), false);
  assert.equal(await sandbox.isRunning(), false);
  await assert.rejects(sandbox.commands.run("true"), /not found/);
});

test("commands stream, take input and can be killed", async () => {
  const { commands } = await Sandbox.create();
  await assert.rejects(commands.run("echo bad >&2; exit 3"), { exitCode: 3, stderr: "bad\n" });

  let streamed = "";
  const onStdout = (text) => {
    streamed += text;
  };
  const cat = await commands.run("cat", { background: true, stdin: true, onStdout });
  await commands.sendStdin(cat.pid, "héllo");
  await commands.closeStdin(cat.pid);
  await cat.wait();
  assert.equal(streamed, "héllo");

  const sleeper = await commands.run("sleep 1000", { background: true });
  assert.deepEqual(
    (await commands.list()).map((command) => command.pid),
    [sleeper.pid],
  );
  assert.equal(await sleeper.kill(), true);
  await assert.rejects(sleeper.wait(), { exitCode: -1 });
});

test("files are compressed, described, moved and fetched by a signed URL", async () => {
  const sandbox = await Sandbox.create();
  const { files } = sandbox;
  const text = "text ".repeat(1_000_000);
  await files.write("a/file", text, { gzip: true, metadata: { by: "me" } });
  assert.equal(await files.read("a/file", { gzip: true }), text);
  assert.deepEqual([await files.makeDir("a/b"), await files.makeDir("a/b")], [true, false]);
  await files.rename("a/file", "a/b/moved");
  assert.deepEqual(
    (await files.list("a", { depth: 2 })).map((entry) => [entry.name, entry.type, entry.metadata]),
    [
      ["b", "dir", undefined],
      ["moved", "file", { by: "me" }],
    ],
  );
  const url = await sandbox.downloadUrl("a/b/moved", { useSignatureExpiration: 60 });
  assert.ok(url.startsWith(`${process.env.E2B_SANDBOX_URL}/`));
  assert.equal(await (await fetch(url, { headers: { Range: "bytes=-5" } })).text(), "text ");
  await files.remove("a");
  assert.equal(await files.exists("a"), false);
});

test("a watcher reports a write below its folder, with the entry", async () => {
  const { files } = await Sandbox.create();
  await files.makeDir("w/sub");
  const { promise, resolve } = Promise.withResolvers();
  const options = { recursive: true, includeEntry: true };
  const watch = await files.watchDir("w", (event) => event.type === "write" && resolve(event), options);
  await files.write("w/sub/file", "abc");
  const { name, entry } = await promise;
  assert.deepEqual([name, entry.path, entry.size], ["sub/file", "/home/user/w/sub/file", 3]);
  await watch.stop();
});

test("files are written singly, in batches and as streams", async () => {
  const { files } = await Sandbox.create();
  const data = randomBytes(3_000_000);
  await files.write("multipart", new Blob([data]));
  await files.write("stream", new Blob([data]).stream());
  for (const path of ["multipart", "stream"]) {
    assert.ok(data.equals(await files.read(path, { format: "bytes" })));
  }
  await files.write([
    { path: "a/é\\x", data: "one" },
    { path: "/tmp/empty", data: "" },
  ]);
  assert.deepEqual([await files.read("a/é\\x"), await files.read("/tmp/empty")], ["one", ""]);
  await assert.rejects(files.read("missing"), { name: "FileNotFoundError" });
});

test("forks and snapshots carry the interpreter's variables", async () => {
  const parent = await Interpreter.create("python");
  assert.equal((await parent.runCode("x = 10; print('set')")).logs.stdout.join(""), "set\n");
  const children = await parent.fork({ count: 5 });
  const runs = await Promise.all(children.map((child, n) => child.runCode(`x += ${n}; x`)));
  assert.deepEqual(
    runs.map((run) => run.text),
    ["10", "11", "12", "13", "14"],
  );
  assert.equal((await parent.runCode("1 / 0")).error.name, "ZeroDivisionError");

  const { snapshotId } = await children[4].createSnapshot();
  assert.equal((await (await Interpreter.create(snapshotId)).runCode("x")).text, "14");
  assert.equal(await Sandbox.deleteSnapshot(snapshotId), true);
});

test("the default interpreter gives rich results, contexts and languages, in a fork too", async () => {
  const parent = await Interpreter.create();
  await parent.runCode("import pandas\ntable = pandas.DataFrame({'n': [1.5, None]})");
  const context = await parent.createCodeContext({ language: "javascript", cwd: "/tmp" });
  await parent.runCode("const x = await Promise.resolve(process.cwd())", { context });
  const [child] = await parent.fork();

  const [table, figure] = (await child.runCode("%matplotlib inline\ntable.plot.bar()\ntable")).results;
  assert.deepEqual([table.data, table.isMainResult], [{ n: [1.5, null] }, true]);
  assert.match(table.html, /<table/);
  assert.deepEqual([figure.png.slice(0, 5), figure.chart.type], ["iVBOR", "bar"]);
  assert.deepEqual((await child.runCode("echo hi", { language: "bash" })).logs.stdout, ["hi\n"]);
  await assert.rejects(child.runCode("1", { language: "cobol" }), /"cobol" is not supported/);

  await assert.rejects(child.runCode("for (;;);", { context, timeoutMs: 500 }), { name: "TimeoutError" });
  assert.equal((await child.runCode("x", { context })).text, "/tmp");
  await child.restartCodeContext(context);
  assert.equal((await child.runCode("x", { context })).error.name, "ReferenceError");
  await child.removeCodeContext(context);
  const has = async (sandbox) => (await sandbox.listCodeContexts()).some(({ id }) => id === context.id);
  assert.deepEqual([await has(parent), await has(child)], [true, false]);
});

test("a paused sandbox resumes on connect, or on use if it asked to", async () => {
  const sandbox = await Interpreter.create("python", { lifecycle: { onTimeout: "pause", autoResume: true } });
  await sandbox.runCode("x = 10");
  assert.deepEqual([await sandbox.pause(), await sandbox.pause()], [true, false]);
  assert.equal((await sandbox.getInfo()).state, "paused");
  await sandbox.connect();
  assert.equal((await sandbox.getInfo()).state, "running");
  await sandbox.pause();
  assert.equal((await sandbox.runCode("x")).text, "10");
});

test("builds a template, and names the step that fails", async () => {
  const name = `js-${randomUUID()}`;
  const steps = () =>
    Template({ fileContextPath: import.meta.dirname })
      .fromBaseImage()
      .setWorkdir("/app")
      .copy("*.json", "./")
      .copy("pytest.ini", "renamed", { forceUpload: true, mode: 0o600 })
      .setEnvs({ GREETING: "hello" });
  const log = [];
  await Template.build(steps().runCmd("echo $GREETING").setStartCmd("touch up", waitForFile("up")), name, {
    onBuildLogs: (entry) => log.push(entry.message),
  });
  assert.ok(log.includes("hello"));
  await Template.assignTags(name, "stable");

  const sandbox = await Sandbox.create(`${name}:stable`);
  const listed = await sandbox.commands.run("echo *; stat -c %a renamed");
  assert.equal(listed.stdout, "package-lock.json package.json renamed up\n600\n");
  await assert.rejects(Template.build(steps().runCmd("exit 9"), name), /\[5\/5\] RUN exit 9: exit status 9/);
});
