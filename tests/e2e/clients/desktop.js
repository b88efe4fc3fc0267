// Types into a terminal through the JS desktop SDK, and prints what came of it.
import { Sandbox } from "@e2b/desktop";

const desktop = await Sandbox.create({ resolution: [800, 600] });
await desktop.launch("xfce4-terminal");
// Not `xdotool search --sync`, which dies if a window goes while it walks the tree.
await desktop.commands.run("until xdotool getwindowfocus getwindowname | grep -q user@; do sleep 0.1; done");
await desktop.leftClick(200, 150);
await desktop.write("echo typed >out");
await desktop.press("enter");
const { stdout } = await desktop.commands.run("until [ -s out ]; do sleep 0.1; done; cat out");
const png = Buffer.from(await desktop.screenshot());
await desktop.stream.start();
const { x, y } = await desktop.getCursorPosition();
console.log(desktop.sandboxId, stdout, x, y, png.readUInt32BE(16), png.readUInt32BE(20));
process.exit(); // the SDK keeps its commands' streams open
