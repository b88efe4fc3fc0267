// Node draws bytes ahead for UUIDs and integers, and the children of a fork would all use the same.
// Every version of Node loads this, so it keeps to old syntax.
// biome-ignore lint/style/useNodejsImportProtocol: Node 12 lacks it
const crypto = require("crypto");

const { randomInt, randomUUID, randomUUIDv7 } = crypto;
const INTEGERS = 0x1000000000000;

function drawBelow(range) {
  for (;;) {
    const drawn = crypto.randomBytes(6).readUIntBE(0, 6);
    if (drawn < INTEGERS - (INTEGERS % range)) return drawn % range;
  }
}

function drawInteger(...given) {
  const callback = typeof given[given.length - 1] === "function" ? given.pop() : undefined;
  randomInt(...given); // Checks the arguments.
  const [min, max] = given[1] === undefined ? [0, given[0]] : given;
  const value = min + drawBelow(max - min);
  return callback ? process.nextTick(callback, undefined, value) : value;
}

if (randomInt) crypto.randomInt = drawInteger;

if (randomUUIDv7)
  crypto.randomUUIDv7 = (options) => randomUUIDv7(options).slice(0, 19) + crypto.randomUUID().slice(19);

if (randomUUID) {
  crypto.randomUUID = (options) => randomUUID(Object.assign({}, options, { disableEntropyCache: true }));
  // The getter loads much, so the Web Crypto object is changed only once it is asked for.
  for (const [owner, name] of [[crypto, "webcrypto"], [globalThis, "crypto"]]) {
    const property = Object.getOwnPropertyDescriptor(owner, name);
    if (!property || !property.get) continue;
    const get = () => {
      const found = property.get.call(owner);
      if (found !== crypto) Object.getPrototypeOf(found).randomUUID = () => crypto.randomUUID();
      return found;
    };
    if (property.configurable) Object.defineProperty(owner, name, Object.assign({}, property, { get }));
    else get();
  }
}
