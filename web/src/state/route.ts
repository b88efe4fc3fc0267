/** The URL's fragment holds all that is on screen, so that every view can be linked to and gone back to. */
import { signal } from "@preact/signals";

type Field = "view" | "node" | "tab" | "file" | "q" | "open" | "of" | "pins" | "root" | "t" | "sql" | "args";
export type Route = { [Name in Field]?: string | undefined };

const KEY_ITEM = "coppice-key";
/** Safari throws if the address is rewritten more than 100 times in ten seconds. */
const REWRITE_DELAY_MS = 150;

let rewrite: number | undefined;
let amendedAt = "";

function fragment(): URLSearchParams {
  return new URLSearchParams(location.hash.slice(1));
}

/** Moves the key out of the address bar, where a shared screen would give it away. */
function takeKey(): string | null {
  const fields = fragment();
  const offered = fields.get("key");
  if (offered !== null) {
    sessionStorage.setItem(KEY_ITEM, offered);
    fields.delete("key");
    history.replaceState(null, "", `#${fields}`);
  }
  return sessionStorage.getItem(KEY_ITEM);
}

export const key = takeKey();
export const route = signal<Route>(Object.fromEntries(fragment()));

/** The present address with some fields changed. An empty field is left out. */
export function hrefTo(changes: Route & { key?: string | undefined }): string {
  const fields = Object.entries({ ...route.value, ...changes }).filter(([, value]) => value);
  return `#${new URLSearchParams(fields as [string, string][])}`;
}

function rewriteAddress(): void {
  if (rewrite === undefined) return;
  clearTimeout(rewrite);
  rewrite = undefined;
  // A link may have been followed, whose hashchange is still to come.
  if (location.hash === amendedAt) history.replaceState(null, "", hrefTo({}));
}

/** A step that the Back button undoes. */
export function go(changes: Route): void {
  rewriteAddress();
  if (hrefTo(changes) === hrefTo({})) return;
  history.pushState(null, "", hrefTo(changes));
  route.value = Object.fromEntries(fragment());
}

/** A change too small for the history, such as a keystroke. */
export function amend(changes: Route): void {
  route.value = Object.fromEntries(new URLSearchParams(hrefTo(changes).slice(1)));
  amendedAt = location.hash;
  rewrite ??= setTimeout(rewriteAddress, REWRITE_DELAY_MS);
}

/** Some fields hold a list of IDs. */
export function listOf(field: string | undefined): string[] {
  return field ? field.split(".") : [];
}

export function toggled(field: string | undefined, id: string): string {
  const list = listOf(field);
  return (list.includes(id) ? list.filter((each) => each !== id) : [...list, id]).join(".");
}

addEventListener("hashchange", () => {
  if (fragment().has("key")) location.reload();
  else route.value = Object.fromEntries(fragment());
});
