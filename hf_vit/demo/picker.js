// Runs as a gr.HTML's `js_on_load`, which supplies `element`, `props` and `upload`.
let latest = 0; // An upload counts only if nothing has replaced or cleared it meanwhile.
let uploading = 0;

function choose(entries) {
  latest += 1;
  props.value = entries;
}

async function add(files) {
  const turn = props.several ? latest : ++latest;
  element.classList.toggle("busy", ++uploading > 0);
  const entries = [];
  for (const file of props.several ? files : files.slice(0, 1)) {
    const { path } = await upload(file).catch(() => ({}));
    // The time makes the same file a new value, for when its first upload has expired.
    entries.push({ name: file.name, path: path ?? null, time: Date.now() });
  }
  element.classList.toggle("busy", --uploading > 0);
  if (turn === latest) props.value = [...(props.several ? props.value : []), ...entries];
}

function take(event, transfer) {
  if (!transfer?.files.length) return;
  event.preventDefault();
  event.stopPropagation();
  add([...transfer.files]);
}

element.addEventListener("change", (event) => {
  if (event.target.files.length) add([...event.target.files]);
  event.target.value = "";
});
element.addEventListener("click", (event) => {
  const { action, place } = event.target.closest("button")?.dataset ?? {};
  if (action === "browse") element.querySelector("input").click();
  if (action === "camera") openCamera((photo) => void add([photo]));
  if (action === "clear") choose([]);
  if (action === "example") choose([{ example: Number(place) }]);
  if (action === "remove") props.value = props.value.filter((_, n) => n !== Number(place));
});
// The single image takes whatever is pasted or dropped anywhere else on the page.
const zone = props.several ? element : document;
zone.addEventListener("dragover", (event) => event.preventDefault());
zone.addEventListener("drop", (event) => take(event, event.dataTransfer));
if (!props.several) zone.addEventListener("paste", (event) => take(event, event.clipboardData));
