"use strict";
// Text from users and models is always inserted as text, never as HTML, so it cannot run as code.

const ALTERNATIVES = 5;
const FULL_SURPRISE = 10; // a token with a log-probability of -10 or less gets the strongest colour
const $ = (selector, root = document) => root.querySelector(selector);
const percent = (share) => share < 0.0005 ? "<0.1%" : `${(100 * share).toFixed(1)}%`;
const INVISIBLE = /(?![ \n])[\p{Z}\p{Cc}\p{Default_Ignorable_Code_Point}]/gu;
const codePoint = (character) => `‹U+${character.codePointAt(0).toString(16).toUpperCase().padStart(4, "0")}›`;
const showInvisible = (text) => text.replaceAll("\t", "⇥").replace(INVISIBLE, codePoint);
const showSpaces = (text) => showInvisible(text).replaceAll(" ", "·").replaceAll("\n", "↵");

function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), { className });
  made.append(...children);
  return made;
}

function shareRow(name, share, ...more) {
  const bar = element("div", "");
  bar.style.setProperty("--share", share);
  const figures = [percent(share), ...more].map((text) => element("td", "", text));
  return element("tr", "", element("td", "", ...name), element("td", "bar", bar), ...figures);
}

// Requests

const LABELS = { max_tokens: "Tokens", temperature: "Temperature", labels: "Choices", prompt: "The text" };

/** Rewords an API error for the page, whose user cannot set the fields that the API's advice names. */
function explain({ message, param }) {
  const [, limit, needed] = message.match(/maximum context length is (\d+) tokens.*? needs ([^.]+)\./) ?? [];
  if (limit) return `This is too long: it needs ${needed} tokens, and the context holds ${limit}.`;
  if (message.includes("without an upstream")) return "Generating needs llama-server, and scoreproxy was started without one.";
  if (param === "model") return "Choose a model by opening /scoreproxy/models/NAME/scoreproxy/.";
  return message.replace(/^(item |prompts\.)\d+: /, "").replace(/^\w+/, (word) => word === param && LABELS[word] || word);
}

/** If scoreproxy or llama-server refuses the request, the error's `cause` is the HTTP status. */
async function request(path, body, signal) {
  const key = sessionStorage.getItem("key");
  // The path is relative because the page may be under a prefix, such as /scoreproxy/models/NAME/.
  const response = await fetch(`../${path}`, {
    method: body ? "POST" : "GET",
    body: body && JSON.stringify(body),
    headers: key ? { Authorization: `Bearer ${key}` } : {},
    signal,
  }).catch(() => {
    throw new Error("scoreproxy does not answer. Check that it is still running.");
  });
  // Only these two answers say whether the key is right. After a 502, for example, nobody has checked it.
  if (response.ok || response.status === 401) $("#unlock").hidden = response.ok;
  if (response.ok) return response;
  if (response.status === 401) throw new Error(key ? "That key was refused." : "Enter the API key first.", { cause: 401 });
  const error = (await response.json().catch(() => null))?.error;
  throw new Error(error?.message ? explain(error) : `The server answered ${response.status}.`, { cause: error?.code });
}

const ask = async (...parts) => (await request(...parts)).json();

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  const read = () => reader.read().catch(() => ({ done: true }));
  let unfinished = "";
  for (let part = await read(); !part.done; part = await read()) {
    const lines = (unfinished + part.value).split("\n");
    unfinished = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const event = JSON.parse(line.slice(6));
      if (event.error) throw new Error(explain(event.error));
      yield event;
    }
  }
  throw new Error("The connection broke before the text was finished.");
}

// Tokens

const GRAPHEMES = new Intl.Segmenter();
const NO_WIDTH = /^(?![\n\t])[\p{Cc}\p{Default_Ignorable_Code_Point}]+$/u;
const entriesOf = new WeakMap();
const continuesCharacter = ({ token }) => /^bytes:\\x[89ab]/.test(token);

/**
 * Draws a text with a coloured box for each token. The tokens of one character, such as an emoji,
 * share a box. A stream may send text before its scores; that text stays grey until they arrive.
 */
