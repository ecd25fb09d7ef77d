// Saves the overlay as it is on screen, with the slider's opacity.
element.addEventListener("click", (event) => {
  if (!event.target.closest(".save")) return;
  const heat = element.querySelector(".heat");
  const size = { width: heat.naturalWidth, height: heat.naturalHeight };
  const canvas = Object.assign(document.createElement("canvas"), size);
  const pen = canvas.getContext("2d");
  pen.drawImage(heat.previousElementSibling, 0, 0);
  pen.globalAlpha = Number(getComputedStyle(heat).opacity);
  pen.drawImage(heat, 0, 0);
  const link = { href: canvas.toDataURL("image/png"), download: "overlay.png" };
  Object.assign(document.createElement("a"), link).click();
});
