// Clients write to a Unix socket as soon as they connect, and a server in another process answers with a hash.
import assert from "node:assert";
import { spawn } from "node:child_process";
import { createHash, randomBytes } from "node:crypto";
import { once } from "node:events";
import { connect, createServer } from "node:net";
import { buffer } from "node:stream/consumers";
import { keepWorking } from "./rounds.mjs";

const PATH = "/tmp/hashes";

async function ask(round) {
  const question = randomBytes(1 << (round % 19));
  const answer = await buffer(connect(PATH).end(question));
  assert(answer.equals(createHash("sha256").update(question).digest()));
}

if (process.argv[2] === "serve") {
  createServer({ allowHalfOpen: true }, (client) => client.pipe(createHash("sha256")).pipe(client)).listen(
    PATH,
    () => console.log("listening"),
  );
} else {
  const server = spawn(process.execPath, [process.argv[1], "serve"], { stdio: ["ignore", "pipe", 2] });
  await once(server.stdout, "data");
  keepWorking(ask, ask, ask, ask);
}
