// Messages and the list of chats, as elements.

import { copyButton, element, markdown } from "./markdown.js";

const ENDINGS = { length: "The context is full.", stopped: "Stopped." };

function button(label, onclick, properties = {}) {
  return element("button", { type: "button", className: "quiet", onclick, ...properties }, [label]);
}

function picture(src) {
  return element("img", { src, alt: "An attached image" });
}

export function question(message, edit) {
  const text = element("div", { className: "text" }, [message.content]);
  const footer = element("footer", {}, [button("Edit", edit)]);
  return element("article", { className: "user", ariaLabel: "You" }, [...message.images.map(picture), text, footer]);
}

/** Images, as data URLs, that can still be removed. */
export class Attachments {
  constructor(holder, urls) {
    this.element = holder;
    this.set(urls);
  }

  set(urls) {
    this.urls = urls;
    const remove = (index) => button("Remove", () => this.set(urls.toSpliced(index, 1)));
    this.element.replaceChildren(...urls.flatMap((url, index) => [picture(url), remove(index)]));
  }
}

export function editor(message, send, cancel) {
  const field = element("textarea", { value: message.content, ariaLabel: "Edited message" });
  const attached = new Attachments(element("div", { className: "attached" }), message.images);
  const submit = () => send({ ...message, content: field.value, images: attached.urls });
  field.onkeydown = (event) => (event.key === "Escape" ? cancel() : onEnter(event, submit));
  const footer = element("footer", {}, [button("Cancel", cancel), button("Send again", submit)]);
  return element("article", { className: "user" }, [attached.element, field, footer]);
}

/** Shift-Enter starts a new line, and so does Enter on a touch screen. */
export function onEnter(event, action) {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing || matchMedia("(pointer: coarse)").matches) return;
  event.preventDefault();
  action();
}

export class Answer {
  #thinking = element("div", { className: "thinking" });
  #folded = element("details", {}, [element("summary", {}, ["Thinking"]), this.#thinking]);
  #text = element("div", { className: "answer" });
  #footer = element("footer");
  element = element("article", { className: "assistant", ariaLabel: "Reply" }, [this.#folded, this.#text, this.#footer]);

  constructor(message, retry) {
    Object.assign(this, { message, retry });
  }

  /** Blocks that have not changed stay in place, so that they can be selected while the rest arrives. */
  draw(isBusy = false) {
    const { content, thinking, ending, error, model, speeds } = this.message;
    this.element.ariaBusy = isBusy ? "true" : null;
    this.#folded.hidden = !thinking;
    this.#thinking.textContent = thinking;
    const blocks = markdown(content), old = [...this.#text.children];
    let same = 0;
    while (same < old.length && old[same].isEqualNode(blocks[same] ?? null)) same++;
    for (const block of old.slice(same)) block.remove();
    for (const block of blocks.slice(same)) this.#text.append(block);
    const notes = [error && element("span", { className: "error" }, [`Error: ${error}`]), ENDINGS[ending]];
    const parts = [...notes, copyButton(content, "Copy"), button("Retry", this.retry), element("span", {}, [facts(model, speeds)])];
    this.#footer.replaceChildren(...(isBusy ? [] : parts.filter(Boolean)));
    return this.element;
  }
}

function facts(model, speeds) {
  if (!speeds) return model;
  const { prompt, cached, wait, generated, seconds } = speeds;
  const rate = generated > 1 && seconds > 0 ? ` at ${((generated - 1) / seconds).toFixed(1)} tokens/s` : "";
  return `${model} · ${prompt} prompt tokens (${cached} cached) in ${wait.toFixed(2)} s · ${generated} generated${rate}`;
}

export function listed(chat, isCurrent, open, remove) {
  const title = chat.messages[0].content.slice(0, 80).trim() || "An image";
  return element("li", {}, [
    button(title, open, { className: "quiet title", ariaCurrent: isCurrent ? "true" : null }),
    button("×", remove, { ariaLabel: `Delete ${title}` }),
  ]);
}