class ScoredText {
  constructor(form, label, ...given) {
    Object.assign(this, { form, label });
    this.characters = []; // an array, because the API's offsets count code points and a string does not
    this.boxed = 0; // how many of the characters are in boxes
    this.open = []; // the tokens of the next box, which is drawn once we know where its text ends
    this.sign = ""; // the last grapheme so far, which the next box may go on with
    this.counts = { scored: 0, unscored: 0, nats: 0 };
    this.waiting = element("span", "given");
    $(".tokens", form).replaceChildren(...given, this.waiting);
    this.summarise();
    showResult(form);
  }

  add({ text, logprobs, finish_reason }) {
    for (const character of text) this.characters.push(character);
    logprobs?.text_offset.forEach((offset, index) => {
      const [token, logprob] = [logprobs.tokens[index], logprobs.token_logprobs[index]];
      const entry = { token, logprob, offset, top: logprobs.top_logprobs[index] };
      if (offset > this.open.at(-1)?.offset && !continuesCharacter(entry)) this.closeBox(offset);
      this.open.push(entry);
      this.counts[logprob === null ? "unscored" : "scored"] += 1;
      this.counts.nats -= logprob;
    });
    // Late scores arrive without text. Their last box stays open, since its end is the next token's offset.
    if ((text && logprobs) || finish_reason) this.closeBox(this.characters.length);
    this.waiting.textContent = this.characters.slice(this.boxed).join("");
    this.summarise();
  }

  closeBox(end) {
    if (!this.open.length) return;
    const text = this.characters.slice(this.boxed, end).join("");
    this.isCut = !text && this.open.every(({ token }) => !token || token.startsWith("bytes:"));
    const box = element("span", "token", text.replaceAll("\n", "↵\n") || (this.isCut ? "⋯" : "∎"));
    // A browser draws a flag or a family as one sign, in its first box, and the others have no width.
    const signs = [...GRAPHEMES.segment(this.sign + text)];
    const isInside = signs.every(({ index }) => index < this.sign.length) && text;
    box.classList.toggle("apart", Boolean(isInside) || NO_WIDTH.test(text));
    this.sign = signs.at(-1)?.segment.slice(-64) ?? "";
    const nats = -this.open.reduce((sum, entry) => sum + entry.logprob, 0);
    box.style.setProperty("--surprise", Math.min(nats / FULL_SURPRISE, 1));
    box.classList.toggle("unscored", this.open.some((entry) => entry.logprob === null));
    box.tabIndex = entriesOf.has(this.waiting.previousSibling) ? -1 : 0;
    entriesOf.set(box, this.open);
    this.waiting.before(box);
    [this.open, this.boxed] = [[], end];
  }

  summarise() {
    const { scored, unscored, nats } = this.counts;
    const perplexity = element("b", "", scored ? Math.exp(nats / scored).toFixed(2) : "–");
    const missing = unscored ? ` · ${unscored} without a score` : "";
    const bits = scored ? ` · ${(nats / scored / Math.LN2).toFixed(2)} bits per token` : "";
    $(".summary", this.form).replaceChildren(this.label, perplexity, ` · ${scored} token${scored === 1 ? "" : "s"} scored${missing}${bits}`);
  }
}

// Alternatives

const WHOLE_CHARACTER_OR_BYTE = /[0-7].|[cd].[89ab].|e.(?:[89ab].){2}|f.(?:[89ab].){3}|../g;
const MARGIN = 8; // pixels
let described = null; // the box whose alternatives are open

/** Spells a token for display. Spaces become visible, and the bytes of a partial character become ‹F0 9F›. */
function readable(key) {
  let text = key;
  if (key.startsWith("bytes:")) {
    text = key.slice(6).replaceAll("\\x", "").replace(WHOLE_CHARACTER_OR_BYTE, (hex) => {
      const character = new TextDecoder().decode(Uint8Array.from(hex.match(/../g), (byte) => parseInt(byte, 16)));
      return character.includes("\ufffd") ? hex.toUpperCase().replace(/../g, "‹$&›") : character;
    });
  }
  return showSpaces(text).replace(/(?<=‹\w\w)›‹/g, " ");
}

