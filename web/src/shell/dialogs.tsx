import { ask } from "../parts/dialog";
import { announce, report } from "../state/notices";
import { hrefTo } from "../state/route";

const KEYS = [
  ["1 2 3 4", "Tree, Compare, Timeline, SQL"],
  ["/", "Search; Enter goes to the next match"],
  ["← →", "Parent, first child"],
  ["↑ ↓", "Within a generation"],
  ["Enter", "Fold or unfold a fan-out"],
  ["+ - 0", "Zoom in, zoom out, fit"],
  ["p", "Pin the selected node"],
  ["Esc", "Leave a field, or clear the selection"],
  ["Ctrl Enter", "Run the query"],
  ["Shift Esc", "Leave the terminal"],
  ["t", "Switch theme"],
] as const;

export function showKeys(): void {
  ask(
    "Keyboard shortcuts",
    <dl class="keys">
      {KEYS.map(([keys, effect]) => (
        <div key={keys}>
          <dt>
            {keys.split(" ").map((key) => (
              <kbd key={key}>{key}</kbd>
            ))}
          </dt>
          <dd>{effect}</dd>
        </div>
      ))}
    </dl>,
  );
}

export function showViewLink(viewKey: string): void {
  const link = new URL(hrefTo({ key: viewKey }), location.href).href;
  const copy = () => navigator.clipboard.writeText(link).then(() => announce("Link copied"), report);
  ask(
    "Let others watch",
    <>
      <p>
        Whoever opens this link sees every tree, its output and its changed files, and can change nothing.
      </p>
      <input readOnly aria-label="Link" value={link} onFocus={(event) => event.currentTarget.select()} />
    </>,
    // Over plain HTTP, browsers offer the clipboard only to localhost.
    isSecureContext ? { label: "Copy", run: copy } : undefined,
  );
}
