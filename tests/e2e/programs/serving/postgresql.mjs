// pgbench moves money without pause, and the books must balance in every view that a transaction gets.
import assert from "node:assert";
import { execFile, execSync, spawn } from "node:child_process";
import { promisify } from "node:util";
import { keepWorking } from "./rounds.mjs";

process.env.PATH = `${execSync("echo /usr/lib/postgresql/*/bin").toString().trim()}:${process.env.PATH}`;
process.env.PGHOST = "/tmp";
execSync(
  "initdb --no-sync -D cluster && pg_ctl -D cluster -l postgres.log -o '-k /tmp' start && createdb && pgbench -iq",
  { stdio: "ignore" },
);
for (const host of ["/tmp", "127.0.0.1"]) {
  const load = spawn("pgbench", ["-nh", host, "--rate", "100", "--time", "86400"], {
    stdio: ["ignore", 2, 2],
  });
  load.on("exit", () => assert.fail("pgbench ended"));
}

const AUDIT = `SELECT count(*), coalesce(sum(delta), 0) = ALL (
  SELECT sum(tbalance) FROM pgbench_tellers UNION SELECT sum(bbalance) FROM pgbench_branches) FROM pgbench_history`;
let committed = 0;

async function audit() {
  for (const before = committed; committed === before; ) {
    const [count, balances] = (await promisify(execFile)("psql", ["-Atc", AUDIT])).stdout.trim().split("|");
    assert(balances === "t" && Number(count) >= committed, `${count} after ${committed}: ${balances}`);
    committed = Number(count);
  }
}
keepWorking(audit);