function alternativesOf({ token, top }, index, parts) {
  const part = element("div", "part");
  if (parts.length > 1) part.append(element("p", "hint", `Token ${index + 1} of ${parts.length}`));
  if (!top) {
    const isFirst = !described.previousSibling && !index;
    part.append(element("p", "", isFirst ? "No score: nothing comes before this token." : "No score could be found for this token."));
    return part;
  }
  const rows = Object.entries(top).sort((a, b) => b[1] - a[1]).map(([key, logprob]) => {
    const row = shareRow([readable(key)], Math.exp(logprob), logprob.toFixed(2));
    row.classList.toggle("actual", key === token);
    return row;
  });
  part.append(element("table", "", ...rows));
  return part;
}

/** Shows the alternatives next to a token's box, inside the window. Hides them if `target` is no such box. */
function showAlternatives(target) {
  const tip = $("#alternatives");
  described?.removeAttribute("aria-describedby");
  described = entriesOf.has(target) && target.isConnected ? target : null;
  const { left, top, bottom } = described?.getBoundingClientRect() ?? {};
  const { clientWidth, clientHeight } = document.documentElement;
  tip.hidden = !described || bottom <= 0 || top >= clientHeight;
  if (tip.hidden) return;
  target.setAttribute("aria-describedby", tip.id);
  tip.replaceChildren(...entriesOf.get(target).map(alternativesOf));
  tip.style.left = tip.style.top = "0";

  const [above, below] = [top - 2 * MARGIN, clientHeight - bottom - 2 * MARGIN];
  // If the list fits neither above nor below the token, drop its least likely rows until it does.
  for (let kept = ALTERNATIVES; kept >= 0 && tip.scrollHeight > Math.max(above, below); kept--) {
    for (const table of tip.querySelectorAll("table")) table.querySelectorAll("tr:not(.actual)")[kept]?.remove();
  }
  const inside = (start, size, room) => `${Math.max(Math.min(start, room - size - MARGIN), MARGIN)}px`;
  const start = tip.offsetHeight <= below ? bottom + MARGIN : top - MARGIN - tip.offsetHeight;
  tip.style.top = inside(start, tip.offsetHeight, clientHeight);
  tip.style.left = inside(left, tip.offsetWidth, clientWidth);
}

// The three forms

async function score(form, signal) {
  const body = { prompt: $("#text").value, echo: true, logprobs: ALTERNATIVES, max_tokens: 0 };
  const reply = await ask("v1/completions", body, signal);
  new ScoredText(form, "Perplexity ").add(reply.choices[0]);
}

// Zero-width characters and direction marks come along when text is copied. `trim` leaves those.
const STRAY = /[\s\u00ad\u180e\u200b-\u200f\u202a-\u202e\u2060-\u2069]/u;
const UNSPACED = /[\p{scx=Han}\p{scx=Hiragana}\p{scx=Katakana}\p{sc=Thai}\p{sc=Lao}\p{sc=Khmer}\p{sc=Myanmar}\uff01-\uff65]/u;

function trimmed(text) {
  const characters = [...text];
  const isText = (character) => !STRAY.test(character);
  return characters.slice(characters.findIndex(isText), characters.findLastIndex(isText) + 1).join("");
}

/** Whether the chat template puts a space between its prompt and an answer, as after "Assistant:". */
async function startsWithSpace(signal) {
  const rendered = async (messages, add_generation_prompt) => {
    const { tokens } = await ask("tokenize", { messages, add_generation_prompt, add_special_tokens: false }, signal);
    return (await ask("detokenize", { tokens }, signal)).prompt;
  };
  const messages = [{ role: "user", content: "Q" }, { role: "assistant", content: "A" }];
  return (await rendered(messages, false)).startsWith(`${await rendered(messages.slice(0, 1), true)} A`);
}

const dataUrl = (file) => new Promise((resolve, reject) => {
  const onerror = () => reject(new Error("The picture could not be read. Choose it again."));
  Object.assign(new FileReader(), { onload: ({ target }) => resolve(target.result), onerror }).readAsDataURL(file);
});

