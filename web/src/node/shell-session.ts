/** A shell in a sandbox, and its screen. It outlives the tab that shows it, so that a reader can look around. */
import { signal } from "@preact/signals";
import { FitAddon } from "@xterm/addon-fit";
import { Terminal } from "@xterm/xterm";
import { call, connection, listen, tell } from "../server/connection";
import { fromBase64, toBase64 } from "../server/protocol";
import { messageOf } from "../state/notices";
import { themeValue } from "../state/theme";

const SIGHUP = 1;
const OSC_HYPERLINK = 8;
const MOST_SESSIONS = 8;
const INPUT_CHUNK_BYTES = 64 * 1024;

/** By sandbox, the least recently shown first. */
const sessions = new Map<string, ShellSession>();

export class ShellSession {
  /** Why there is no shell, once there is none. */
  readonly ending = signal("");
  private readonly screen = document.createElement("div");
  private readonly fitter = new FitAddon();
  private readonly terminal = new Terminal({
    fontFamily: themeValue("mono"),
    fontSize: 12,
    lineHeight: 1.2,
    minimumContrastRatio: 4.5,
    scrollback: 5000,
    theme: { background: themeValue("screen"), foreground: themeValue("screen-ink") },
  });
  private process: { sandbox_id: string; pid: number } | undefined;
  /** Settles once the shell has started, so that nothing typed before then is lost. */
  private started: Promise<void> | undefined;

  static of(sandboxId: string): ShellSession {
    const session = sessions.get(sandboxId) ?? new ShellSession(sandboxId);
    sessions.delete(sandboxId);
    sessions.set(sandboxId, session);
    if (sessions.size > MOST_SESSIONS) [...sessions.values()][0]?.close();
    return session;
  }

  private constructor(private readonly sandboxId: string) {
    const { terminal } = this;
    terminal.loadAddon(this.fitter);
    terminal.parser.registerOscHandler(OSC_HYPERLINK, () => true);
    terminal.attachCustomKeyEventHandler(({ key, shiftKey }) => {
      if (key !== "Escape" || !shiftKey) return true;
      terminal.blur();
      return false;
    });
    terminal.onData((text) => void this.send(new TextEncoder().encode(text)));
    terminal.onResize(
      ({ cols, rows }) => this.process && tell("terminal.resize", { ...this.process, cols, rows }),
    );
  }

  /** Returns the function that takes the screen away again. */
  mount(holder: HTMLElement): () => void {
    holder.append(this.screen);
    if (!this.terminal.element) this.terminal.open(this.screen);
    this.fitter.fit();
    if (!this.started) this.start();
    else if (this.ending.peek()) this.reattach();
    // Walking the tree by keyboard must not end up typing into a shell.
    if (!document.activeElement?.matches("[role=tree], input")) this.terminal.focus();
    const observer = new ResizeObserver(() => this.fitter.fit());
    observer.observe(holder);
    return () => {
      observer.disconnect();
      this.screen.remove();
    };
  }

  start(): void {
    const { cols, rows } = this.terminal;
    if (this.started) {
      this.terminal.reset();
      this.terminal.focus();
    }
    this.ending.value = "";
    this.process = undefined;
    this.started = call("terminal.open", { sandbox_id: this.sandboxId, cols, rows }).then(
      ({ pid }) => {
        this.process = { sandbox_id: this.sandboxId, pid };
      },
      (error) => this.end(messageOf(error)),
    );
  }

  /** After the socket was lost, or the sandbox was paused. */
  reattach(): void {
    if (!this.process) return;
    this.ending.value = "";
    call("command.attach", this.process).catch((error) => {
      if (connection.peek() === "live") this.ending.value = messageOf(error);
    });
  }

  write(pid: number, data: string): void {
    if (pid === this.process?.pid) this.terminal.write(fromBase64(data));
  }

  exited(pid: number, error: string | null): void {
    if (pid !== this.process?.pid) return;
    // The shell of a paused sandbox comes back with it.
    if (error) this.ending.value = error;
    else this.end("The shell has ended.");
  }

  close(): void {
    if (this.process) tell("command.signal", { ...this.process, signal: SIGHUP });
    sessions.delete(this.sandboxId);
    this.terminal.dispose();
  }

  private end(reason: string): void {
    this.process = undefined;
    this.ending.value = reason;
  }

  private async send(bytes: Uint8Array): Promise<void> {
    await this.started;
    for (let at = 0; this.process && at < bytes.length; at += INPUT_CHUNK_BYTES) {
      tell("command.input", { ...this.process, data: toBase64(bytes.subarray(at, at + INPUT_CHUNK_BYTES)) });
    }
  }
}

listen("command.output", ({ sandbox_id, pid, data }) => sessions.get(sandbox_id)?.write(pid, data));
listen("command.exit", ({ sandbox_id, pid, error }) => sessions.get(sandbox_id)?.exited(pid, error));
connection.subscribe((state) => {
  if (state === "live") for (const session of sessions.values()) session.reattach();
});
addEventListener("pagehide", () => {
  for (const session of sessions.values()) session.close();
});
