// Names of classes and files only ever reach the page as `textContent`.
const $ = (selector, within = document) => within.querySelector(selector);
const make = (tag, properties, ...children) => {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
};
const percent = (share) => `${(100 * share).toFixed(1)}%`;
const FILES_A_REQUEST = 20;
let tab = "review";
let lastChange = Promise.resolve(); // Changes reach the server in the order that they were made.
let refreshes = 0;

function say(text, isError = false) {
  Object.assign($("#message"), { textContent: text, className: isError ? "error" : "" });
}

async function ask(path, body) {
  const isForm = body instanceof FormData;
  const options = body && {
    method: "POST",
    body: isForm ? body : JSON.stringify(body),
    headers: isForm ? {} : { "content-type": "application/json" },
  };
  const response = await fetch(path, options).catch(() => {
    throw new Error("hf-vit teach has stopped. Your earlier changes are kept.");
  });
  const answer = await response.json().catch(() => ({}));
  if (!response.ok) throw new Error(answer.error ?? "That failed. The terminal says why.");
  return answer;
}

// Runs `work` after the changes before it, and then shows the new figures.
function change(work) {
  const turn = ++refreshes;
  $("#accuracy").classList.add("stale");
  lastChange = lastChange.then(work).catch((error) => say(error.message, true));
  lastChange.then(() => refresh(turn)).catch((error) => say(error.message, true));
}

async function refresh(turn) {
  if (turn !== refreshes) return;
  const summary = await ask("summary");
  if (turn !== refreshes) return;
  showSummary(summary);
  const list = $(`#${tab} .cards`);
  if (list.children.length) return;
  const cards = await ask(tab);
  if (turn !== refreshes) return;
  list.replaceChildren(...cards.map(cardOf));
  showEmptiness();
  if (document.activeElement === document.body) list.firstChild?.focus({ preventScroll: true });
  loadOverlays(list);
}

function showEmptiness() {
  const cards = [...$(`#${tab} .cards`).children];
  $(`#${tab} .empty`).hidden = cards.length > 0;
  $(".bar").hidden = !cards.some((card) => card.facts.suggested);
}

// One at a time, since a browser's few connections are needed for the changes.
async function loadOverlays(list) {
  for (const card of [...list.children]) {
    const { digest, suggested, label, guesses } = card.facts;
    if (!card.isConnected || !guesses) continue;
    const image = $(".overlay", card);
    image.src = `overlay/${digest}?label=${encodeURIComponent(suggested || label || "")}`;
    await image.decode().catch(() => {});
  }
}

function showSummary({ accuracy, ...summary }) {
  document.title = $("#model").textContent = summary.model;
  let text = summary.can_save
    ? "No image can be held out yet. Add more, and more varied, images of each class."
    : "Add images of at least two classes.";
  if (accuracy) {
    const [low, high] = accuracy.interval.map(percent);
    text = `Accuracy ${percent(accuracy.value)} (95% interval ${low} to ${high}) on ` +
      `${accuracy.images} images (${accuracy.evaluated_on}).`;
    if (accuracy.review) text += ` ${accuracy.review}`;
    if (summary.accepted) text += ` It leaves out the ${summary.accepted} accepted in bulk.`;
  }
  Object.assign($("#accuracy"), { textContent: text, className: "" });
  $("#to-review").textContent = summary.to_review || "";
  $("#waiting").textContent = summary.unlabelled || "";
  $("#undo").disabled = !summary.changes;
  $("#save").disabled = !summary.can_save;
  $("#save").textContent = summary.can_save && summary.is_saved ? "Saved" : "Save";
  $("#names").replaceChildren(...summary.classes.map(([value]) => make("option", { value })));
  const chip = ([name, count]) =>
    make("button", { onclick: () => ($("#class").value = name) }, name, make("small", {}, ` ${count}`));
  $("#classes").replaceChildren(...summary.classes.map(chip));
}

