//! Text for people: safe for a terminal, coloured where that is wanted, with readable numbers.

use std::borrow::Cow;
use std::io::IsTerminal;

/// Makes text from a trace safe for a terminal: characters that would be obeyed are spelled out.
pub fn printable(text: &str) -> Cow<'_, str> {
    let is_obeyed = |character: char| {
        character.is_control()
            || matches!(character, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
    };
    if !text.contains(is_obeyed) {
        return text.into();
    }
    let mut safe = String::new();
    for character in text.chars() {
        if is_obeyed(character) {
            safe.extend(character.escape_default());
        } else {
            safe.push(character);
        }
    }
    safe.into()
}

/// Whether output to `stream` should be coloured.
pub fn wants_colour(stream: &impl IsTerminal) -> bool {
    stream.is_terminal()
        && std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty())
        && std::env::var_os("TERM").is_none_or(|name| name != "dumb")
}

#[derive(Clone, Copy, PartialEq)]
pub enum Tone {
    Plain,
    Heading,
    Alarm,
    Good,
    Faint,
}

/// Lines of a report. Everything put on a page is made [`printable`].
pub struct Page {
    text: String,
    colour: bool,
    /// In place of `text`, for a medium that wraps and colours by itself.
    passages: Option<Vec<Passage>>,
}

/// A line, a paragraph or a section's title, as it was put on a page.
pub struct Passage {
    pub tone: Tone,
    pub is_title: bool,
    pub lead: String,
    pub text: String,
}

impl Page {
    const WIDTH: usize = 100;

    pub fn new(colour: bool) -> Self {
        Self { text: String::new(), colour, passages: None }
    }

    pub fn unwrapped() -> Self {
        Self { passages: Some(Vec::new()), ..Self::new(false) }
    }

    /// False if this page is not an unwrapped one.
    fn keep(&mut self, tone: Tone, is_title: bool, lead: &str, text: &str) -> bool {
        let passage = || Passage {
            tone,
            is_title,
            lead: printable(lead).into(),
            text: printable(text).into(),
        };
        self.passages.as_mut().map(|passages| passages.push(passage())).is_some()
    }

    pub fn into_passages(self) -> Vec<Passage> {
        self.passages.unwrap_or_default()
    }

    pub fn line(&mut self, tone: Tone, text: impl AsRef<str>) {
        if self.keep(tone, false, "", text.as_ref()) {
            return;
        }
        let text = printable(text.as_ref());
        let code = match tone {
            Tone::Plain => None,
            Tone::Heading => Some("1"),
            Tone::Alarm => Some("1;31"),
            Tone::Good => Some("32"),
            Tone::Faint => Some("2"),
        };
        match code.filter(|_| self.colour) {
            Some(code) => self.text += &format!("\x1b[{code}m{}\x1b[0m\n", text.trim_end()),
            None => self.text += &format!("{}\n", text.trim_end()),
        }
    }

    /// Starts a section, after an empty line.
    pub fn section(&mut self, tone: Tone, title: impl AsRef<str>) {
        if self.keep(tone, true, "", title.as_ref()) {
            return;
        } else if !self.text.is_empty() {
            self.text.push('\n');
        }
        self.paragraph(tone, "", title);
    }

    /// Wraps `text`, with `lead` before its first line and as many spaces before the others.
    pub fn paragraph(&mut self, tone: Tone, lead: &str, text: impl AsRef<str>) {
        if self.keep(tone, false, lead, text.as_ref()) {
            return;
        }
        let mut line = lead.to_owned();
        let mut is_empty = true;
        let words: Vec<&str> = text.as_ref().split(' ').collect();
        // A size stays with its unit.
        let is_unit = |word: &str| {
            matches!(
                word.trim_end_matches([',', '.', ';', ':', ')']),
                "B" | "KiB" | "MiB" | "GiB" | "TiB"
            )
        };
        for word in words.chunk_by(|_, next| is_unit(next)).map(|words| words.join(" ")) {
            if !is_empty && line.chars().count() + word.chars().count() >= Self::WIDTH {
                self.line(tone, std::mem::replace(&mut line, " ".repeat(lead.chars().count())));
            } else if !is_empty {
                line.push(' ');
            }
            line += &word;
            is_empty = false;
        }
        self.line(tone, line);
    }

    pub fn into_text(self) -> String {
        self.text
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn control_characters_are_spelled_out() {
        assert_eq!(printable("a\x1b[2Jb\n\u{202e}é"), "a\\u{1b}[2Jb\\n\\u{202e}é");
    }
}
