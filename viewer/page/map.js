// The map: a bar for each segment, the largest first, with its blocks and holes in address order.
{
  const ROWS = 16;
  const { gpu, segments, smallSegments, smallBytes, request } = data.map;
  const holder = byId("map-segments", HTMLElement);
  const detail = byId("map-detail", HTMLElement);
  const sizes = segments.map((tiles) => tiles.reduce((sum, [bytes]) => sum + bytes, 0));
  const rowBytes = Math.max(sizes[0] ?? 0, request ?? 0, sizes.reduce((sum, bytes) => sum + bytes, 0) / ROWS);
  const categories = [...new Set(segments.flat().flatMap(([, , , category]) => category ?? []))];
  /** @param {number | undefined} category */
  const colourOf = (category) =>
    category === undefined ? "var(--free)" : COLOURS[categories.indexOf(category) % COLOURS.length];

  /** @param {Tile} tile */
  const inWords = ([bytes, freeBytes, blocks, category, largest]) => {
    if (category === undefined || largest === undefined) return `${size(bytes)} free`;
    const what = `${data.labels[category]}, ${data.labels[largest]}`;
    if (blocks === 1 && freeBytes === 0) return `${size(bytes)} of ${what}`;
    return `${size(bytes - freeBytes)} in ${counted(blocks, "block")}, and ${size(freeBytes)} free. The largest is ${what}`;
  };

  /** @param {number} bytes */
  const addBar = (bytes) => {
    const bar = add(holder, "div");
    bar.style.width = `calc(${(100 * bytes) / rowBytes}% - 3px)`;
    return bar;
  };

  if (request) addBar(request).className = "request";
  /** @type {HTMLButtonElement[][]} */
  const bars = segments.map((tiles, segment) => {
    const bar = addBar(sizes[segment]);
    return tiles.map((tile, index) => {
      const button = add(bar, "button");
      const [bytes, freeBytes, , category] = tile;
      describe(button, `${inWords(tile)}; in a segment of ${size(sizes[segment])}`, detail);
      // A run of small blocks is filled as high as it is in use.
      const filled = `${100 * (1 - freeBytes / (bytes || 1))}%`;
      button.style.background = `linear-gradient(to top, ${colourOf(category)} ${filled}, var(--free) ${filled})`;
      button.style.flexGrow = `${(1000 * bytes) / sizes[segment]}`;
      onKeys(button, {
        ArrowLeft: () => (bars[segment][index - 1] ?? bars[segment - 1]?.at(-1))?.focus(),
        ArrowRight: () => (bars[segment][index + 1] ?? bars[segment + 1]?.[0])?.focus(),
        ArrowUp: () => bars[segment - 1]?.[0]?.focus(),
        ArrowDown: () => bars[segment + 1]?.[0]?.focus(),
      });
      return button;
    });
  });
  bars[0]?.[0]?.setAttribute("tabindex", "0");

  for (const category of [...categories, undefined]) {
    const entry = add(byId("map-legend", HTMLElement), "span");
    Object.assign(add(entry, "span"), { className: "swatch" }).style.background = colourOf(category);
    entry.append(category === undefined ? "free" : data.labels[category]);
  }
  if (request) {
    const entry = add(byId("map-legend", HTMLElement), "span");
    add(entry, "span").className = "swatch request";
    entry.append(`the request that failed: ${size(request)}`);
  }
  byId("map-gpu", HTMLElement).textContent = gpu;
  detail.textContent =
    "Each bar is a segment: a piece that the driver gave. Point at a block, or move to it with the arrows.";
  if (smallSegments > 0) {
    const note = `Too small to draw: ${counted(smallSegments, "segment")}, with ${size(smallBytes)}.`;
    byId("map-note", HTMLElement).textContent = note;
  }
}
