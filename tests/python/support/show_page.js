// Runs a report's own script on a minimal DOM, and prints the tree of the group of samples that it shows.
const page = require("node:fs").readFileSync(process.argv[2], "utf8");

class Element {
  constructor(tag) {
    Object.assign(this, { tag, className: "", children: [], style: {}, parentElement: { style: {} } });
  }
  get textContent() { return this.children.join(""); }
  set textContent(text) { this.children = text ? [String(text)] : []; }
  appendChild(child) { this.children.push(child); return child; }
  append(text) { this.children.push(text); }
  replaceChildren(...children) { this.children = children; }
  addEventListener() {}
  dispatchEvent() { this.onchange(); }
  toJSON() { return { tag: this.tag, classes: this.className.split(" ").filter(Boolean), children: this.children }; }
}

const elements = {};
const document = { createElement: (tag) => new Element(tag), getElementById: (id) => (elements[id] ??= new Element("div")) };
document.getElementById("data").textContent = page.split('id="data">')[1].split("</script>")[0];
const script = page.slice(page.lastIndexOf("<script>") + "<script>".length, page.lastIndexOf("</script>"));
require("node:vm").runInNewContext(script, { document, Option: Element, Event, Plotly: { newPlot() {} } });
console.log(JSON.stringify(elements.group));
