// The flame graph. Its boxes are buttons, so that the keyboard and screen readers reach them.
{
  const ROW_PIXELS = 22;
  const NARROWEST = 0.001;
  const graph = byId("flame-graph", HTMLElement);
  const detail = byId("flame-detail", HTMLElement);
  const search = byId("flame-search", HTMLInputElement);
  const trees = menu("flame-tree", data.flames, () => draw(0));
  let zoomed = 0;
  /** @type {Map<number, HTMLButtonElement>} */
  const buttons = new Map();

  /** @param {number} root */
  const draw = (root) => {
    zoomed = root;
    const { nodes } = data.flames[trees.selectedIndex];
    const wanted = search.value.trim().toLowerCase();
    const matches = nodes.map(([, label]) => wanted !== "" && data.labels[label].toLowerCase().includes(wanted));
    const around = new Set([0]);
    for (let index = root; index > 0; index = nodes[index][0]) around.add(index);

    graph.replaceChildren();
    buttons.clear();
    /** For each node: its row, where its next child starts, and whether a match lies around it. */
    const places = nodes.map(() => ({ row: 0, next: 0, isInside: false, isCounted: false }));
    /** @type {number[][]} */
    const rows = [];
    let found = 0;
    nodes.forEach(([parent, label, bytes, blocks, isOwn], index) => {
      const outer = places[parent];
      const row = index === 0 ? 0 : outer.row + 1;
      const isInside = index === root || outer.isInside;
      const [left, width] = around.has(index) ? [0, 1] : [outer.next, isInside ? bytes / nodes[root][2] : 0];
      if (!around.has(index)) outer.next += width;
      if (matches[index] && !outer.isCounted) found += bytes;
      places[index] = { row, next: left, isInside, isCounted: matches[index] || outer.isCounted };
      if (!(width >= NARROWEST)) return;

      const button = add(graph, "button", `${data.labels[label]} ${size(bytes)}`);
      const share = ((100 * bytes) / (nodes[0][2] || 1)).toFixed(1);
      describe(
        button,
        `${data.labels[label]}: ${size(bytes)} in ${counted(blocks, "block")}, ${share}% of all`,
        detail,
      );
      button.className = matches[index] ? "found" : isOwn ? "own" : "";
      Object.assign(button.style, { left: `${100 * left}%`, width: `${100 * width}%`, top: `${ROW_PIXELS * row}px` });
      button.addEventListener("click", () => zoom(index));
      buttons.set(index, button);
      rows[row] ??= [];
      rows[row].push(index);
      /** @param {number} step */
      const beside = (step) => {
        const inOrder = rows[row].toSorted(
          (a, b) => (buttons.get(a)?.offsetLeft ?? 0) - (buttons.get(b)?.offsetLeft ?? 0),
        );
        buttons.get(inOrder[inOrder.indexOf(index) + step])?.focus();
      };
      onKeys(button, {
        ArrowUp: () => buttons.get(parent)?.focus(),
        ArrowDown: () => buttons.get(rows[row + 1]?.find((child) => nodes[child][0] === index) ?? index)?.focus(),
        ArrowLeft: () => beside(-1),
        ArrowRight: () => beside(1),
        Escape: () => zoom(0),
      });
    });
    graph.style.height = `${ROW_PIXELS * rows.length}px`;
    buttons.get(root)?.setAttribute("tabindex", "0");
    detail.textContent = buttons.get(root)?.ariaLabel ?? "";
    byId("flame-found", HTMLElement).textContent = wanted && `${size(found)} of ${size(nodes[0][2])} match`;
  };

  /** @param {number} index */
  const zoom = (index) => {
    draw(index);
    buttons.get(index)?.focus();
  };

  search.addEventListener("input", () => draw(zoomed));
  draw(0);
}
