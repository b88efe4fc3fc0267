/** The files of db/examples, which build.mjs puts in. The first line of each is "-- Title: what it gives". */
declare const EXAMPLE_QUERIES: { name: string; sql: string }[];

const LATEST = `-- Latest nodes: the newest hundred, from every tree
SELECT id, kind, state, parent_id, depth, fork_ms, metadata
FROM nodes
ORDER BY created_at DESC
LIMIT 100;
`;

export const EXAMPLES = [{ name: "latest", sql: LATEST }, ...EXAMPLE_QUERIES].map(({ name, sql }) => {
  const [, title = name, summary = ""] = /^-- *([^:\n]+)(?:: *(.*))?/.exec(sql) ?? [];
  return { title, summary, sql };
});

export const FIRST_QUERY = LATEST;

/** The names of a query's `:name` parameters, leaving out what is quoted or commented. */
export function parametersOf(sql: string): string[] {
  const bare = sql.replace(/--.*|\/\*[\s\S]*?\*\/|'[^']*'|"[^"]*"/g, " ");
  return [...new Set(bare.match(/(?<=:)[A-Za-z_]\w*/g))];
}