async function rank(form, signal) {
  const question = trimmed($("#question").value);
  const choices = [...new Set($("#choices").value.split("\n").map(trimmed))].filter(Boolean);
  if (!choices.length) throw new Error("Write at least one choice.");
  let joint = question && $("#joint").value;
  const [file] = $("#picture").files;
  const url = file && await dataUrl(file);
  // With a picture the question is a user's message, and each choice starts the model's turn.
  const chat = url && [{ role: "user", content: [{ type: "image_url", image_url: { url } }, { type: "text", text: question }] }];
  if (joint === "auto") joint = UNSPACED.test([...question].at(-1)) ? "" : " ";
  if (chat && $("#joint").value === "auto") joint = await startsWithSpace(signal) ? " " : "";
  const start = question || chat ? {} : await ask("tokenizer_info", undefined, signal);
  const body = { prompts: [chat || question || start.bos_token || start.eos_token], labels: choices.map((choice) => joint + choice) };
  const { results: [{ logprobs, probabilities, mass }] } = await ask("scoreproxy/labels", body, signal).catch((error) => {
    error.message = error.message.replace(/label (\d+) has no tokens/, (_, index) => `the model has no tokens for ${showSpaces(choices[index])}`);
    throw error;
  });
  const order = [...choices.keys()].sort((a, b) => probabilities[b] - probabilities[a]);
  $("tbody", form).replaceChildren(...order.map((index) => {
    const text = [element("span", "given", showSpaces(joint)), showSpaces(choices[index])];
    return shareRow(text, probabilities[index], logprobs[index].toFixed(3));
  }));
  Object.assign($("#seen"), { src: url ?? "data:,", hidden: !url });
  // Of the question's spaces, only those that could go unnoticed are marked.
  $("#asked").textContent = showInvisible(question).replace(/ {2,}|^ | $/gm, showSpaces).replaceAll("\n", "↵\n");
  $("#mass").textContent = `Together these choices have ${percent(mass)} of the model's probability.`;
  showResult(form);
}

async function generate(form, signal) {
  const [prompt, max_tokens] = [$("#prompt").value, $("#length").valueAsNumber];
  const body = { prompt, max_tokens, temperature: $("#temperature").valueAsNumber, stream: true, logprobs: ALTERNATIVES };
  const response = await request("v1/completions", body, signal);
  const text = new ScoredText(form, "Perplexity (generated tokens only) ", element("span", "given", prompt));
  $("#ending").textContent = "";
  signal.onabort = () => $("#ending").append("You stopped it.");
  for await (const { choices: [choice], timings } of events(response)) {
    text.add(choice);
    const reason = {
      stop: "the model wrote its end token, shown as ∎, or a stop string",
      length: timings?.predicted_n < max_tokens ? "the context is full" : "it has as many tokens as you asked for",
    }[choice.finish_reason];
    const cut = text.isCut ? " ⋯ is the start of a character that was cut off." : "";
    if (reason) $("#ending").textContent = `It ended because ${reason}.${cut}`;
  }
}

function showResult(form) {
  Object.assign($("section", form), { hidden: false, className: "" });
}

function clearErrors() {
  for (const error of document.querySelectorAll(".error")) error.textContent = "";
}

for (const [name, action] of Object.entries({ score, rank, generate })) {
  const [form, result] = [$(`#${name}`), $(`#${name} section`)];
  // A result is dimmed as soon as it may not belong to the input above it.
  form.oninput = () => form.classList.add("edited");
  form.onsubmit = async (event) => {
    event.preventDefault();
    if (form.ariaBusy === "true") return;
    const stop = new AbortController();
    $(".working button", form).onclick = () => stop.abort();
    Object.assign(form, { ariaBusy: "true", className: "" });
    result.className = "old";
    $(".error", form).textContent = "";
    showAlternatives(null);
    await action(form, stop.signal).then(clearErrors, (error) => {
      if (!stop.signal.aborted) $(".error", form).textContent = error.message;
    });
    // After an error or Stop, the old result is hidden. Text that a stream has already sent stays.
    result.hidden = result.className === "old";
    form.ariaBusy = "false";
  };
}

$("#picture").onchange = () => { $("#no-picture").hidden = !$("#picture").files.length; };
$("#no-picture").onclick = () => {
  $("#picture").value = "";
  for (const type of ["input", "change"]) $("#picture").dispatchEvent(new Event(type, { bubbles: true }));
  $("#picture").focus();
};

