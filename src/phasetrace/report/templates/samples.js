// Every text goes in through textContent, so that none of it is ever read as markup.
const view = document.getElementById("graded");
const { rows } = JSON.parse(document.getElementById("graded-rows").textContent);
const menus = [...view.querySelectorAll("select")];
const [search, list, count, more] = ["input", ".found", ".count", "button"].map((part) => view.querySelector(part));
const PAGE = 25;
let limit = PAGE;

function element(tag, className, textContent) {
  return Object.assign(document.createElement(tag), { className, textContent });
}

function show() {
  const words = search.value.toLowerCase().split(/\s+/);
  const found = rows.filter((row) => {
    const text = `#${row[3]} ${row.slice(5).join(" ")}`.toLowerCase();
    return menus.every((menu) => !menu.value || row[menu.dataset.column] === menu.value) && words.every((word) => text.includes(word));
  });
  list.replaceChildren(...found.slice(0, limit).map(([measure, checkpoint, variant, problem, verdict, prompt, completion, answer]) => {
    const card = element("div", `sample ${verdict}`, "");
    card.append(
      element("p", "aside", `${verdict} · ${measure} #${problem} · ${checkpoint} · ${variant}`),
      element("p", "", prompt), element("pre", "", completion), element("p", "aside", `Reference: ${answer}`),
    );
    return card;
  }));
  count.textContent = `${found.length.toLocaleString("en")} found`;
  more.hidden = found.length <= limit;
}

for (const menu of menus) {
  for (const value of new Set(rows.map((row) => row[menu.dataset.column]))) menu.add(new Option(value, value));
}
view.oninput = () => ((limit = PAGE), show());
more.onclick = () => ((limit += PAGE), show());
show();
