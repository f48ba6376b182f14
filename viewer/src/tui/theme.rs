//! Colours and glyphs for the terminal at hand.
//!
//! Text keeps the terminal's own foreground and background, and every colour is of middle
//! brightness, so one theme suits dark and light terminals without asking which it is.

use ratatui::buffer::Buffer;
use ratatui::style::{Color, Style};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Colours {
    None,
    Sixteen,
    Many,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Theme {
    pub colours: Colours,
    pub ascii: bool,
}

/// Each series has a colour of 256, one of 16, and a pattern for when fills cannot be coloured.
const SERIES: [(u8, Color, char); Theme::SERIES] = [
    (32, Color::LightBlue, '#'),
    (172, Color::Yellow, '%'),
    (35, Color::Green, '='),
    (134, Color::Magenta, '@'),
    (37, Color::Cyan, '+'),
    (106, Color::Blue, 'x'),
    (168, Color::LightMagenta, 'o'),
];
const REST: (u8, Color, char) = (244, Color::DarkGray, ':');

impl Theme {
    /// How many series can be told apart. Any later one looks like "the rest".
    pub const SERIES: usize = 7;

    pub fn detect(variable: impl Fn(&str) -> Option<String>) -> Self {
        let variable = |name| variable(name).filter(|value| !value.is_empty());
        let term = variable("TERM").unwrap_or_default();
        let is_rich = ["256", "direct", "kitty", "alacritty", "ghostty", "foot", "wezterm"];
        let colours = if variable("NO_COLOR").is_some() || term.starts_with("vt") {
            Colours::None
        } else if variable("COLORTERM").is_some() || is_rich.iter().any(|mark| term.contains(mark))
        {
            Colours::Many
        } else {
            Colours::Sixteen
        };
        // Containers seldom set a locale, and the terminal outside them does speak UTF-8.
        let locale = ["LC_ALL", "LC_CTYPE", "LANG"].into_iter().find_map(variable);
        let is_narrow = locale.is_some_and(|locale| !locale.to_lowercase().contains("utf"));
        Self { colours, ascii: is_narrow || term == "linux" || term.starts_with("vt") }
    }

    /// Whether areas are filled with solid colour, not with patterns.
    pub fn is_solid(self) -> bool {
        self.colours != Colours::None && !self.ascii
    }

    fn colour(self, many: u8, sixteen: Color) -> Style {
        match self.colours {
            Colours::None => Style::new(),
            Colours::Sixteen => Style::new().fg(sixteen),
            Colours::Many => Style::new().fg(Color::Indexed(many)),
        }
    }

    pub fn faint(self) -> Style {
        match self.colours {
            Colours::Many => Style::new().fg(Color::Indexed(244)),
            _ => Style::new().dim(),
        }
    }

    pub fn accent(self) -> Style {
        self.colour(32, Color::Cyan).bold()
    }

    pub fn alarm(self) -> Style {
        self.colour(197, Color::Red).bold()
    }

    pub fn warning(self) -> Style {
        self.colour(166, Color::Yellow)
    }

    pub fn good(self) -> Style {
        self.colour(34, Color::Green)
    }

    pub fn series(self, index: usize) -> Style {
        let (many, sixteen, _) = SERIES.get(index).copied().unwrap_or(REST);
        self.colour(many, sixteen)
    }

    /// Text written on a series' fill.
    pub fn on_series(self, index: usize) -> Style {
        match self.series(index).fg.filter(|_| self.is_solid()) {
            Some(fill) => self.colour(16, Color::Black).bg(fill),
            None => self.series(index).reversed(),
        }
    }

    /// The character that fills a series' area.
    pub fn fill(self, index: usize) -> char {
        if self.is_solid() { '█' } else { SERIES.get(index).unwrap_or(&REST).2 }
    }

    /// Replaces what the terminal cannot show, so that drawing need not think of it.
    pub fn adapt(self, buffer: &mut Buffer) {
        if !self.ascii {
            return;
        }
        for cell in buffer.content.iter_mut().filter(|cell| !cell.symbol().is_ascii()) {
            cell.set_char(cell.symbol().chars().next().map_or(' ', in_ascii));
        }
    }
}

fn in_ascii(glyph: char) -> char {
    match glyph {
        '─' | '╌' | '▄' | '−' => '-',
        '│' | '┃' | '┤' | '▏' | '▐' | '┊' | '╵' => '|',
        '╭' | '╮' | '╰' | '╯' | '├' | '└' | '┴' | '┬' => '+',
        '━' | '▅' | '▆' => '=',
        '█' | '▇' | '■' => '#',
        '▁' | '▂' => '_',
        '▃' | '░' | '·' => '.',
        '▒' => ':',
        '…' => '~',
        '▲' | '↑' => '^',
        '▼' | '↓' | '▾' => 'v',
        '←' => '<',
        '→' | '▶' | '▸' | '›' => '>',
        '●' | '◆' => '*',
        '✗' => 'X',
        '×' => 'x',
        _ => '?',
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn detect(variables: &[(&str, &str)]) -> (Colours, bool) {
        let find = |name: &str| variables.iter().find(|(known, _)| *known == name);
        let theme = Theme::detect(|name| find(name).map(|(_, value)| value.to_string()));
        (theme.colours, theme.ascii)
    }

    #[test]
    fn the_environment_chooses_colours_and_glyphs() {
        assert_eq!(detect(&[("TERM", "tmux-256color")]), (Colours::Many, false));
        assert_eq!(detect(&[("TERM", "xterm"), ("NO_COLOR", "")]), (Colours::Sixteen, false));
        assert_eq!(detect(&[("COLORTERM", "24bit"), ("NO_COLOR", "1")]), (Colours::None, false));
        assert_eq!(detect(&[("LC_ALL", "C"), ("LANG", "C.UTF-8")]), (Colours::Sixteen, true));
        assert_eq!(detect(&[("TERM", "vt100"), ("LANG", "de_DE.utf8")]), (Colours::None, true));
    }
}
