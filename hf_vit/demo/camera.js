// Opens the camera in a dialog. `onPhoto` gets each photo as a File, and returns true for more.
async function openCamera(onPhoto) {
  const dialog = Object.assign(document.createElement("dialog"), { className: "camera" });
  dialog.innerHTML = `<video autoplay playsinline muted></video><p role="alert"></p>
    <button class="take">Take the photo</button> <button class="close">Close</button>`;
  const video = dialog.querySelector("video");
  const release = () => video.srcObject?.getTracks().forEach((track) => track.stop());
  dialog.onclose = () => { release(); dialog.remove(); };
  dialog.querySelector(".close").onclick = () => dialog.close();
  dialog.querySelector(".take").onclick = () => {
    if (!video.videoWidth) return;
    const size = { width: video.videoWidth, height: video.videoHeight };
    const canvas = Object.assign(document.createElement("canvas"), size);
    canvas.getContext("2d").drawImage(video, 0, 0);
    canvas.toBlob((blob) => {
      if (!onPhoto(new File([blob], "camera.jpg"))) dialog.close();
    }, "image/jpeg", 0.95);
  };
  document.body.append(dialog);
  dialog.showModal();
  try {
    const wanted = { video: { facingMode: "environment" } };
    video.srcObject = await navigator.mediaDevices.getUserMedia(wanted);
    if (!dialog.open) release();
  } catch {
    dialog.querySelector("p").textContent = "No camera could be opened. Check the permission.";
  }
}
