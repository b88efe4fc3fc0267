// The interpreter's JS SDK 1.x, whose runCode sends no token.
import { Sandbox } from "interpreter-1.5";

const sandbox = await Sandbox.create("python");
await sandbox.runCode("x = 41");
const again = await Sandbox.connect(sandbox.sandboxId);
const context = await again.createCodeContext();
console.log((await again.runCode("x + 1")).text);
console.log((await again.runCode("x", { context })).error.name);
console.log((await again.commands.run("echo ok")).stdout);
