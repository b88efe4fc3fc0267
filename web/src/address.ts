/** The URL's fragment: `key` signs the tab in, and `node` is the selection. */

const KEY_ITEM = "coppice-key";

function fragment(): URLSearchParams {
  return new URLSearchParams(location.hash.slice(1));
}

export function offersKey(): boolean {
  return fragment().has("key");
}

/** Moves the key out of the address bar, where a shared screen would give it away. */
export function takeKey(): string | null {
  const fields = fragment();
  const key = fields.get("key");
  if (key !== null) {
    sessionStorage.setItem(KEY_ITEM, key);
    fields.delete("key");
    history.replaceState(null, "", `#${fields}`);
  }
  return sessionStorage.getItem(KEY_ITEM);
}

export function selectedId(): string | null {
  return fragment().get("node");
}

export function selectNode(id: string): void {
  location.hash = `${new URLSearchParams({ node: id })}`;
}
