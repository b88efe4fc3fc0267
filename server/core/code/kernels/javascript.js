// The JavaScript and TypeScript kernel. coppice_python.py describes the messages.
//
// Cells run in V8's REPL mode, as in a browser's console: await works at the top level, and a later cell
// may declare a name again. The inspector session is inside this process, and opens no port.
(() => {
  const { randomFillSync } = require("node:crypto");
  const { existsSync, realpathSync, writeSync } = require("node:fs");
  const { Session } = require("node:inspector");
  const Module = require("node:module");
  const { Socket } = require("node:net");
  const { basename, join } = require("node:path");
  const { pathToFileURL } = require("node:url");
  const { inspect, types } = require("node:util");
  const { promiseHooks } = require("node:v8");
  const vm = require("node:vm");

  const MAX_TEXT_BYTES = 16 * 1024 * 1024;
  const CUT_CHARACTERS = 1_000_000;
  const IMPORT = /\bimport\s*(?:([\w$*{][\w$\s,*{}]*?)\s*from\s*)?("[^"\n]*"|'[^'\n]*')|\bimport(?=\s*\()/g;
  const AsyncFunction = (async () => {}).constructor;

  const isTypeScript = process.env.coppice_language === "typescript";
  const sourceMaps = new Map(); // By cell, for TypeScript's tracebacks.
  const { resolve: findFile } = require;
  const localFolders = module.paths;
  // Collecting an unfinished cell's promise makes the inspector call back mid-collection, fatally.
  const unfinished = new Map();
  const control = new Socket({ fd: 3 });
  const session = new Session();
  // What rewritten cells and the inspector call. A cell cannot import by itself, having no file.
  const hooks = { import: importAnywhere, step: null, value: undefined };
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

  const packageOf = (name) => String(name).match(/^(@[^/]+\/)?\w[^/]*/)?.[0];

  // Node remembers for good that a package.json was missing, which would hide a package that is installed
  // after a failed require. So it is sent only to folders that have something of that name.
  const findPath = Module._findPath;
  Module._findPath = (name, folders, ...rest) => {
    const wanted = packageOf(name);
    const endings = ["", ...Object.keys(Module._extensions)];
    const holds = (folder) => endings.some((ending) => existsSync(join(folder, wanted + ending)));
    return findPath(name, wanted ? folders?.filter(holds) : folders, ...rest);
  };

  // Node's own import does not look in the global folders, where require finds what `npm install -g` put.
  async function importAnywhere(name, options) {
    try {
      return await import(name, options);
    } catch (error) {
      const wanted = error?.code === "ERR_MODULE_NOT_FOUND" && packageOf(name);
      const holds = (folder) => existsSync(join(folder, wanted));
      const found = wanted && !localFolders.some(holds) && Module.globalPaths.find(holds);
      if (!found) throw error;
      const folder = realpathSync(found);
      if (basename(folder) !== "node_modules") return import(pathToFileURL(findFile(name)), options);
      // A module in that folder gets what the package exports to importers, which require may not see.
      const neighbour = new Module(join(folder, "cell.cjs"));
      neighbour._compile("module.exports = (name, options) => import(name, options)", neighbour.id);
      return neighbour.exports(name, options);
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

  function withoutTypes(code) {
    if (!Module.stripTypeScriptTypes)
      throw new Error(`TypeScript needs Node 22.13 or later, and this sandbox has ${process.version}`);
    const { emitWarning } = process;
    process.emitWarning = () => {}; // That the function is experimental.
    try {
      const output = Module.stripTypeScriptTypes(code, { mode: "transform", sourceMap: true });
      const map = Buffer.from(output.slice(output.lastIndexOf(",") + 1), "base64");
      sourceMaps.set(`cell-${count}`, map.toString());
      return output.slice(0, output.lastIndexOf("//# sourceMappingURL="));
    } finally {
      process.emitWarning = emitWarning;
    }
  }

  function placeAsWritten(place, cell, line, column) {
    if (!sourceMaps.has(cell)) return place;
    const entry = new Module.SourceMap(JSON.parse(sourceMaps.get(cell))).findEntry(line - 1, column - 1);
    return "originalLine" in entry ? `${cell}:${entry.originalLine + 1}:${entry.originalColumn + 1}` : place;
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
      let expression;
      try {
        const script = isTypeScript ? withoutTypes(code) : code;
        expression = `${rewriteImports(script)}\n//# sourceURL=cell-${count}`;
      } catch (error) {
        send({ id, type: "start", count });
        throw error;
      }
      const settle = (failure, answer) => {
        unfinished.delete(id);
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
      // The first promise to be made is the cell's own.
      const stopWatching = promiseHooks?.onInit((promise) => {
        unfinished.set(id, promise);
        stopWatching();
      });
      try {
        // A handler cannot run while the cell is busy, but this can stop it, up to its first await.
        vm.runInThisContext("__coppice.step()", { breakOnSigint: true });
      } catch {
        interrupt();
      }
      stopWatching?.();
    });
  }

  function describe(error) {
    const isError = types.isNativeError(error);
    const value = isError ? String(error.message) : inspect(error);
    const name = isError ? String(error.name) : "Error";
    const frames = isError ? String(error.stack).match(/^ +at .*\bcell-\d+:.*$/gm) : null;
    const places = frames?.map((frame) => frame.replace(/\b(cell-\d+):(\d+):(\d+)/, placeAsWritten));
    // The stack of a syntax error in TypeScript begins with the line at fault.
    const excerpt =
      error?.code === "ERR_INVALID_TYPESCRIPT_SYNTAX" && error.stack.match(/^(:\d+\n.*?)\n\nSyntaxError/s);
    const traceback = [
      `${name}: ${value}`,
      ...(excerpt ? [`cell-${count}${excerpt[1]}`] : (places ?? [])),
    ].join("\n");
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

  // Node's readline would also end a line at U+2028, which JSON leaves as it is.
  async function* linesOf(stream) {
    let rest = "";
    for await (const chunk of stream.setEncoding("utf8")) {
      const lines = chunk.split("\n");
      lines[0] = rest + lines[0];
      rest = lines.pop();
      yield* lines;
    }
  }

  async function serve() {
    for await (const line of linesOf(control)) {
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
  delete process.env.coppice_language;
  Object.defineProperty(globalThis, "__coppice", { value: hooks });
  process.on("SIGINT", () => interrupt());
  process.on("uncaughtException", (error) => console.error("Uncaught", error));
  writeDirectly(process.stdout, 1);
  writeDirectly(process.stderr, 2);
  writeDirectly(control, 3);
  session.connect();
  serve();
})();
