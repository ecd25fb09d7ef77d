const RUNTIME = "https://cdn.jsdelivr.net/npm/onnxruntime-web@1.31.1/dist/ort.wasm.min.mjs";
const LONGEST_SIDE = 672; // Larger photos only slow the model's own resizing down.
const CELLS = 6; // "Show why" hides each 2×2 block of a grid with this many cells a side.
const MEANINGS = {
  sure: "Sure: the photo is like those that the model was trained on, and one answer stands out.",
  unsure: "Unsure: more than one answer is plausible.",
  unknown: "Unknown: the photo is unlike any that the model was trained on, so its scores mean little.",
};

const find = (selector) => document.querySelector(selector);
const say = (text) => (find("[role=status]").textContent = text);
const canvas = find("canvas");
const context = canvas.getContext("2d", { willReadFrequently: true });
let shown; // the photo on screen, with its answer

async function load() {
  const ort = await import(RUNTIME);
  const facts = await (await fetch("labels.json")).json();
  return { ort, ...facts, session: await ort.InferenceSession.create("classifier.onnx") };
}

const model = load();
model.then(
  () => say("Ready."),
  (error) => say(`The model could not be loaded: ${error.message}`),
);

async function classify({ data, width, height }) {
  const { ort, session } = await model;
  const rgb = new Uint8Array(width * height * 3).map((_, n) => data[n + Math.floor(n / 3)]);
  const answer = await session.run({ image: new ort.Tensor("uint8", rgb, [height, width, 3]) });
  return { probabilities: Array.from(answer.probabilities.data), verdict: answer.verdict.data[0] };
}

function row(label, probability) {
  const [item, name, score, bar] = ["li", "span", "b", "progress"].map((tag) =>
    document.createElement(tag),
  );
  name.textContent = label;
  score.textContent = `${(100 * probability).toFixed(1)}%`;
  bar.value = probability;
  item.append(name, score, bar);
  return item;
}

async function show(file) {
  if (!file) return;
  const photo = (shown = {});
  find("main").hidden = true;
  const bitmap = await createImageBitmap(file).catch(() => null);
  if (photo !== shown) return;
  if (!bitmap) return say("This browser cannot read that file. Try a JPEG or a PNG.");
  const scale = Math.min(1, LONGEST_SIDE / Math.max(bitmap.width, bitmap.height));
  canvas.width = Math.ceil(bitmap.width * scale);
  canvas.height = Math.ceil(bitmap.height * scale);
  Object.assign(context, { fillStyle: "white", imageSmoothingQuality: "high" });
  context.fillRect(0, 0, canvas.width, canvas.height); // behind any transparency
  context.drawImage(bitmap, 0, 0, canvas.width, canvas.height);
  photo.pixels = context.getImageData(0, 0, canvas.width, canvas.height);
  const { probabilities, verdict } = await classify(photo.pixels);
  const { labels, multi_label } = await model;
  if (photo !== shown) return;
  const order = [...probabilities.keys()].sort((a, b) => probabilities[b] - probabilities[a]);
  Object.assign(photo, { probabilities, best: order[0], isMultiLabel: multi_label });
  find("ol").replaceChildren(...order.slice(0, 5).map((n) => row(labels[n], probabilities[n])));
  find("#verdict").textContent = MEANINGS[verdict] ?? "";
  find("main").hidden = find("button").disabled = false;
  say("Ready.");
}

// Unlike a probability, this goes on changing near 100%.
function logOdds(probabilities, { best, isMultiLabel }) {
  const others = probabilities.reduce((sum, each, n) => (n === best ? sum : sum + each), 0);
  const against = isMultiLabel ? 1 - probabilities[best] : others;
  return Math.log(probabilities[best] + 1e-12) - Math.log(against + 1e-12);
}

async function explain() {
  const photo = shown;
  const [width, height] = [canvas.width / CELLS, canvas.height / CELLS];
  const cells = Array.from({ length: CELLS ** 2 }, () => []);
  find("button").disabled = true;
  say("Hiding one part of the photo after another…");
  for (let place = 0; place < (CELLS - 1) ** 2; place++) {
    const [x, y] = [place % (CELLS - 1), Math.floor(place / (CELLS - 1))];
    context.putImageData(photo.pixels, 0, 0);
    context.fillStyle = "gray";
    context.fillRect(x * width, y * height, 2 * width, 2 * height);
    const hidden = await classify(context.getImageData(0, 0, canvas.width, canvas.height));
    await new Promise((resolve) => setTimeout(resolve)); // so that the page is drawn
    if (photo !== shown) return;
    const drop = logOdds(photo.probabilities, photo) - logOdds(hidden.probabilities, photo);
    for (const step of [0, 1, CELLS, CELLS + 1]) cells[y * CELLS + x + step].push(drop);
  }
  const means = cells.map((drops) => drops.reduce((sum, each) => sum + each) / drops.length);
  // A grey block anywhere lowers the score somewhat, so only more than the usual drop is marked.
  const usual = Math.max(0, [...means].sort((a, b) => a - b)[means.length >> 1]);
  const largest = Math.max(1e-6, Math.max(...means) - usual);
  const orange = means.flatMap((mean) => [255, 110, 0, (170 * (mean - usual)) / largest]);
  const map = await createImageBitmap(new ImageData(new Uint8ClampedArray(orange), CELLS));
  if (photo !== shown) return;
  context.putImageData(photo.pixels, 0, 0);
  context.drawImage(map, 0, 0, canvas.width, canvas.height);
  say("Orange marks the parts that the best answer depends on most.");
}

find("input").onchange = (event) => show(event.target.files[0]);
find("button").onclick = explain;
document.onpaste = (event) => show(event.clipboardData.files[0]);
document.ondragover = (event) => event.preventDefault();
document.ondrop = (event) => {
  event.preventDefault();
  show(event.dataTransfer.files[0]);
};
