//! The memory map: segments and blocks as they lie in the address space.

use super::map_grid::{Cell, Grid};
use super::{Page, filter_note, nothing, timeline};
use crate::tui::canvas::{
    Canvas, cell, row, split_bottom, split_left, split_top, with_details, wrap,
};
use crate::tui::command::{Command, Gesture, Way};
use crate::tui::state::App;
use crate::tui::theme::Theme;
use crate::tui::widgets::axis::clock;
use crate::tui::widgets::{letter, list, series_of, stack, swatch};
use gpumemtrace_capture::Bytes;
use gpumemtrace_capture::ledger::Block;
use gpumemtrace_recorder::model::{DeviceMemory, Grouping, Owner, Segment};
use gpumemtrace_recorder::words::{count, counted, duration};
use ratatui::layout::Rect;
use ratatui::style::Style;
use ratatui::text::{Line, Span};
use rustc_hash::{FxHashMap, FxHashSet};

pub const PAGE: Page = Page {
    title: "Map",
    draw,
    hints: &[
        ("↑↓", "block"),
        ("n", "next pin"),
        ("←→", "time"),
        ("Space", "play"),
        ("+-", "zoom"),
        ("c", "site/age"),
        ("Enter", "to its birth"),
        ("PgUp/Dn", "segment"),
        (",.", "event"),
        ("a", "all frames"),
        ("/", "filter"),
    ],
};

/// From young to old: a block's series, and the share of the run so far that it has not outlived.
const AGES: [(usize, u64); 4] = [(5, 1000), (1, 30), (2, 2), (0, 1)];
const ADDRESS_WIDTH: u16 = 13;

fn draw(canvas: &mut Canvas, area: Rect, app: &App) {
    let (area, aside) = with_details(area, 7);
    let Some(memory) = app.present.memory().filter(|memory| !memory.segments.is_empty()) else {
        let inner = canvas.panel(area.union(aside), "Memory map", "");
        return canvas.excuse(inner, "The process holds no device memory at this moment.");
    };
    let (theme, segments) = (canvas.theme, &memory.segments);
    let fragmentation = app.present.fragmentation();
    let title = format!(
        "{}, {} free in {}",
        counted(segments.len() as u64, "segment"),
        Bytes(fragmentation.free_bytes),
        counted(fragmentation.holes.len() as u64, "hole")
    );
    let inner = canvas.panel(area, title, &filter_note(app));
    let request = app.failure().map(|(_, it)| it.requested_bytes).filter(|&bytes| bytes > 0);
    let rulers =
        [("failed request", request), ("largest hole", fragmentation.holes.first().copied())];
    let rulers: Vec<_> =
        rulers.into_iter().filter_map(|(name, size)| Some((name, size?))).collect();
    let is_tall = inner.height >= 24;
    let (top, rest) = split_top(
        inner,
        if inner.height >= 6 { rulers.len() as u16 + u16::from(is_tall) } else { 0 },
    );
    let (rest, key) = split_bottom(rest, if is_tall { 6 } else { u16::from(inner.height >= 6) });
    let (gutter, plot) = split_left(rest, if inner.width >= 100 { ADDRESS_WIDTH } else { 0 });

    let most = app.subject.whole.columns.iter().map(|it| it.reserved).max().unwrap_or(0);
    let grid = Grid::new(segments, most, plot.area().into(), app.map_zoom);
    let mut painter = Painter::new(app, theme);
    painter.draw(canvas, gutter, plot, &grid);
    for (y, (name, size)) in rulers.into_iter().enumerate() {
        let is_request = y == 0 && request.is_some();
        let (glyph, style) =
            if is_request { ('▇', theme.alarm()) } else { ('░', theme.warning()) };
        let label = Span::styled(format!("{name:<14} {:>8} ", Bytes(size)), style);
        let rest = canvas.write(row(top, y), label);
        let cells = size.div_ceil(grid.cell_bytes);
        let rest = match cells > rest.width.into() {
            true => canvas.write_right(rest, format!("… {} cells", count(cells))),
            false => rest,
        };
        let bar = glyph.to_string().repeat(cells.min(rest.width.into()) as usize);
        canvas.write(rest, Line::styled(bar, style));
    }
    let (series, key) = split_bottom(key, 1);
    painter.legend(canvas, split_top(series, 1).1);
    canvas.write(key, painter.key(memory, grid.cell_bytes, is_tall));

    bind_keys(canvas, app, memory, &painter, grid.cell_bytes);
    details(canvas, aside, app, memory, &mut painter);
}

