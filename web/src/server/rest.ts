/** The native REST API, and the lineage through it. */
import { key } from "../state/route";
import type { SqlResult } from "./protocol";

export class Refusal extends Error {
  constructor(
    message: string,
    readonly status: number,
  ) {
    super(message);
  }
}

/** A GET, or a POST if there is a body. */
export async function request<Result>(path: string, body?: object): Promise<Result> {
  const reply = await fetch(`/v1/${path}`, {
    headers: { Authorization: `Bearer ${key}`, "Content-Type": "application/json" },
    ...(body && { method: "POST", body: JSON.stringify(body) }),
  });
  const answer = await reply.json();
  if (!reply.ok) throw new Refusal(answer.error, reply.status);
  return answer;
}

export function runSql(sql: string, params: object): Promise<SqlResult> {
  return request("sql", { sql, params });
}

function records<Row>({ columns, rows }: SqlResult): Row[] {
  return rows.map((row) => Object.fromEntries(columns.map((name, index) => [name, row[index]])) as Row);
}

export async function query<Row>(sql: string, ...params: unknown[]): Promise<Row[]> {
  return records(await runSql(sql, params));
}

/** Up to `limit` rows of an ordered query, in as many requests as the server's limits make necessary. */
export async function queryAll<Row>(sql: string, limit: number, ...params: unknown[]): Promise<Row[]> {
  let found: Row[] = [];
  for (;;) {
    const page = await runSql(`${sql} LIMIT ${limit - found.length} OFFSET ${found.length}`, params);
    found = found.concat(records<Row>(page));
    if (!page.truncated || page.rows.length === 0) return found;
  }
}