// What is typed outlasts a reload, but not its tab, since it may be private.
for (const field of document.querySelectorAll("[role=tabpanel] :is(textarea, input:not([type=file]), select)")) {
  field.value = sessionStorage.getItem(`field ${field.id}`) ?? field.value;
  field.addEventListener("input", () => {
    sessionStorage.removeItem(`field ${field.id}`); // so that an older text does not come back if this one is too large
    try {
      sessionStorage.setItem(`field ${field.id}`, field.value);
    } catch {}
  });
}

// Tabs and keys

const tabs = [...document.querySelectorAll("[role=tab]")];
for (const chosen of tabs) {
  chosen.onclick = chosen.onfocus = () => {
    history.replaceState(null, "", `#${chosen.id.replace("tab-", "/")}`);
    for (const tab of tabs) {
      tab.ariaSelected = String(tab === chosen);
      tab.tabIndex = tab === chosen ? 0 : -1;
      $(`#${tab.getAttribute("aria-controls")}`).hidden = tab !== chosen;
    }
  };
}
tabs.find((tab) => location.hash === tab.id.replace("tab-", "#/"))?.click();

document.addEventListener("keydown", (event) => {
  const { target, key } = event;
  if (key === "Enter" && (event.ctrlKey || event.metaKey)) target.form?.requestSubmit();
  if (key === "Escape") showAlternatives(null);
  if (!target.matches(".token, [role=tab]")) return;
  const peers = [...target.parentElement.querySelectorAll("[tabindex], [role=tab]")];
  const here = peers.indexOf(target);
  const next = peers[{ ArrowLeft: here - 1, ArrowRight: here + 1, Home: 0, End: peers.length - 1 }[key]];
  if (!next) return;
  event.preventDefault();
  [target.tabIndex, next.tabIndex] = [-1, 0];
  next.focus();
});
// We avoid mouseover: it also fires when the page scrolls under a resting pointer, which would take
// the alternatives away from someone who is using the arrow keys.
for (const type of ["focusin", "mousemove", "pointerdown"]) {
  addEventListener(type, ({ target }) => target === described || showAlternatives(target));
}
for (const type of ["scroll", "resize"]) addEventListener(type, () => showAlternatives(described));

// The header

// If llama-server needs a key and cannot check it, the status route answers with an error.
const STATE_BY_ERROR = { 502: "down", 503: "loading", 504: "frozen" };
let previous = null;

/** Returns the error if the status could not be read. */
async function refreshHeader() {
  try {
    const status = await ask("scoreproxy/status");
    const now = { time: performance.now(), decoded: status.tokens_decoded };
    const rate = previous ? 1000 * Math.max(now.decoded - previous.decoded, 0) / (now.time - previous.time) : 0;
    previous = now;
    $("#status").textContent = (status.upstream ?? "up") === "up" ? "running" : `llama-server is ${status.upstream}`;
    $("#model").textContent = status.model?.split(/[/\\]/).pop() ?? "none yet";
    $("#engine").textContent = status.engine ?? "–";
    $("#model").title = status.model_path ?? "";
    $("#speed").textContent = `${Math.round(rate)} tokens/s`;
    $("#hits").textContent = `${Math.round(100 * status.tokens_cached / (status.tokens_requested || 1))}% of tokens`;
    $("#queue").textContent = status.queue_depth;
  } catch (error) {
    for (const figure of document.querySelectorAll("dd")) figure.textContent = "–";
    const state = STATE_BY_ERROR[error.cause];
    $("#status").textContent = state ? `llama-server is ${state}` : error.cause === 401 ? "locked" : "no connection";
    return error;
  } finally {
    $("#status").classList.toggle("alarm", $("#status").textContent !== "running");
  }
}

$("#unlock").onsubmit = async (event) => {
  event.preventDefault();
  // A pasted key can hold an invisible character, and fetch throws on a header that is not Latin-1.
  sessionStorage.setItem("key", $("#key").value.trim().replace(/[^ -~]/g, "?"));
  const error = await refreshHeader();
  clearErrors();
  if (!error) $("[aria-selected=true]").focus();
  else $("#unlock .error").append(error.cause === 401 ? "" : "The key could not be checked: ", error.message);
};

// Each poll waits for the last one. Otherwise slow answers would use up the browser's few connections.
(async function poll() {
  const isLocked = !$("#unlock").hidden && $("#status").textContent === "locked";
  if (!document.hidden && !isLocked) await refreshHeader();
  setTimeout(poll, 1500);
})();
