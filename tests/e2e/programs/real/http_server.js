// An HTTP server under load from its own client, over both kept and new connections.
const assert = require("node:assert");
const crypto = require("node:crypto");
const http = require("node:http");
const { buffer } = require("node:stream/consumers");
const zlib = require("node:zlib");

const PORT = 8000;
const LANES = 4;
let served = 0;
let answered = 0;
let goal = Number.POSITIVE_INFINITY;

const server = http.createServer((request, response) => {
  served++;
  request.pipe(zlib.createGzip()).pipe(response);
});

async function post(agent) {
  const body = crypto.randomBytes(100_000);
  const response = await new Promise((resolve, reject) => {
    http
      .request({ host: "127.0.0.1", port: PORT, method: "POST", agent }, resolve)
      .on("error", reject)
      .end(body);
  });
  assert(zlib.gunzipSync(await buffer(response)).equals(body));
  if (++answered === 20) console.log("ready");
}

async function load(_, lane) {
  const agent = new http.Agent({ keepAlive: lane % 2 === 0 });
  while (answered < goal) await post(agent);
}

process.stdin.once("data", () => {
  goal = answered + 40;
});
server.listen(PORT, "127.0.0.1", async () => {
  await Promise.all(Array.from({ length: LANES }, load));
  assert.equal(served, answered);
  console.log("passed");
});
