// A coding agent's loop: each command gets a new bubblewrap, so a branch meets every step of its start and its end.
import assert from "node:assert";
import { exec } from "node:child_process";
import { promisify } from "node:util";
import { keepWorking } from "./rounds.mjs";

const WRAPPER =
  "bwrap --new-session --die-with-parent --unshare-all --ro-bind / / --dev /dev --proc /proc --tmpfs /tmp";

async function runWrapped(round) {
  const command = `echo ${round} > /tmp/round; sleep 0.01; echo $$ $(id -u) $(cat /tmp/round) $(ls /tmp); touch ~/x 2>&-; echo $?`;
  const { stdout } = await promisify(exec)(`${WRAPPER} sh -c '${command}'`);
  assert.equal(stdout, `2 1000 ${round} round\n1\n`);
}
keepWorking(runWrapped);
