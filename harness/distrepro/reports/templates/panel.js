// Builds the panel of the cell that the address names, and no other.

const COPIED_MS = 2000;
const resets = new WeakMap();
let openedFrom = null; // a link of an answer, or the cell

function showPanel() {
  const name = location.hash.slice(2);
  const cell = location.hash.startsWith("#e") ? byId("c" + name) : null;
  const chosen = document.querySelector(".chosen");
  if (cell === chosen) return;
  chosen?.classList.remove("chosen");
  document.querySelector("body > .evidence")?.remove();
  if (!cell) return;
  // This is the markup that a browser without scripts shows, escaped as the rest of the page is.
  const parsed = element("template", { innerHTML: byId(cell.closest("tr").dataset.panel).textContent });
  const panel = parsed.content.firstElementChild;
  for (const section of all("section", panel)) if (section.id !== "e" + name) section.remove();
  panel.querySelector("section").removeAttribute("id"); // or the browser would move to it
  openedFrom = document.activeElement.matches("a.id") ? document.activeElement : cell;
  cell.classList.add("chosen");
  document.body.append(panel);
  if (openedFrom === cell) reveal(cell);
  panel.focus({ preventScroll: true });
}

function closePanel() {
  const cell = document.querySelector(".chosen");
  if (!cell) return;
  location.replace("#-"); // without a fragment the page would load again
  showPanel();
  if (openedFrom === cell) focusCell(cell);
  else openedFrom.focus({ preventScroll: true });
}

async function copy(button) {
  const command = button.previousElementSibling;
  getSelection().selectAllChildren(command);
  try {
    await navigator.clipboard.writeText(command.textContent);
    button.textContent = "Copied";
  } catch {
    button.textContent = "Selected"; // a page served over plain HTTP has no clipboard
  }
  clearTimeout(resets.get(button));
  resets.set(button, setTimeout(() => (button.textContent = "Copy"), COPIED_MS));
}

document.addEventListener("keydown", (event) => {
  if (event.key === "Escape") closePanel();
});
document.addEventListener("click", (event) => {
  if (event.target.matches(".copy")) copy(event.target);
  if (event.target.matches(".close")) {
    event.preventDefault(); // following the link would scroll its cell to the top of the window
    closePanel();
  }
});
