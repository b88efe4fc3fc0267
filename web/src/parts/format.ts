const GROUPED = new Intl.NumberFormat("en");

export function count(number: number, one: string, many = `${one}s`): string {
  return `${GROUPED.format(number)} ${number === 1 ? one : many}`;
}

export function duration(ms: number): string {
  if (ms > 0 && ms < 0.1) return "< 0.1 ms";
  if (ms < 999.5) return `${ms.toFixed(ms < 10 && !Number.isInteger(ms) ? 1 : 0)} ms`;
  if (ms < 59_950) return `${(ms / 1000).toFixed(ms < 10_000 ? 2 : 1)} s`;
  const seconds = Math.round(ms / 1000);
  if (seconds < 3600) return `${Math.floor(seconds / 60)} min ${seconds % 60} s`;
  return `${Math.floor(seconds / 3600)} h ${Math.floor(seconds / 60) % 60} min`;
}

/** The time between two instants in Unix seconds. */
export function span(from: number, to: number): string {
  return duration(Math.max(0, Math.round(1000 * (to - from))));
}

export function size(bytes: number): string {
  const units = ["B", "KiB", "MiB", "GiB", "TiB"];
  const power = Math.min(units.length - 1, Math.floor(Math.log2(Math.max(1, bytes)) / 10));
  return `${(bytes / 1024 ** power).toFixed(power === 0 ? 0 : 1)} ${units[power]}`;
}

/** With the date, unless it is today's. */
export function clock(seconds: number): string {
  const time = new Date(1000 * seconds);
  return time.toDateString() === new Date().toDateString()
    ? time.toLocaleTimeString()
    : time.toLocaleString();
}

export function asText(value: unknown): string {
  return typeof value === "string" ? value : JSON.stringify(value);
}