struct Painter<'a> {
    app: &'a App,
    theme: Theme,
    palette: Vec<&'a str>,
    series: FxHashMap<(gpumemtrace_capture::StackId, bool), usize>,
    selected: Option<&'a Block>,
    /// The blocks that pin a hole worth showing, those that pin the most first.
    pins: Vec<&'a Block>,
}

impl<'a> Painter<'a> {
    fn new(app: &'a App, theme: Theme) -> Self {
        let fragmentation = app.present.fragmentation();
        let least = fragmentation.pins.first().map_or(0, |pin| pin.pinned_bytes / 8);
        let pins = fragmentation.pins.iter();
        let pins = pins.filter(|pin| pin.pinned_bytes >= least.max(pin.block.size / 4));
        Self {
            app,
            theme,
            palette: app.palette(Grouping::Site),
            series: FxHashMap::default(),
            selected: app.selected_block(),
            pins: pins.map(|pin| &pin.block).collect(),
        }
    }

    fn series_of(&mut self, block: &Block) -> usize {
        let app = self.app;
        if app.map_by_age {
            let (now, born) = self.ages(block);
            let is_young = |&&(_, share): &&(usize, u64)| now.saturating_sub(born) <= now / share;
            return AGES.iter().find(is_young).map_or(0, |&(series, _)| series);
        }
        *self.series.entry((block.stack, block.is_tensor())).or_insert_with(|| {
            series_of(&self.palette, &app.model().sites().origin_of(block).to_string())
        })
    }

    /// The present and the block's birth, on the axis.
    fn ages(&self, block: &Block) -> (u64, u64) {
        (self.app.at, self.app.subject.coordinate(block.serial + 1, block.born))
    }

    fn draw(&mut self, canvas: &mut Canvas, gutter: Rect, plot: Rect, grid: &Grid) {
        let (app, theme) = (self.app, self.theme);
        let (width, height) = (u64::from(plot.width).max(1), u64::from(plot.height));
        let rows = grid.cells.div_ceil(width);
        let chosen = self.selected.map_or(0, |block| grid.index_of(block.address) / width);
        // Whole half pages, so that the map stands still while the selection moves within one.
        let half = (height / 2).max(1);
        let top = (chosen.saturating_sub(half / 2) / half * half).min(rows.saturating_sub(height));
        let pins: FxHashSet<u64> = self.pins.iter().map(|block| block.serial).collect();
        let mut admits = app.filter.for_blocks(app.model());
        let mut last = None;
        for (x, y) in (0..height).flat_map(|y| (0..width).map(move |x| (x, y))) {
            let Some(place) = grid.cell((top + y) * width + x) else { continue };
            if x == 0 || (x == 1 && grid.cell((top + y) * width).is_none()) {
                let address = format!("{:012x}", place.addresses.start);
                canvas.write(row(gutter, y as usize), Line::styled(address, theme.faint()));
            }
            let (x, y) = (x as usize, y as usize);
            let block = self.block_in(&place, &pins);
            let is_start = std::mem::replace(&mut last, block.map(|it| it.serial)) != last;
            let Some(block) = block else {
                let is_graphs = place.segment.owner == Owner::Graph;
                canvas.put(
                    plot,
                    x,
                    y,
                    '░',
                    if is_graphs { theme.faint() } else { theme.warning() },
                );
                continue;
            };
            let series = self.series_of(block);
            let is_selected = self.selected.is_some_and(|it| it.serial == block.serial);
            let (glyph, style) = match (is_start, pins.contains(&block.serial)) {
                _ if !admits(block) => ('▁', theme.faint()),
                (true, true) if is_selected => ('◆', Style::new().reversed()),
                _ if is_selected => {
                    (if is_start { letter(series) } else { ' ' }, Style::new().reversed())
                }
                (true, true) => ('◆', theme.on_series(series)),
                (true, _) if block.size >= 2 * grid.cell_bytes => {
                    (letter(series), theme.on_series(series))
                }
                _ if theme.is_solid() => ('▇', theme.series(series)),
                _ => (theme.fill(series), theme.series(series)),
            };
            canvas.put(plot, x, y, glyph, style);
            canvas.controls.on_click(cell(plot, x, y), Command::SelectBlock(block.address));
        }
        list::scrollbar(canvas, plot, top as usize, rows as usize);
    }

