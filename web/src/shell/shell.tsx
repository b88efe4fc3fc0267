/** What surrounds every view: the header, notices and the keys that work everywhere. */
import { useEffect } from "preact/hooks";
import { CompareView } from "../compare/compare-view";
import { countLooks, describeLook } from "../parts/appearance";
import { dialog } from "../parts/dialog";
import { Glyph, Icon, IconButton } from "../parts/marks";
import { connection } from "../server/connection";
import { SqlView } from "../sql/sql-view";
import { forest, loaded, session } from "../state/live";
import { notice } from "../state/notices";
import { amend, go, hrefTo, route, toggled } from "../state/route";
import { toggleTheme } from "../state/theme";
import { TimelineView } from "../timeline/timeline-view";
import { TreeView } from "../tree/tree-view";
import { showKeys, showViewLink } from "./dialogs";
import { SignedOut } from "./welcome";

const TREE = { name: "", label: "Tree", View: TreeView };
const VIEWS = [
  TREE,
  { name: "compare", label: "Compare", View: CompareView },
  { name: "timeline", label: "Timeline", View: TimelineView },
  { name: "sql", label: "SQL", View: SqlView },
];
const CONNECTION_LABELS = {
  connecting: "Connecting",
  live: "Live",
  reconnecting: "Reconnecting",
  refused: "Signed out",
};

function currentView() {
  return VIEWS.find(({ name }) => name === route.value.view) ?? TREE;
}

function onKeyDown(event: KeyboardEvent): void {
  const target = event.target as HTMLElement;
  if (event.ctrlKey || event.metaKey || event.altKey || dialog.value) return;
  if (target.matches("textarea, select, input:not([type=range])")) {
    if (event.key === "Escape" && !target.closest(".xterm")) target.blur();
    return;
  }
  const { node, pins } = route.value;
  const view = VIEWS[Number(event.key) - 1];
  if (view) go({ view: view.name });
  else if (event.key === "/") {
    go({ view: "" });
    requestAnimationFrame(() => document.getElementById("search")?.focus());
  } else if (event.key === "?") showKeys();
  else if (event.key === "t") toggleTheme();
  else if (event.key === "p" && node) amend({ pins: toggled(pins, node) });
  else if (event.key === "Escape") go({ node: "", file: "" });
  else return;
  event.preventDefault();
}

function Totals() {
  const sandboxes = [...forest.value.nodes.values()].filter((node) => node.kind === "sandbox");
  return (
    <ul class="totals" aria-label="Sandboxes">
      {countLooks(sandboxes).map((counted) => (
        <li key={counted[0]}>
          <Glyph look={counted[0]} />
          {describeLook(counted)}
        </li>
      ))}
    </ul>
  );
}

function Header() {
  const viewKey = session.value?.view_key;
  return (
    <header class="top">
      <h1>
        <Icon name="logo" />
        Coppice
      </h1>
      <nav aria-label="Views">
        {VIEWS.map((view) => (
          <a
            key={view.name}
            href={hrefTo({ view: view.name })}
            aria-current={view === currentView() && "page"}
          >
            {view.label}
          </a>
        ))}
      </nav>
      <Totals />
      <div class="tools">
        {session.value?.can_act === false && <span class="badge">View only</span>}
        <p class="connection" role="status" data-state={connection.value}>
          {CONNECTION_LABELS[connection.value]}
        </p>
        {viewKey && <IconButton icon="share" label="View-only link" onClick={() => showViewLink(viewKey)} />}
        <IconButton icon="theme" label="Switch theme" onClick={toggleTheme} />
        <IconButton icon="help" label="Keyboard shortcuts" onClick={showKeys} />
      </div>
    </header>
  );
}

function Notice() {
  if (!notice.value) return null;
  return (
    <div class={notice.value.failure ? "notice bad" : "notice"} role="alert">
      <span>{notice.value.text}</span>
      <IconButton icon="close" label="Dismiss" onClick={() => (notice.value = undefined)} />
    </div>
  );
}

export function Shell() {
  const { label, View } = currentView();
  useEffect(() => {
    document.title = `${label} · Coppice`;
  }, [label]);
  useEffect(() => addEventListener("keydown", onKeyDown), []);
  return (
    <>
      <Header />
      {connection.value === "reconnecting" && (
        <p class="banner">The server is out of reach, so this may be out of date. Trying again…</p>
      )}
      <main>{connection.value === "refused" ? <SignedOut /> : loaded.value && <View />}</main>
      <Notice />
      {dialog.value}
    </>
  );
}
