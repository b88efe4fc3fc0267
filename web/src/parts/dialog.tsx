import { signal } from "@preact/signals";
import type { ComponentChildren } from "preact";
import { useLayoutEffect, useRef } from "preact/hooks";

interface Props {
  title: string;
  children: ComponentChildren;
  /** Without one, the dialog can only be closed. */
  action?: { label: string; danger?: boolean; run(fields: FormData): void };
}

/** The open dialog, which the shell shows. */
export const dialog = signal<ComponentChildren>(null);

function Dialog({ title, children, action }: Props) {
  const element = useRef<HTMLDialogElement>(null);
  useLayoutEffect(() => element.current?.showModal(), []);

  function close(): void {
    element.current?.close();
    dialog.value = null;
  }

  function onSubmit(event: SubmitEvent): void {
    event.preventDefault();
    action?.run(new FormData(event.target as HTMLFormElement));
    close();
  }

  return (
    <dialog ref={element} aria-label={title} onCancel={close}>
      <form onSubmit={onSubmit}>
        <h2>{title}</h2>
        {children}
        <footer>
          <button type="button" onClick={close}>
            {action ? "Cancel" : "Close"}
          </button>
          {action && (
            <button type="submit" class={action.danger ? "primary danger" : "primary"}>
              {action.label}
            </button>
          )}
        </footer>
      </form>
    </dialog>
  );
}

export function ask(title: string, body: ComponentChildren, action?: Props["action"]): void {
  dialog.value = (
    <Dialog key={title} title={title} {...(action && { action })}>
      {body}
    </Dialog>
  );
}
