/** One subscription for each sandbox whose output is on screen, however many times it is shown. */
import { signal } from "@preact/signals";
import { useEffect, useState } from "preact/hooks";
import { call, connection, listen, tell } from "../server/connection";
import { fromBase64 } from "../server/protocol";
import { messageOf } from "./notices";
import { Transcript } from "./transcript";

const REDRAW_MS = 60;

const feeds = new Map<string, Feed>();

class Feed {
  readonly transcript = new Transcript();
  readonly version = signal(0);
  readonly failure = signal("");
  readers = 0;
  /** Data that comes before the server's reply belongs to an earlier subscription. */
  accepted = false;
  private lastSeq: number | undefined;
  private redraw: number | undefined;

  constructor(private readonly id: string) {}

  async subscribe(): Promise<void> {
    this.accepted = false;
    this.failure.value = "";
    try {
      await call("output.subscribe", {
        sandbox_id: this.id,
        ...(this.lastSeq && { after_seq: this.lastSeq }),
      });
      this.accepted = true;
    } catch (error) {
      if (connection.peek() === "live") this.failure.value = messageOf(error);
    }
  }

  write(seq: number, stream: string, data: string): void {
    this.lastSeq = seq;
    this.transcript.write(stream, fromBase64(data));
    this.changed();
  }

  changed(): void {
    this.redraw ??= setTimeout(() => {
      this.redraw = undefined;
      this.version.value++;
    }, REDRAW_MS);
  }
}

listen("output.data", ({ sandbox_id, seq, stream, data }) => {
  const feed = feeds.get(sandbox_id);
  if (feed?.accepted) feed.write(seq, stream, data);
});
listen("output.gap", ({ sandbox_id }) => {
  const feed = feeds.get(sandbox_id);
  if (!feed?.accepted) return;
  feed.transcript.markGap();
  feed.changed();
});
connection.subscribe((state) => {
  if (state === "live") for (const feed of feeds.values()) void feed.subscribe();
});

/** Redraws the component as the sandbox prints. */
export function useOutput(id: string | undefined): { transcript: Transcript | undefined; failure: string } {
  const [feed, setFeed] = useState<Feed>();
  useEffect(() => {
    if (!id) return;
    const shared = feeds.get(id) ?? new Feed(id);
    feeds.set(id, shared);
    if (shared.readers++ === 0) void shared.subscribe();
    setFeed(shared);
    return () => {
      setFeed(undefined);
      if (--shared.readers > 0) return;
      feeds.delete(id);
      tell("output.unsubscribe", { sandbox_id: id });
    };
  }, [id]);
  void feed?.version.value;
  return { transcript: feed?.transcript, failure: feed?.failure.value ?? "" };
}
