const specs = JSON.parse(document.getElementById("specs").textContent);

function download(url, name) {
  Object.assign(document.createElement("a"), { href: url, download: name }).click();
}

// The browser's print dialog makes the PDF, with everything but this chart hidden.
async function printAlone(view) {
  const image = Object.assign(new Image(), { id: "printed", src: await view.toImageURL("svg") });
  await image.decode();
  document.body.append(image);
  addEventListener("afterprint", () => image.remove(), { once: true });
  print();
}

// Shrinking a whole chart would make its text unreadable, so on a narrow screen its panels are stacked and narrowed.
function narrowed(spec, room) {
  if (Array.isArray(spec)) return spec.map((part) => narrowed(part, room));
  if (spec === null || typeof spec !== "object") return spec;
  const copy = Object.fromEntries(Object.entries(spec).map(([key, part]) => [key, key === "data" ? part : narrowed(part, room)]));
  if (copy.hconcat) [copy.vconcat] = [copy.hconcat, delete copy.hconcat];
  if (copy.concat) copy.columns = 1;
  if (copy.legend) Object.assign(copy.legend, { orient: copy.legend.orient ?? "top", columns: 2, labelLimit: room / 2 - 40 });
  if (copy.legend?.orient === "bottom") Object.assign(copy.legend, { columns: 1, labelLimit: room });
  if (copy.axis?.labelLimit) copy.axis.labelLimit = 120;
  if (copy.axis?.labelAngle === -30) copy.axis.labelAngle = -90;
  if (copy.width > 1) copy.width = room - (JSON.stringify(copy, ["layer", "encoding", "y", "type"]).includes("nominal") ? 150 : 80);
  if (Array.isArray(copy.title) && copy.config) copy.title = copy.title.join(" ").match(/\S.{0,40}(?=\s|$)|\S+/g);
  return copy;
}

const options = { mode: "vega-lite", renderer: "svg", actions: false };

async function draw(figure) {
  const name = figure.dataset.chart;
  const room = document.getElementById("findings").clientWidth;
  await vegaEmbed(figure.querySelector(".plot"), room < 600 ? narrowed(specs[name], room) : specs[name], options);
  for (const button of figure.querySelectorAll("button")) {
    const format = button.textContent.toLowerCase();
    button.onclick = async () => {
      const { view } = await vegaEmbed(document.createElement("div"), specs[name], options);
      if (format === "pdf") printAlone(view);
      else download(await view.toImageURL(format, format === "png" ? 2 : 1), `${name}.${format}`);
    };
  }
}

function unfold(hash) {
  document.getElementById(hash.slice(1))?.closest("details")?.setAttribute("open", "");
}

for (const link of document.querySelectorAll('a[href^="#"]')) link.onclick = () => unfold(link.hash);
addEventListener("beforeprint", () => document.querySelectorAll("details").forEach((part) => (part.open = true)));
unfold(location.hash);

// One at a time, so that the main chart shows while a large report's others are still being drawn.
(async () => {
  for (const figure of document.querySelectorAll("figure")) {
    await draw(figure);
    await new Promise((resume) => setTimeout(resume));
  }
  document.body.dataset.drawn = "true";
})();
