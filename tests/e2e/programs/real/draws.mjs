// Answers each line with one draw from every generator.
import crypto, { randomInt, randomUUID } from "node:crypto";
import { createInterface } from "node:readline";

const draw = () => ({
  uuid: randomUUID(),
  webUuid: crypto.webcrypto.randomUUID(),
  integer: randomInt(2 ** 47),
  bytes: crypto.randomBytes(16).toString("hex"),
  values: crypto.webcrypto.getRandomValues(new Uint32Array(4)).join(),
  ...(globalThis.Bun && {
    global: globalThis.crypto.randomUUID(),
    globalValues: globalThis.crypto.getRandomValues(new Uint8Array(16)).join(),
    timed: globalThis.Bun.randomUUIDv7().slice(19),
    timedBytes: globalThis.Bun.randomUUIDv7("base64").slice(12),
    nodeTimed: crypto.randomUUIDv7().slice(19),
  }),
  key: crypto.generateKeyPairSync("ed25519").privateKey.export({ format: "jwk" }).d,
});
createInterface(process.stdin).on("line", () => console.log(JSON.stringify(draw())));
