// The stacked chart of memory over time, drawn by uPlot.
{
  const holder = byId("timeline-chart", HTMLElement);
  const spans = menu("timeline-span", data.timelines, () => draw());
  const groupings = menu("timeline-grouping", data.timelines[0].groupings, () => draw(chart?.scales.x));
  /** @type {uPlot | undefined} */
  let chart;

  /** @param {string} name */
  const colour = (name) => getComputedStyle(holder).getPropertyValue(`--${name}`);
  const dimensions = () => ({ width: holder.clientWidth, height: 340 });

  /** @param {number} seconds */
  const clock = (seconds) => {
    const [unit, name] = seconds >= 7200 ? [3600, "h"] : seconds >= 120 ? [60, "min"] : [1, "s"];
    return `${Number((seconds / unit).toPrecision(5))} ${name}`;
  };

  /**
   * @param {uPlot} plot
   * @param {number} place
   * @param {string} stroke
   * @param {number[]} dashes
   */
  const markMoment = (plot, place, stroke, dashes) => {
    const { ctx, bbox } = plot;
    const x = plot.valToPos(place, "x", true);
    if (x < bbox.left - 1 || x > bbox.left + bbox.width + 1) return;
    ctx.save();
    Object.assign(ctx, { strokeStyle: colour(stroke), lineWidth: 2 * devicePixelRatio }).setLineDash(dashes);
    ctx.stroke(new Path2D(`M${x} ${bbox.top}v${bbox.height}`));
    ctx.restore();
  };

  /** @param {{ min?: number, max?: number }} [shown] */
  const draw = (shown) => {
    const timeline = data.timelines[spans.selectedIndex];
    const { start, end, unit, held, capacity, isTime } = timeline;
    const scale = isTime ? 1e-9 : 1;
    /** The last column is repeated, so that its step has an end. @param {number[]} levels */
    const inBytes = (levels) => [...levels, levels[levels.length - 1]].map((level) => level * unit);
    const places = inBytes(held).map((_, index) => scale * (start + (Math.max(end - start, 1) * index) / held.length));
    /** @param {number} place */
    const where = (place) => (isTime ? clock(place) : `event ${Math.round(place).toLocaleString("en")}`);
    const lastColumn = Math.max(
      0,
      Math.min(
        held.length,
        places.findLastIndex((it) => it <= timeline.moment * scale),
      ),
    );

    /** @type {uPlot.Series[]} */
    const series = [];
    /** @type {number[][]} */
    const tops = [];
    /**
     * @param {uPlot.Series} style
     * @param {number[]} bytes
     */
    const addSeries = (style, bytes, top = bytes) => {
      const paths = uPlot.paths.stepped?.({ align: 1 });
      series.unshift({
        ...style,
        paths,
        points: { show: false },
        value: (_, __, ___, at) => size(bytes[at ?? lastColumn]),
      });
      tops.unshift(top);
    };
    // Each layer is painted over the one that lies above it.
    timeline.groupings[groupings.selectedIndex].layers.forEach(({ label, levels }, index) => {
      const bytes = inBytes(levels);
      const top = bytes.map((own, at) => own + (tops[0]?.[at] ?? 0));
      addSeries({ label: data.labels[label], fill: COLOURS[index], width: 0 }, bytes, top);
    });
    addSeries(
      { label: "held by the process, in use or cached", stroke: colour("faint"), fill: colour("free") },
      inBytes(held),
    );
    if (capacity) {
      addSeries(
        { label: "size of the card", stroke: colour("alarm") },
        places.map(() => capacity),
      );
    }

    const axis = { stroke: colour("faint"), grid: { stroke: colour("rule"), width: 1 }, ticks: { show: false } };
    const powers = Array.from({ length: 64 }, (_, power) => 2 ** power);
    const failure = timeline.failure;
    chart?.destroy();
    chart = new uPlot(
      {
        ...dimensions(),
        scales: { x: { time: false }, y: { range: (_, __, most) => [0, 1.04 * (most || 1024)] } },
        axes: [
          { ...axis, space: 110, values: (_, ticks) => ticks.map(where) },
          { ...axis, size: 76, incrs: powers, values: (_, ticks) => ticks.map(size) },
        ],
        series: [{ label: "at", value: (_, __, ___, at) => where(places[at ?? lastColumn]) }, ...series],
        cursor: { y: false, points: { show: false } },
        hooks: {
          draw: [
            (plot) => failure !== null && markMoment(plot, failure * scale, "alarm", []),
            (plot) => markMoment(plot, timeline.moment * scale, "ink", [6, 6]),
          ],
        },
      },
      [places, ...tops],
      holder,
    );
    const legend = holder.querySelector(".u-legend");
    legend?.classList.remove("u-inline");
    // Hiding one layer of a stack would leave the others wrong.
    legend?.addEventListener("click", (event) => event.stopPropagation(), true);
    if (shown?.min !== undefined && shown.max !== undefined) chart.setScale("x", { min: shown.min, max: shown.max });
  };

  /**
   * Moves the cursor by a share of the view, and scales the view around it.
   * @param {number} shift
   * @param {number} factor
   */
  const move = (shift, factor) => {
    if (!chart) return;
    const places = chart.data[0];
    const [first, last] = [places[0], places[places.length - 1]];
    const { min = first, max = last } = chart.scales.x;
    const left = chart.cursor.left ?? -1;
    const from = left < 0 ? (min + max) / 2 : chart.posToVal(left, "x");
    const cursor = Math.min(last, Math.max(first, from + shift * (max - min)));
    const width = Math.min(last - first, Math.max((max - min) * factor, (4 * (last - first)) / places.length));
    const wanted = factor !== 1 || cursor < min || cursor > max ? cursor - width / 2 : min;
    const start = Math.min(last - width, Math.max(first, wanted));
    chart.setScale("x", { min: start, max: start + width });
    chart.setCursor({ left: ((cursor - start) / width) * chart.over.clientWidth, top: 0 });
  };

  onKeys(holder, {
    ArrowLeft: () => move(-0.02, 1),
    ArrowRight: () => move(0.02, 1),
    "+": () => move(0, 0.5),
    "=": () => move(0, 0.5),
    "-": () => move(0, 2),
    0: () => move(0, Infinity),
  });
  addEventListener("resize", () => chart?.setSize(dimensions()));
  document.addEventListener("theme", () => draw(chart?.scales.x));
  draw();
}
