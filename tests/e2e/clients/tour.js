// Walks through one release of the JS SDK. Usage: tour.js PACKAGE
import assert from "node:assert/strict";
import { randomUUID } from "node:crypto";

const { Sandbox, TimeoutError } = await import(process.argv[2]);

const metadata = { "tour 1": `a&b=${randomUUID()}` };
const sandbox = await Sandbox.create({ metadata, envs: { A: "b" } });
const { commands, files, git, pty } = sandbox;

assert.equal((await commands.run("echo $A $(whoami)", { user: "root" })).stdout, "b root\n");
await assert.rejects(commands.run("echo bad >&2; exit 3"), { exitCode: 3, stderr: "bad\n" });
await assert.rejects(commands.run("sleep 1000", { timeoutMs: 200 }), TimeoutError);
const first = await commands.run("cat", { background: true, stdin: true });
await first.disconnect();
const cat = await commands.connect(first.pid);

let screen = "";
const onData = (bytes) => {
  screen += Buffer.from(bytes);
};
const shell = await pty.create({ rows: 24, cols: 80, onData });

await git.init("/tmp/origin", { initialBranch: "main" });
await files.write("/tmp/origin/é", "text");
await git.add("/tmp/origin");
await git.commit("/tmp/origin", "First", { authorName: "A", authorEmail: "a@b.test" });
await git.clone("/tmp/origin", { path: "/tmp/copy" });
assert.equal((await git.status("/tmp/copy")).currentBranch, "main");
await sandbox.setTimeout(600_000);
assert.ok((await sandbox.getMetrics())[0].memUsed > 0);

// The stream and the terminal were opened before the fork, and carry on after it.
const [child] = await sandbox.fork();
await commands.sendStdin(cat.pid, "héllo");
await commands.closeStdin(cat.pid);
assert.equal((await cat.wait()).stdout, "héllo");
await pty.resize(shell.pid, { rows: 30, cols: 100 });
await pty.sendInput(shell.pid, Buffer.from("stty size; exit\n"));
await shell.wait();
assert.match(screen, /30 100/);

const pages = Sandbox.list({ query: { metadata }, limit: 1 });
const listed = [...(await pages.nextItems()), ...(await pages.nextItems())].map((info) => info.sandboxId);
assert.deepEqual([listed, pages.hasNext], [[child.sandboxId, sandbox.sandboxId], false]);
await child.pause();
const resumed = await Sandbox.connect(child.sandboxId);
assert.equal(await resumed.files.read("/tmp/copy/é"), "text");
assert.equal(await resumed.commands.kill(cat.pid), true);
await sandbox.kill();
assert.equal(await sandbox.isRunning(), false);
console.log("done");
