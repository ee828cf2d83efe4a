"use strict";
// Text from users and models reaches the document through textContent only.

const ALTERNATIVES = 5;
const FULL_SURPRISE = 10; // nats at which a token has the strongest colour
const $ = (selector, root = document) => root.querySelector(selector);
const percent = (share) => share < 0.0005 ? "<0.1%" : `${(100 * share).toFixed(1)}%`;

function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), { className });
  made.append(...children);
  return made;
}

function shareRow(name, share, ...more) {
  const bar = element("div", "");
  bar.style.setProperty("--share", share);
  const figures = [percent(share), ...more].map((text) => element("td", "", text));
  return element("tr", "", element("td", "", name), element("td", "bar", bar), ...figures);
}

// Requests

const NO_ANSWER = "scoreproxy does not answer. Check that it is still running.";
const BROKEN_STREAM = "The connection broke before the text was finished.";
const LABELS = { max_tokens: "Tokens", temperature: "Temperature", items: "Choices", prompt: "The text" };

/** An error of the API in the words of this page, which lacks most of the API's fields. */
function explain({ message, param }) {
  const [, limit, needed] = message.match(/maximum context length is (\d+) tokens.*? needs ([^.]+)\./) ?? [];
  if (limit) return `This is too long: it needs ${needed} tokens, and the model takes ${limit}.`;
  if (message.includes("without an upstream")) {
    return "Generating needs llama-server, and scoreproxy runs without an upstream.";
  }
  if (param === "model") return "Choose a model by opening /scoreproxy/models/NAME/scoreproxy/.";
  return message.replace(/^item \d+: /, "").replace(/^\w+/, (word) => word === param && LABELS[word] || word);
}

async function request(path, body, signal) {
  const key = sessionStorage.getItem("key");
  // The page is at BASE/scoreproxy/, and BASE may name a router's model.
  const response = await fetch(`../${path}`, {
    method: body ? "POST" : "GET",
    body: body && JSON.stringify(body),
    headers: key ? { Authorization: `Bearer ${key}` } : {},
    signal,
  }).catch(() => {
    throw new Error(NO_ANSWER);
  });
  $("#unlock").hidden = response.status !== 401;
  if (response.ok) return response;
  if (response.status === 401) throw new Error(key ? "That key was refused." : "Enter the API key first.");
  const reply = await response.json().catch(() => null);
  throw new Error(reply?.error?.message ? explain(reply.error) : `The server answered ${response.status}.`);
}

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
  throw new Error(BROKEN_STREAM);
}

// Tokens

const entriesOf = new WeakMap();
const continuesCharacter = ({ token }) => /^bytes:\\x[89ab]/.test(token);

/** A text and its entries, which may come in parts. Tokens that share a character share a box. */
class ScoredText {
  constructor(form, ...given) {
    this.form = form;
    this.characters = []; // offsets count code points
    this.boxed = 0;
    this.open = []; // the entries of a box whose end is not known yet
    this.counts = { scored: 0, unscored: 0, nats: 0 };
    this.waiting = element("span", "given");
    $(".tokens", form).replaceChildren(...given, this.waiting);
    this.summarise();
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
    // Entries that come after their text have no text beside them.
    if ((text && logprobs) || finish_reason) this.closeBox(this.characters.length);
    this.waiting.textContent = this.characters.slice(this.boxed).join("");
    this.summarise();
  }

  closeBox(end) {
    if (!this.open.length) return;
    const text = this.characters.slice(this.boxed, end).join("");
    const box = element("span", "token", text.replaceAll("\n", "↵\n") || "∎");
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
    const details = [
      `${scored} tokens scored`,
      unscored && `${unscored} without a score`,
      scored && `${(nats / scored / Math.LN2).toFixed(2)} bits a token`,
    ];
    $(".summary", this.form).replaceChildren("Perplexity ", perplexity, ["", ...details.filter(Boolean)].join(" · "));
  }
}

