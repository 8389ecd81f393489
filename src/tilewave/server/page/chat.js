// What the page does.

import * as client from "./client.js";
import * as storage from "./storage.js";
import * as view from "./view.js";

const MOST_IMAGE_BYTES = 20 * 2 ** 20;
const DRAW_MS = 50;
const SAVE_MS = 2000; // while a reply arrives

const $ = (id) => document.getElementById(id);
const setting = (name) => localStorage.getItem(`tilewave.${name}`) ?? "";
const keep = (name, value) => localStorage.setItem(`tilewave.${name}`, value);
const newChat = () => ({ id: storage.newId(), messages: [] });

const attached = new view.Attachments($("attached"), []); // for the next message
let chat = newChat();
let running = null; // the AbortController of the reply under way

function report(error) {
  $("notice").textContent = error.message ?? error;
  if (error.status === 401 && !$("settings").open) $("settings").showModal();
}

async function listModels() {
  try {
    const names = (await client.models(setting("key"))).map((model) => model.id);
    $("model").replaceChildren(...names.map((name) => new Option(name, name, false, name === setting("model"))));
    report(names.length ? "" : "There are no models on this machine yet. `tilewave run OWNER/NAME` fetches one.");
  } catch (error) {
    report(error);
  }
}

async function listChats() {
  const chats = (await storage.all()).sort((a, b) => b.time - a.time);
  const remove = async (one) => {
    if (!confirm("Delete this chat?")) return;
    if (one.id === chat.id) {
      chat.isDeleted = true;
      open(newChat());
    }
    await storage.remove(one);
    await listChats();
  };
  const item = (one) => view.listed(one, one.id === chat.id, () => open(one.id === chat.id ? chat : one), () => remove(one));
  $("chat-list").replaceChildren(...chats.map(item));
  return chats;
}

async function save(one) {
  if (one.isDeleted) return;
  await storage.save(one).catch((error) => report(`This browser could not keep the chat: ${error?.message}`));
  if (one === chat) keep("chat", one.id);
}

function open(one) {
  $("show-chats").ariaExpanded = "false";
  if (one !== chat) {
    stop();
    chat = one;
    keep("chat", one.id);
    draw();
    listChats();
  }
  $("draft").focus();
}

function draw() {
  const drawn = chat.messages.map((message, index) =>
    message.role === "user" ? view.question(message, () => edit(index)) : answerAt(index).draw(),
  );
  $("messages").replaceChildren(...drawn);
  $("scroller").scrollTop = $("scroller").scrollHeight;
}

function answerAt(index) {
  return new view.Answer(chat.messages[index], () => mayDrop(index + 1) && respond(chat.messages.slice(0, index)));
}

function mayDrop(first) {
  return first >= chat.messages.length || confirm("This drops the later messages of the chat.");
}

function hasContent(message) {
  return message.content.trim() || message.images.length;
}

function edit(index) {
  const message = chat.messages[index], shown = $("messages").children[index];
  const send = (edited) => hasContent(edited) && mayDrop(index + 2) && respond([...chat.messages.slice(0, index), edited]);
  const editor = view.editor(message, send, () => {
    editor.replaceWith(shown);
    shown.querySelector("button").focus();
  });
  shown.replaceWith(editor);
  editor.querySelector("textarea").focus();
}

function inApiForm({ role, content, thinking, images = [] }) {
  const parts = [...images.map((url) => ({ type: "image_url", image_url: { url } })), { type: "text", text: content }];
  return { role, content: images.length ? parts : content, ...(thinking && { reasoning_content: thinking }) };
}

function stop() {
  running?.abort();
  setRunning(null);
}

function setRunning(controller) {
  running = controller;
  if ([$("send"), $("stop"), document.body].includes(document.activeElement)) $("draft").focus();
  $("send").hidden = Boolean(running);
  $("stop").hidden = !running;
}

