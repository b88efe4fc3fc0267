/** The one message at the foot of the page. */
import { signal } from "@preact/signals";

const SUCCESS_SHOWN_MS = 4000;

export const notice = signal<{ text: string; failure: boolean } | undefined>(undefined);

export function messageOf(error: unknown): string {
  return error instanceof Error ? error.message : String(error);
}

export function announce(text: string): void {
  const shown = { text, failure: false };
  notice.value = shown;
  setTimeout(() => {
    if (notice.value === shown) notice.value = undefined;
  }, SUCCESS_SHOWN_MS);
}

/** A failure stays until it is dismissed. */
export function report(error: unknown): void {
  notice.value = { text: messageOf(error), failure: true };
}