// Alternatives

const WHOLE_CHARACTER_OR_BYTE = /[0-7].|[cd].[89ab].|e.(?:[89ab].){2}|f.(?:[89ab].){3}|../g;
const MARGIN = 8; // pixels
let described = null;

/** A token's key with its spaces visible, and with the parts of a character as ‹F0 9F›. */
function readable(key) {
  let text = key;
  if (key.startsWith("bytes:")) {
    text = key.slice(6).replaceAll("\\x", "").replace(WHOLE_CHARACTER_OR_BYTE, (hex) => {
      const character = new TextDecoder().decode(Uint8Array.from(hex.match(/../g), (byte) => parseInt(byte, 16)));
      return character.includes("\ufffd") ? hex.toUpperCase().replace(/../g, "‹$&›") : character;
    });
  }
  return text.replaceAll(" ", "·").replaceAll("\n", "↵").replace(/(?<=‹\w\w)›‹/g, " ");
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
    const row = shareRow(readable(key), Math.exp(logprob), logprob.toFixed(2));
    row.classList.toggle("actual", key === token);
    return row;
  });
  part.append(element("table", "", ...rows));
  return part;
}

/** Shows the alternatives of a token's box, wholly inside the window. Any other target hides them. */
function showAlternatives(target) {
  const tip = $("#alternatives");
  described?.removeAttribute("aria-describedby");
  described = entriesOf.has(target) && target.isConnected ? target : null;
  tip.hidden = !described;
  if (!described) return;
  target.setAttribute("aria-describedby", tip.id);
  tip.replaceChildren(...entriesOf.get(target).map(alternativesOf));
  tip.style.left = tip.style.top = "0";

  const { left, top, bottom } = target.getBoundingClientRect();
  const { clientWidth, clientHeight } = document.documentElement;
  const [above, below] = [top - 2 * MARGIN, clientHeight - bottom - 2 * MARGIN];
  // Where room is short, the least likely alternatives give way.
  for (let kept = ALTERNATIVES; kept >= 0 && tip.scrollHeight > Math.max(above, below); kept--) {
    for (const table of tip.querySelectorAll("table")) table.querySelectorAll("tr:not(.actual)")[kept]?.remove();
  }
  const inside = (start, size, room) => `${Math.max(Math.min(start, room - size - MARGIN), MARGIN)}px`;
  const start = tip.offsetHeight <= below ? bottom + MARGIN : top - MARGIN - tip.offsetHeight;
  tip.style.top = inside(start, tip.offsetHeight, clientHeight);
  tip.style.left = inside(left, tip.offsetWidth, clientWidth);
}

// The three forms

async function score(form) {
  const body = { prompt: $("#text").value, echo: true, logprobs: ALTERNATIVES, max_tokens: 0 };
  const reply = await (await request("v1/completions", body)).json();
  new ScoredText(form).add(reply.choices[0]);
}

async function rank(form) {
  const context = $("#question").value;
  const choices = $("#choices").value.split("\n").map((line) => line.trim()).filter(Boolean);
  if (!choices.length) throw new Error("Write at least one choice.");
  const continuations = choices.map((choice) => (/\S$/.test(context) ? " " : "") + choice);
  const reply = await (await request("scoreproxy/score", { items: [{ context, continuations }] })).json();
  const ranked = reply.results[0].map((result, index) => ({ ...result, choice: choices[index] }));
  ranked.sort((a, b) => b.logprob - a.logprob);
  const weight = (result) => Math.exp(result.logprob - ranked[0].logprob);
  const total = ranked.reduce((sum, result) => sum + weight(result), 0);
  $("tbody", form).replaceChildren(...ranked.map((result) =>
    shareRow(result.choice, weight(result) / total, result.logprob.toFixed(3), result.n_tokens)));
}

