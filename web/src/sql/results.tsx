/** A query's rows. A value that is the ID of a node links to it in the tree. */
import { lookOf } from "../parts/appearance";
import { asText } from "../parts/format";
import { useLoaded } from "../parts/hooks";
import { Glyph, hrefToNode } from "../parts/marks";
import type { SqlResult, TreeNode } from "../server/protocol";
import { queryAll } from "../server/rest";

export const MOST_ROWS = 1000;
const LONGEST_CELL = 2000;
const MOST_LINKS = 10_000;
const MIGHT_BE_ID = /^[a-z0-9]{12,40}$/;

/** The database knows which values are IDs, even of nodes that have left the live tree. */
async function nodesAmong(rows: unknown[][]): Promise<Map<unknown, TreeNode>> {
  const ids = new Set(rows.flat().filter((value) => typeof value === "string" && MIGHT_BE_ID.test(value)));
  const nodes = await queryAll<TreeNode>(
    "SELECT id, kind, state, ended_at FROM nodes WHERE id IN (SELECT value FROM json_each(?)) ORDER BY id",
    MOST_LINKS,
    JSON.stringify([...ids].slice(0, MOST_LINKS)),
  );
  return new Map(nodes.map((node) => [node.id, node]));
}

function Cell({ value, node }: { value: unknown; node: TreeNode | undefined }) {
  if (value === null) return <td class="null">NULL</td>;
  if (typeof value === "number") return <td class="number">{value}</td>;
  const text = asText(value);
  if (!node) return <td>{text.length > LONGEST_CELL ? `${text.slice(0, LONGEST_CELL)}…` : text}</td>;
  return (
    <td>
      <a class="node-link" href={hrefToNode(node.id)}>
        <Glyph look={lookOf(node)} />
        {text}
      </a>
    </td>
  );
}

export function Results({ result }: { result: SqlResult }) {
  const rows = result.rows.slice(0, MOST_ROWS);
  const nodes = useLoaded(() => nodesAmong(rows), [result]).value;
  return (
    <table>
      <thead>
        <tr>
          {result.columns.map((name, column) => (
            <th key={column} class={rows.some((row) => typeof row[column] === "number") ? "number" : ""}>
              {name}
            </th>
          ))}
        </tr>
      </thead>
      <tbody>
        {rows.map((row, index) => (
          <tr key={index}>
            {row.map((value, column) => (
              <Cell key={column} value={value} node={nodes?.get(value)} />
            ))}
          </tr>
        ))}
      </tbody>
    </table>
  );
}
