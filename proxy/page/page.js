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

async function request(path, body, signal) {
  const key = sessionStorage.getItem("key");
  // The page is at BASE/scoreproxy/, and BASE may name a router's model.
  const response = await fetch(`../${path}`, {
    method: body ? "POST" : "GET",
    body: body && JSON.stringify(body),
    headers: key ? { Authorization: `Bearer ${key}` } : {},
    signal,
  });
  $("#unlock").hidden = response.status !== 401;
  if (response.ok) return response;
  const reply = await response.json().catch(() => null);
  throw new Error(reply?.error?.message ?? `The server answered ${response.status}.`);
}

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (let part = await reader.read(); !part.done; part = await reader.read()) {
    const lines = (unfinished + part.value).split("\n");
    unfinished = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data: {"))) {
      const event = JSON.parse(line.slice(6));
      if (event.error) throw new Error(event.error.message);
      yield event;
    }
  }
}

// Tokens

const entriesOf = new WeakMap();

/** Shows a choice's tokens. Those that share a character share one box. Returns their scores. */
function appendTokens(box, { text, logprobs }, start) {
  const characters = [...text]; // offsets count code points
  const offsets = logprobs?.text_offset ?? [];
  if (!offsets.length) box.append(text);
  let entries = [];
  let from = 0;
  offsets.forEach((offset, index) => {
    entries.push({
      token: logprobs.tokens[index],
      logprob: logprobs.token_logprobs[index],
      top: logprobs.top_logprobs[index],
    });
    if (offsets[index + 1] === offset) return;
    const to = index + 1 < offsets.length ? offsets[index + 1] - start : characters.length;
    box.append(tokenBox(characters.slice(from, to).join(""), entries, !$(".token", box)));
    [entries, from] = [[], to];
  });
  return (logprobs?.token_logprobs ?? []).filter((logprob) => logprob !== null);
}

function tokenBox(text, entries, first) {
  const box = element("span", "token", text.replaceAll("\n", "↵\n") || "∎");
  const nats = -entries.reduce((sum, entry) => sum + entry.logprob, 0);
  box.style.setProperty("--surprise", Math.min(nats / FULL_SURPRISE, 1));
  box.tabIndex = first ? 0 : -1;
  entriesOf.set(box, entries);
  return box;
}

function summarise(form, scores) {
  const mean = -scores.reduce((sum, score) => sum + score, 0) / scores.length;
  const perplexity = element("b", "", scores.length ? Math.exp(mean).toFixed(2) : "–");
  const detail = scores.length ? ` · ${(mean / Math.LN2).toFixed(2)} bits a token` : "";
  $(".summary", form).replaceChildren("Perplexity ", perplexity, ` · ${scores.length} tokens scored${detail}`);
}

function alternativesTable({ token, top }) {
  if (!top) return element("p", "hint", "No score: nothing comes before this token.");
  const rows = Object.entries(top).sort((a, b) => b[1] - a[1]).map(([text, logprob]) => {
    const visible = text.replaceAll(" ", "·").replaceAll("\n", "↵");
    const row = shareRow(visible, Math.exp(logprob), logprob.toFixed(2));
    row.classList.toggle("actual", text === token);
    return row;
  });
  return element("table", "", ...rows);
}

function showAlternatives(target) {
  const tip = $("#alternatives");
  tip.hidden = !entriesOf.has(target);
  $("[aria-describedby]")?.removeAttribute("aria-describedby");
  if (tip.hidden) return;
  target.setAttribute("aria-describedby", tip.id);
  tip.replaceChildren(...entriesOf.get(target).map(alternativesTable));
  const { left, bottom } = target.getBoundingClientRect();
  const rightmost = document.documentElement.clientWidth - tip.offsetWidth - 8;
  tip.style.left = `${Math.max(Math.min(left, rightmost), 0) + scrollX}px`;
  tip.style.top = `${bottom + scrollY + 6}px`;
}

// The three forms

async function score(form) {
  const body = { prompt: $("#text").value, echo: true, logprobs: ALTERNATIVES, max_tokens: 0 };
  const reply = await (await request("v1/completions", body)).json();
  $(".tokens", form).replaceChildren();
  summarise(form, appendTokens($(".tokens", form), reply.choices[0], 0));
}

async function rank(form) {
  const context = $("#question").value;
  const choices = $("#choices").value.split("\n").map((line) => line.trim()).filter(Boolean);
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
  const [prompt, box, stop] = [$("#prompt").value, $(".tokens", form), new AbortController()];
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
    box.replaceChildren(element("span", "given", prompt));
    showResult(form, true);
    const scores = [];
    let length = 0;
    for await (const { choices: [choice] } of events(response)) {
      scores.push(...appendTokens(box, choice, length));
      length += [...choice.text].length;
      summarise(form, scores);
    }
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
    try {
      await action(form);
      showResult(form, true);
    } catch (error) {
      $(".error", form).textContent = error.message;
      showResult(form, false);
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
  if (key === "Escape") showAlternatives(document.body);
  if (!target.matches(".token, [role=tab]")) return;
  const peers = [...target.parentElement.querySelectorAll("[tabindex], [role=tab]")];
  const here = peers.indexOf(target);
  const next = peers[{ ArrowLeft: here - 1, ArrowRight: here + 1, Home: 0, End: peers.length - 1 }[key]];
  if (!next) return;
  event.preventDefault();
  [target.tabIndex, next.tabIndex] = [-1, 0];
  next.focus();
});
for (const type of ["mouseover", "focusin"]) {
  document.addEventListener(type, (event) => showAlternatives(event.target));
}

// The strip

let previous = null;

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
  } catch {
    $("#model").textContent = $("#unlock").hidden ? "no connection" : "locked";
  }
}

$("#unlock").addEventListener("submit", async (event) => {
  event.preventDefault();
  // fetch refuses a header that is not Latin-1, and a pasted key can bring such a character along.
  sessionStorage.setItem("key", $("#key").value.trim().replace(/[^ -~]/g, "?"));
  await refreshStrip();
  if ($("#unlock").hidden) $("[aria-selected=true]").focus();
  else $("label", $("#unlock")).textContent = "That key was refused. Try another";
});

refreshStrip();
setInterval(() => document.hidden || !$("#unlock").hidden || refreshStrip(), 1500);