async function generate(form) {
  const [prompt, stop] = [$("#prompt").value, new AbortController()];
  const body = {
    prompt,
    stream: true,
    logprobs: ALTERNATIVES,
    max_tokens: $("#length").valueAsNumber,
    temperature: $("#temperature").valueAsNumber,
  };
  Object.assign($("#stop"), { disabled: false, onclick: () => stop.abort() });
  try {
    const response = await request("v1/completions", body, stop.signal);
    const text = new ScoredText(form, element("span", "given", prompt));
    showResult(form, true);
    for await (const { choices: [choice] } of events(response)) text.add(choice);
  } catch (error) {
    if (!stop.signal.aborted) throw error;
  } finally {
    $("#stop").disabled = true;
  }
}

function showResult(form, shown) {
  $("section", form).hidden = !shown;
  showLegend();
}

function clearErrors() {
  for (const error of document.querySelectorAll(".error")) error.textContent = "";
}

function showLegend() {
  $("#legend").hidden = !$("form:not([hidden]) section:not([hidden]) .tokens");
}

for (const [name, action] of Object.entries({ score, rank, generate })) {
  const form = $(`#${name}`);
  form.addEventListener("submit", async (event) => {
    event.preventDefault();
    if (form.ariaBusy === "true") return;
    form.ariaBusy = "true";
    $(".error", form).textContent = "";
    showAlternatives(null);
    const shownBefore = $(".tokens, tbody", form).lastChild;
    try {
      await action(form);
      clearErrors();
      showResult(form, true);
    } catch (error) {
      $(".error", form).textContent = error.message;
      // An older result would pass for this one's. What a broken stream did bring stays.
      showResult(form, $(".tokens, tbody", form).lastChild !== shownBefore);
    }
    form.ariaBusy = "false";
  });
}

// Tabs and keys

const tabs = [...document.querySelectorAll("[role=tab]")];
for (const chosen of tabs) {
  chosen.onclick = chosen.onfocus = () => {
    for (const tab of tabs) {
      tab.ariaSelected = String(tab === chosen);
      tab.tabIndex = tab === chosen ? 0 : -1;
      $(`#${tab.getAttribute("aria-controls")}`).hidden = tab !== chosen;
    }
    showLegend();
  };
}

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
document.addEventListener("focusin", (event) => showAlternatives(event.target));
// Not mouseover, which also fires when the page moves under a resting pointer.
document.addEventListener("mousemove", ({ target }) => target === described || showAlternatives(target));
for (const type of ["scroll", "resize"]) addEventListener(type, () => showAlternatives(described));

// The strip

let previous = null;

/** Returns the error, if there was one. */
async function refreshStrip() {
  try {
    const status = await (await request("scoreproxy/status")).json();
    const now = { time: performance.now(), decoded: status.tokens_decoded };
    const rate = previous ? 1000 * Math.max(now.decoded - previous.decoded, 0) / (now.time - previous.time) : 0;
    previous = now;
    $("#model").textContent = status.model?.split("/").pop() ?? "none yet";
    $("#model").title = status.model_path ?? "";
    $("#throughput").textContent = `${Math.round(rate)} tokens/s`;
    $("#hits").textContent = `${Math.round(100 * status.tokens_cached / (status.tokens_requested || 1))}%`;
    $("#queue").textContent = status.queue_depth;
  } catch (error) {
    $("#model").textContent = $("#unlock").hidden || error.message === NO_ANSWER ? "no connection" : "locked";
    return error;
  }
}

$("#unlock").addEventListener("submit", async (event) => {
  event.preventDefault();
  // fetch refuses a header that is not Latin-1, and a pasted key can bring such a character along.
  sessionStorage.setItem("key", $("#key").value.trim().replace(/[^ -~]/g, "?"));
  const error = await refreshStrip();
  clearErrors();
  if ($("#unlock").hidden) $("[aria-selected=true]").focus();
  else $("#unlock .error").textContent = error.message;
});

refreshStrip();
setInterval(() => document.hidden || !$("#unlock").hidden || refreshStrip(), 1500);