function cardOf(facts) {
  const card = $("#card").content.firstElementChild.cloneNode(true);
  const { digest, file, label, suggested, reason, guesses = [], nearest = [] } = facts;
  card.facts = facts;
  $(".picture", card).src = `picture/${digest}`;
  $(".file", card).textContent = file;
  $(".evidence", card).hidden = !guesses.length;
  $(".evidence figcaption", card).textContent = `Evidence for ${suggested || label || "its class"}`;
  if (reason) $(".reason", card).append("Labelled ", make("b", {}, label || "no class"), `, but ${reason}.`);
  for (const other of nearest) {
    const image = make("img", { src: `picture/${other.digest}`, alt: "", title: other.file });
    $(".nearest", card).append(make("figure", {}, image, make("figcaption", {}, other.label)));
  }
  if (nearest.length) $(".nearest", card).prepend(make("small", {}, "Nearest training images"));

  const offer = (key, text, name, className = "") => {
    const button = make("button", { onclick: () => decide(card, name), className }, text, " ", make("kbd", {}, key));
    button.dataset.key = key.toLowerCase();
    $(".choices", card).append(button);
  };
  if (suggested) offer("A", `It is ${suggested}`, suggested, "primary");
  if (label !== null) offer("K", `Keep ${label || "no class"}`, label);
  const others = guesses.filter((name) => name !== suggested && name !== label);
  others.forEach((name, place) => offer(`${place + 1}`, name, name));
  offer("X", "Leave out", null);
  $("form", card).onsubmit = (event) => {
    event.preventDefault();
    if ($("input", card).value.trim()) decide(card, $("input", card).value);
  };
  return card;
}

// If the server refuses, the cards are drawn anew, so that none is lost from view.
function send(labels, bulk = false) {
  say("");
  change(() => ask("label", { labels, bulk }).catch((error) => {
    clearCards();
    throw error;
  }));
}

function decide(card, label) {
  (card.nextElementSibling ?? card.previousElementSibling)?.focus();
  card.remove();
  send({ [card.facts.digest]: label });
}

function clearCards() {
  document.querySelectorAll(".cards").forEach((list) => list.replaceChildren());
}

function add(files) {
  const label = $("#class").value;
  change(async () => {
    let added = 0;
    const skipped = [];
    for (let start = 0; start < files.length; start += FILES_A_REQUEST) {
      say(`Adding ${start + 1} of ${files.length}…`);
      const form = new FormData();
      form.append("label", label);
      for (const file of files.slice(start, start + FILES_A_REQUEST)) form.append("images", file);
      const answer = await ask("add", form);
      added += answer.added;
      skipped.push(...answer.skipped.map((fault) => `${fault}.`));
    }
    const where = label.trim() ? `to ${label}` : "with no label";
    say([`Added ${added} ${added === 1 ? "image" : "images"} ${where}.`, ...skipped].join(" "), skipped.length > 0);
    clearCards();
  });
}

function openTab(name) {
  tab = name;
  for (const button of document.querySelectorAll("[role=tab]")) {
    button.ariaSelected = button.dataset.tab === name;
    $(`#${button.dataset.tab}`).hidden = button.dataset.tab !== name;
  }
  $(`#${name} .empty`).hidden = $(".bar").hidden = true;
  document.activeElement.blur();
  change(clearCards);
}

document.querySelectorAll("[role=tab]").forEach((button) => (button.onclick = () => openTab(button.dataset.tab)));
$("#undo").onclick = () => change(async () => {
  const { undone } = await ask("undo", {});
  say(`Took back ${undone} ${undone === 1 ? "change" : "changes"}.`);
  clearCards();
});
$("#save").onclick = () => change(async () => {
  $("#save").disabled = true;
  say("Saving…");
  say((await ask("save", {})).text);
});
$("#accept").onclick = () => {
  const cards = [...$("#unlabelled .cards").children].filter((card) => card.facts.suggested);
  cards.forEach((card) => card.remove());
  $(".bar").hidden = true;
  send(Object.fromEntries(cards.map(({ facts }) => [facts.digest, facts.suggested])), true);
};
$("#browse").onclick = () => $("#files").click();
$("#files").onchange = (event) => {
  add([...event.target.files]);
  event.target.value = "";
};
$("#camera").onclick = () => openCamera((photo) => (add([photo]), true));
document.ondragover = (event) => event.preventDefault();
document.ondrop = document.onpaste = (event) => {
  const files = [...(event.dataTransfer ?? event.clipboardData).files];
  if (!files.length) return;
  event.preventDefault();
  if (tab === "unlabelled") add(files);
  else say("Open the Add tab to add images.", true);
};
document.onkeydown = (event) => {
  if (event.target.closest("input, dialog") || event.ctrlKey || event.metaKey || event.altKey) return;
  const key = event.key.toLowerCase();
  if (key === "u") return $("#undo").click();
  const card = event.target.closest(".card");
  if (!card || event.repeat) return;
  const target = { arrowright: card.nextElementSibling, arrowleft: card.previousElementSibling, t: $("input", card) }[key];
  if (target) {
    event.preventDefault();
    target.focus();
  }
  [...card.querySelectorAll("[data-key]")].find((button) => button.dataset.key === key)?.click();
};
ask("summary").then((summary) => openTab(summary.to_review ? "review" : "unlabelled"));
