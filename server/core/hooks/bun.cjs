// Bun also draws ahead for Web Crypto and for its own UUIDs. This is appended to Node's preload.
if (process.versions.bun) {
  // biome-ignore lint/style/useNodejsImportProtocol: Node 12 lacks it
  const { randomFillSync, randomUUID } = require("crypto");
  const webCrypto = Object.getPrototypeOf(globalThis.crypto);
  const { getRandomValues } = webCrypto;

  webCrypto.randomUUID = () => randomUUID();
  webCrypto.getRandomValues = function (array) {
    return randomFillSync(getRandomValues.call(this, array)); // The original checks the argument.
  };

  // The bytes before these hold the time, a counter and the variant.
  const redraw = (bytes) => randomFillSync(bytes, 9);
  const { randomUUIDv7 } = globalThis.Bun;
  if (randomUUIDv7)
    globalThis.Bun.randomUUIDv7 = (...given) => {
      const drawn = randomUUIDv7(...given);
      if (typeof drawn !== "string") return redraw(drawn);
      if (drawn.length === 36) return drawn.slice(0, 19) + randomUUID().slice(19);
      return redraw(Buffer.from(drawn, given[0])).toString(given[0]);
    };
}