    /// The chosen block and those that pin holes show, however small they are.
    fn block_in<'b>(&self, place: &Cell<'b>, pins: &FxHashSet<u64>) -> Option<&'b Block> {
        let starting = || place.blocks.iter().filter(|it| place.addresses.contains(&it.address));
        let selected = starting().find(|it| self.selected.is_some_and(|to| to.serial == it.serial));
        selected.or_else(|| starting().find(|it| pins.contains(&it.serial))).or(place.main_block())
    }

    fn legend(&self, canvas: &mut Canvas, area: Rect) {
        if !self.app.map_by_age {
            timeline::legend(canvas, area, self.app, Grouping::Site);
        }
    }

    fn key(&self, memory: &DeviceMemory, cell_bytes: u64, has_legend: bool) -> Line<'static> {
        let (app, theme) = (self.app, self.theme);
        let mut line = Line::default();
        if app.map_by_age {
            for (series, share) in AGES {
                let age = match (share, app.subject.has_time_axis()) {
                    (1, _) => "older".to_owned(),
                    (_, true) => format!("<{}", duration(app.at / share)),
                    (_, false) => format!("<{} ev.", count(app.at / share + 1)),
                };
                line.extend(swatch(theme, series));
                line.push_span(format!(" {age} "));
            }
        } else if !has_legend {
            line.push_span(Span::styled("a b c: sites, as in Overview ", theme.faint()));
        }
        line.extend([Span::styled("░", theme.warning()), " hole  ◆ pins one  ".into()]);
        line.push_span(format!("cell {}", Bytes(cell_bytes)));
        if !memory.unplaced.is_empty() {
            let blocks = counted(memory.unplaced.len() as u64, "block");
            line.push_span(Span::styled(format!("  {blocks} with no address"), theme.faint()));
        }
        line
    }
}

