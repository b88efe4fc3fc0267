/** One sandbox's output, in a read-only terminal. */
import { FitAddon } from "@xterm/addon-fit";
import { Terminal } from "@xterm/xterm";
import type { Connection } from "./connection";
import { element } from "./dom";

const OSC_HYPERLINK = 8;
// Unlike Terminal.reset, this takes its turn behind output that is still queued.
const RESET = "\x1bc\x1b[?25l";
const GAP_MARK = "\n\x1b[0;7m some output was skipped \x1b[0m\n";

export class OutputView {
  private readonly terminal = new Terminal({
    convertEol: true,
    disableStdin: true,
    cursorInactiveStyle: "none",
    fontFamily: getComputedStyle(document.documentElement).getPropertyValue("--mono"),
    fontSize: 12,
    lineHeight: 1.25,
    scrollback: 10_000,
    theme: { background: "#101613", foreground: "#dbe5de" },
  });
  private readonly note = element("output-note");
  /** Not accepted until the server replies: data before that belongs to an earlier subscription. */
  private subscription: { id: string; accepted: boolean } | undefined;

  constructor(private readonly connection: Connection) {
    const fit = new FitAddon();
    this.terminal.loadAddon(fit);
    this.terminal.parser.registerOscHandler(OSC_HYPERLINK, () => true);
    this.terminal.attachCustomKeyEventHandler(() => false);
    const screen = element("terminal");
    new ResizeObserver(() => {
      if (screen.clientWidth === 0) return;
      if (!this.terminal.element) this.terminal.open(screen);
      fit.fit();
    }).observe(screen);

    connection.on("output.data", ({ sandbox_id, data }) => {
      const bytes = Uint8Array.from(atob(data), (byte) => byte.charCodeAt(0));
      this.write(sandbox_id, bytes);
    });
    connection.on("output.gap", ({ sandbox_id }) => this.write(sandbox_id, GAP_MARK));
  }

  follow(id: string | undefined): void {
    if (id === this.subscription?.id) return;
    if (this.subscription) {
      // It fails only if the subscription has ended already.
      this.connection.call("output.unsubscribe", { sandbox_id: this.subscription.id }).catch(() => {});
    }
    this.subscription = undefined;
    element("output").hidden = id === undefined;
    if (id !== undefined) void this.subscribe(id);
  }

  /** For a new socket, which knows nothing of the last one's subscription. */
  resubscribe(): void {
    if (this.subscription) void this.subscribe(this.subscription.id);
  }

  private async subscribe(id: string): Promise<void> {
    const subscription = { id, accepted: false };
    this.subscription = subscription;
    this.terminal.write(RESET);
    this.note.textContent = "nothing yet";
    try {
      await this.connection.call("output.subscribe", { sandbox_id: id });
      subscription.accepted = true;
    } catch (error) {
      if (this.subscription === subscription) this.note.textContent = (error as Error).message;
    }
  }

  private write(id: string, data: string | Uint8Array): void {
    if (id !== this.subscription?.id || !this.subscription.accepted) return;
    this.note.textContent = "";
    this.terminal.write(data);
  }
}
