import type { RefObject } from "preact";
import { useEffect, useLayoutEffect, useState } from "preact/hooks";
import { connection } from "../server/connection";
import { messageOf } from "../state/notices";

export interface Loaded<Value> {
  value?: Value;
  failure?: string;
}

/** Loads again when an input changes or the connection returns, and shows the last answer meanwhile. */
export function useLoaded<Value>(load: () => Promise<Value>, inputs: unknown[]): Loaded<Value> {
  const [loaded, setLoaded] = useState<Loaded<Value>>({});
  const live = connection.value === "live";
  useEffect(() => {
    let wanted = live;
    if (wanted) {
      load().then(
        (value) => wanted && setLoaded({ value }),
        (error) => wanted && setLoaded({ failure: messageOf(error) }),
      );
    }
    return () => {
      wanted = false;
    };
  }, [live, ...inputs]);
  return loaded;
}

/** A number that grows every `ms` while the page is in view, or never if `ms` is false. */
export function useTick(ms: number | false): number {
  const [tick, setTick] = useState(0);
  useEffect(() => {
    if (!ms) return;
    const timer = setInterval(() => document.hidden || setTick((last) => last + 1), ms);
    return () => clearInterval(timer);
  }, [ms]);
  return tick;
}

export function useSize(element: RefObject<HTMLElement | null>): { width: number; height: number } {
  const [size, setSize] = useState({ width: 0, height: 0 });
  useLayoutEffect(() => {
    const observer = new ResizeObserver(([entry]) => entry && setSize(entry.contentRect));
    if (element.current) observer.observe(element.current);
    return () => observer.disconnect();
  }, [element]);
  return size;
}