fn bind_keys(
    canvas: &mut Canvas,
    app: &App,
    memory: &DeviceMemory,
    painter: &Painter,
    cell_bytes: u64,
) {
    let controls = &mut canvas.controls;
    controls.bind(Gesture::Closer, Command::ZoomMap(Way::Forward));
    controls.bind(Gesture::Farther, Command::ZoomMap(Way::Back));
    controls.bind(Gesture::Recolour, Command::RecolourMap);
    let Some(selected) = painter.selected else { return };
    controls.bind(Gesture::Open, Command::Seek(selected.serial + 1));
    let mut admits = app.filter.for_blocks(app.model());
    let blocks = memory.segments.iter().flat_map(|segment| &segment.blocks);
    let all: Vec<u64> = blocks.filter(|block| admits(block)).map(|block| block.address).collect();
    let from = |address: u64| all.get(all.partition_point(|&it| it < address)).copied();
    let before = |address: u64| all[..all.partition_point(|&it| it < address)].last().copied();
    let (at, segment) = (selected.address, segment_of(memory, selected));
    let pin = painter.pins.iter().position(|pin| pin.serial == selected.serial);
    let pin_at =
        |index: usize| painter.pins.get(index % painter.pins.len().max(1)).map(|it| it.address);
    // Many small blocks share a cell. The keys pass over those, and zooming reaches them.
    let moves = [
        (Gesture::Down, from(at.saturating_add(cell_bytes)).or(from(at.saturating_add(1)))),
        (Gesture::Up, before(at.saturating_sub(cell_bytes - 1)).or(before(at))),
        (Gesture::PageDown, segment.and_then(|it| from(it.end()))),
        (Gesture::PageUp, segment.and_then(|it| before(it.address))),
        (Gesture::First, all.first().copied()),
        (Gesture::Last, all.last().copied()),
        (Gesture::Next, pin_at(pin.map_or(0, |index| index + 1))),
        (Gesture::Previous, pin_at(pin.map_or(0, |index| index + painter.pins.len() - 1))),
    ];
    for (gesture, address) in moves {
        controls.bind(gesture, Command::SelectBlock(address.unwrap_or(at)));
    }
}

fn segment_of<'a>(memory: &'a DeviceMemory, block: &Block) -> Option<&'a Segment> {
    memory.segments.iter().rfind(|segment| segment.address <= block.address)
}

fn details(
    canvas: &mut Canvas,
    area: Rect,
    app: &App,
    memory: &DeviceMemory,
    painter: &mut Painter,
) {
    let theme = canvas.theme;
    let Some(block) = painter.selected else {
        let inner = canvas.panel(area, "Block", "");
        return canvas.excuse(inner, nothing(app, "The segments are empty at this moment."));
    };
    let mut title = Line::from(swatch(theme, painter.series_of(block)).to_vec());
    title.push_span(format!(" {} at {:#x}", Bytes(block.size), block.address));
    let home = segment_of(memory, block).map_or(String::new(), |segment| {
        let kind = match segment.owner {
            Owner::Direct => return "straight from the driver".to_owned(),
            Owner::Graph => "graph's segment",
            Owner::Pool => "pool's slab",
            _ if segment.is_expandable => "expandable segment",
            _ => "segment",
        };
        format!("{kind} of {}", Bytes(segment.size))
    });
    let inner = canvas.panel(area, title, &home);
    let mut lines = wrap("", &life(app, block), Style::new(), inner.width);
    if let Some(pin) =
        app.present.fragmentation().pins.iter().find(|it| it.block.serial == block.serial)
    {
        let text = format!(
            "It keeps {} of free space from going back to the driver.",
            Bytes(pin.pinned_bytes)
        );
        lines.extend(wrap("", &text, theme.warning(), inner.width));
    }
    lines.extend(stack::lines(app, theme, block.stack));
    let end = app.block_end.answer().copied().flatten().map(|record| record.event.stack);
    if let Some(end) = end.filter(|&end| end != Default::default() && end != block.stack) {
        lines.push(Line::styled("Freed by", theme.accent()));
        lines.extend(stack::lines(app, theme, end));
    }
    stack::draw_with_source(canvas, inner, app, lines, block.stack);
}

fn life(app: &App, block: &Block) -> String {
    let end_time = app.model().trace().end_time();
    let between = |position: u64, time: u64| match end_time {
        0 => counted(position.saturating_sub(block.serial + 1), "event"),
        _ => duration(time.saturating_sub(block.born)),
    };
    let born = match end_time {
        0 => format!("event {}", count(block.serial + 1)),
        _ => clock(block.born, end_time / 200),
    };
    let end = match app.block_end.answer() {
        Some(Some(end)) => format!("; freed after {}", between(end.position, end.event.time)),
        Some(None) => "; live to the end".to_owned(),
        None => String::new(),
    };
    let age = between(app.present.position(), app.present.snapshot.time);
    format!("Allocated at {born}, {age} ago, on stream {:#x}{end}.", block.stream)
}
