export function element<T extends Element = HTMLElement>(id: string): T {
  const found = document.querySelector<T>(`#${id}`);
  if (!found) throw new Error(`the page has no #${id}`);
  return found;
}

/** Strings become text nodes, never markup. */
export function create<Tag extends keyof HTMLElementTagNameMap>(
  tag: Tag,
  content: string | Node,
): HTMLElementTagNameMap[Tag] {
  const created = document.createElement(tag);
  created.append(content);
  return created;
}
