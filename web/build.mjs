/** Bundles the dashboard into the folder given as the argument. The ready-made queries come from db/examples. */
import { readdirSync, readFileSync } from "node:fs";
import { basename, join } from "node:path";
import { fileURLToPath } from "node:url";
import { build } from "esbuild";

const web = fileURLToPath(new URL(".", import.meta.url));
const folder = join(web, "../db/examples");
const examples = readdirSync(folder)
  .filter((file) => file.endsWith(".sql"))
  .map((file) => ({ name: basename(file, ".sql"), sql: readFileSync(join(folder, file), "utf8") }));

await build({
  entryPoints: [join(web, "src/app.tsx")],
  outdir: process.argv[2],
  define: { EXAMPLE_QUERIES: JSON.stringify(examples) },
  loader: { ".woff2": "dataurl" },
  bundle: true,
  minify: true,
  format: "esm",
  target: "es2022",
  logLevel: "warning",
});
