"use strict";
// The page's scripts are joined into one. The grid and its evidence work without them.

const all = (selector, root = document) => [...root.querySelectorAll(selector)];
const byId = (id) => document.getElementById(id);

// A string among the children stays text.
function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children.filter(Boolean));
  return made;
}

function show(node, shown) {
  if (node.hidden === shown) node.hidden = !shown;
}