/** Make those the chat's messages, and add a reply. */
async function respond(messages) {
  stop();
  report("");
  const own = chat, controller = new AbortController();
  const reply = { role: "assistant", content: "", thinking: "", model: $("model").value, ending: "stopped" };
  own.messages = [...messages, reply];
  draw();
  setRunning(controller);
  const answer = answerAt(messages.length), scroller = $("scroller");
  $("messages").lastChild.replaceWith(answer.draw(true));
  const redraw = (isBusy) => {
    const follows = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 60;
    answer.draw(isBusy);
    if (follows) scroller.scrollTop = scroller.scrollHeight;
  };
  const timers = [setInterval(redraw, DRAW_MS, true), setInterval(save, SAVE_MS, own)];
  save(own).then(listChats);
  try {
    const system = setting("system").trim() ? [{ role: "system", content: setting("system") }] : [];
    await receive(reply, [...system, ...messages].map(inApiForm), controller.signal);
  } catch (error) {
    if (!controller.signal.aborted) Object.assign(reply, { error: error.message, ending: null });
    if (error.status === 401) report(error);
  }
  timers.forEach(clearInterval);
  await save(own);
  redraw(false);
  if (running === controller) setRunning(null);
  await listChats();
}

async function receive(reply, messages, signal) {
  const asked = performance.now();
  let first;
  for await (const { choices: [choice], usage } of client.reply(reply.model, messages, setting("key"), signal)) {
    const now = performance.now();
    first ??= now;
    reply.content += choice?.delta.content ?? "";
    reply.thinking += choice?.delta.reasoning_content ?? "";
    reply.ending = choice?.finish_reason ?? reply.ending;
    if (!usage) continue;
    const tokens = { prompt: usage.prompt_tokens, cached: usage.prompt_tokens_details.cached_tokens };
    reply.speeds = { ...tokens, generated: usage.completion_tokens, wait: (first - asked) / 1000, seconds: (now - first) / 1000 };
  }
}

function send() {
  const message = { role: "user", content: $("draft").value, images: attached.urls };
  if (running || !hasContent(message)) return;
  respond([...chat.messages, message]);
  $("draft").value = "";
  attached.set([]);
}

function attach(files) {
  for (const file of files) {
    if (!$("files").accept.split(",").includes(file.type) || file.size > MOST_IMAGE_BYTES) {
      report(`${file.name} is not a PNG, JPEG, WebP or GIF of up to 20 MiB.`);
      continue;
    }
    const reader = new FileReader();
    reader.onload = () => attached.set([...attached.urls, reader.result]);
    reader.readAsDataURL(file);
  }
}

function takeFiles(event, data) {
  if (!data.types.includes("Files") || (event.type === "paste" && data.types.includes("text/plain"))) return;
  event.preventDefault();
  attach(data.files);
}

$("composer").onsubmit = (event) => {
  event.preventDefault();
  send();
};
$("draft").onkeydown = (event) => (event.key === "Escape" ? stop() : view.onEnter(event, send));
$("stop").onclick = stop;
$("new-chat").onclick = () => open(newChat());
$("show-chats").onclick = () => ($("show-chats").ariaExpanded = String($("show-chats").ariaExpanded !== "true"));
$("model").onchange = () => keep("model", $("model").value);
$("attach").onclick = () => $("files").click();
$("files").onchange = () => {
  attach($("files").files);
  $("files").value = "";
};
$("draft").onpaste = (event) => takeFiles(event, event.clipboardData);
document.ondragover = document.ondrop = (event) => takeFiles(event, event.dataTransfer);
$("show-settings").onclick = () => $("settings").showModal();
$("settings").onclose = listModels;
for (const name of ["key", "system"]) {
  $(name).value = setting(name);
  $(name).oninput = () => keep(name, $(name).value);
}
window.onunhandledrejection = (event) => report(event.reason);

listModels();
const last = (await listChats()).find((one) => one.id === setting("chat"));
if (last && !chat.messages.length) open(last);
