// The JavaScript kernel. coppice_python.py describes the messages.
//
// Cells run in V8's REPL mode, as in a browser's console: await works at the top level, and a later cell
// may declare a name again. The inspector session is inside this process, and opens no port.
(() => {
  const { randomFillSync } = require("node:crypto");
  const { writeSync } = require("node:fs");
  const { Session } = require("node:inspector");
  const { Socket } = require("node:net");
  const { createInterface } = require("node:readline");
  const { inspect, types } = require("node:util");
  const vm = require("node:vm");

  const MAX_TEXT_BYTES = 16 * 1024 * 1024;
  const CUT_CHARACTERS = 1_000_000;
  const IMPORT = /\bimport\s*(?:([\w$*{][\w$\s,*{}]*?)\s*from\s*)?("[^"\n]*"|'[^'\n]*')|\bimport(?=\s*\()/g;
  const AsyncFunction = (async () => {}).constructor;

  const control = new Socket({ fd: 3 });
  const session = new Session();
  // What rewritten cells and the inspector call. A cell cannot import by itself, having no file.
  const hooks = { import: (name, options) => import(name, options), step: null, value: undefined };
  let count = 0;
  let sandboxEnv = {};
  let interrupt = () => {};

  // V8's generator cannot be reseeded in a child, so this one takes its place: sfc32.
  const seed = randomFillSync(new Uint32Array(4));
  function nextWord() {
    const word = (seed[0] + seed[1] + seed[3]++) >>> 0;
    seed[0] = seed[1] ^ (seed[1] >>> 9);
    seed[1] = seed[2] + (seed[2] << 3);
    seed[2] = ((seed[2] << 21) | (seed[2] >>> 11)) + word;
    return word;
  }
  Math.random = () => ((nextWord() >>> 11) * 2 ** 32 + nextWord()) / 2 ** 53;

  function writeSome(fd, bytes, offset) {
    try {
      return writeSync(fd, bytes, offset);
    } catch (error) {
      if (error.code !== "EAGAIN") throw error;
      Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, 1); // A millisecond's sleep.
      return 0;
    }
  }

  // An interrupt can stop a cell anywhere, which would leave a stream's own queue stuck for good.
  function writeDirectly(stream, fd) {
    stream.write = (chunk, ...rest) => {
      const bytes = typeof chunk === "string" ? Buffer.from(chunk, rest[0]) : chunk;
      for (let done = 0; done < bytes.length; ) done += writeSome(fd, bytes, done);
      if (typeof rest.at(-1) === "function") process.nextTick(rest.at(-1));
      return true;
    };
  }

  const send = (message) => control.write(`\n${JSON.stringify(message)}\n`);

  function printable(text, whole = false) {
    const fits = () =>
      text.length <= MAX_TEXT_BYTES && Buffer.byteLength(JSON.stringify(text)) <= MAX_TEXT_BYTES;
    const isCut = text.length > CUT_CHARACTERS && !(whole && fits());
    const kept = isCut ? `${text.slice(0, CUT_CHARACTERS)}... [cut from ${text.length} characters]` : text;
    return Buffer.from(kept).toString().replaceAll("\0", "\\x00");
  }

  function compiles(code) {
    try {
      return Boolean(new AsyncFunction(code));
    } catch {
      return false;
    }
  }

  function importAsCall(statement, clause, name) {
    if (!name) return "__coppice.import";
    const load = `await __coppice.import(${name})`;
    const first = clause?.match(/^[\w$]+/);
    const whole = clause?.match(/\*\s*as\s+([\w$]+)/);
    const members = clause?.match(/\{.*\}/s);
    const bindings = [
      first && `{ default: ${first[0]} }`,
      whole?.[1],
      members?.[0].replace(/\s+as\s+/g, ": ").replaceAll("\n", " "),
    ].filter(Boolean);
    const lines = statement.replace(/[^\n]/g, "");
    return `const ${bindings.map((names) => `${names} = ${load}`).join(", ") || `{} = ${load}`};${lines}`;
  }

  // The word may also be in a string or a comment. It is code if a keyword in its place would not compile.
  function rewriteImports(code) {
    const withKeywordAt = (place) =>
      code.replace(IMPORT, (found, _clause, name, at) => (at === place ? "export" : name ? ";" : found));
    return code.replace(IMPORT, (found, clause, name, at) =>
      compiles(withKeywordAt(at)) ? found : importAsCall(found, clause, name),
    );
  }

  function localValue({ objectId, unserializableValue, value }) {
    session.post("Runtime.evaluate", { expression: "__coppice", objectGroup: "cell" }, (_, { result }) =>
      session.post("Runtime.callFunctionOn", {
        objectId: result.objectId,
        functionDeclaration: "function (value) { this.value = value; }",
        arguments: [{ objectId, unserializableValue, value }],
      }),
    );
    return hooks.value;
  }

  // Resolves to the cell's value, or to what that promises.
  function evaluate(id, code) {
    return new Promise((resolve, reject) => {
      interrupt = () => reject(Object.assign(new Error("interrupted"), { name: "KeyboardInterrupt" }));
      const expression = `${rewriteImports(code)}\n//# sourceURL=cell-${count}`;
      const settle = (failure, answer) => {
        if (failure) interrupt();
        else if (answer.exceptionDetails) reject(localValue(answer.exceptionDetails.exception ?? {}));
        else resolve(localValue(answer.result));
      };
      hooks.step = () => {
        send({ id, type: "start", count }); // From here on, the server may interrupt.
        session.post(
          "Runtime.evaluate",
          { expression, replMode: true, awaitPromise: true, objectGroup: "cell" },
          (failure, answer) => setImmediate(settle, failure, answer),
        );
      };
      try {
        // A handler cannot run while the cell is busy, but this can stop it, up to its first await.
        vm.runInThisContext("__coppice.step()", { breakOnSigint: true });
      } catch {
        interrupt();
      }
    });
  }

  function describe(error) {
    const isError = types.isNativeError(error);
    const value = isError ? String(error.message) : inspect(error);
    const name = isError ? String(error.name) : "Error";
    const frames = isError ? String(error.stack).match(/^ +at .*\bcell-\d+:.*$/gm) : null;
    const traceback = [`${name}: ${value}`, ...(frames ?? [])].join("\n");
    return { name: printable(name), value: printable(value, true), traceback: printable(traceback) };
  }

  function setEnv(env) {
    for (const [name, value] of Object.entries(env)) {
      if (value === undefined) delete process.env[name];
      else process.env[name] = value;
    }
  }

  async function answer({ id, code, env = {}, sandbox_env: latest, settle }) {
    if (latest) {
      setEnv(Object.fromEntries(Object.entries(latest).filter(([name, text]) => sandboxEnv[name] !== text)));
      if (latest.E2B_SANDBOX_ID !== sandboxEnv.E2B_SANDBOX_ID) randomFillSync(seed);
      sandboxEnv = latest;
    }
    const outerEnv = Object.fromEntries(Object.keys(env).map((name) => [name, process.env[name]]));
    setEnv(env);
    count = settle ? 0 : count + 1;
    let outcome;
    try {
      const value = await evaluate(id, code);
      outcome =
        value === undefined ? {} : { result: printable(inspect(value, { maxStringLength: null }), true) };
    } catch (error) {
      outcome = describe(error);
    }
    setEnv(outerEnv);
    session.post("Runtime.releaseObjectGroup", { objectGroup: "cell" });
    send({ id, type: "end", ...outcome });
  }

  async function serve() {
    for await (const line of createInterface({ input: control })) {
      let request;
      try {
        request = JSON.parse(line);
      } catch {
        continue;
      }
      await answer(request);
    }
    process.exit();
  }

  delete process.env.coppice_javascript;
  Object.defineProperty(globalThis, "__coppice", { value: hooks });
  process.on("SIGINT", () => interrupt());
  process.on("uncaughtException", (error) => console.error("Uncaught", error));
  writeDirectly(process.stdout, 1);
  writeDirectly(process.stderr, 2);
  writeDirectly(control, 3);
  session.connect();
  serve();
})();
