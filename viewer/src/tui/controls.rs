//! What clicks and gestures mean on the screen that was drawn last. Through this, the state needs
//! to know nothing of geometry.

use super::command::{Command, Gesture};
use ratatui::crossterm::event::{Event, KeyEventKind, MouseButton, MouseEvent, MouseEventKind};
use ratatui::layout::{Position, Rect};

/// Of two bindings for one gesture or place, the later one holds.
#[derive(Default)]
pub struct Controls {
    gestures: Vec<(Gesture, Command)>,
    clicks: Vec<(Rect, Command)>,
    /// The time chart, if one shows.
    pub chart: Option<Rect>,
}

impl Controls {
    pub fn bind(&mut self, gesture: Gesture, command: Command) {
        self.gestures.push((gesture, command));
    }

    pub fn on_click(&mut self, area: Rect, command: Command) {
        self.clicks.push((area, command));
    }

    pub fn command(&self, event: &Event, typing: bool) -> Option<Command> {
        let command = match event {
            Event::Key(key) if key.kind != KeyEventKind::Release => Command::of_key(*key, typing)?,
            Event::Mouse(mouse) => self.of_mouse(mouse)?,
            _ => return None,
        };
        Some(match (command, self.chart) {
            (Command::Gesture(gesture), _) => {
                let bound = self.gestures.iter().rfind(|(known, _)| *known == gesture);
                bound.map_or(Command::Gesture(gesture), |(_, command)| command.clone())
            }
            (Command::Move { by, .. }, Some(chart)) => Command::Move { by, of: chart.width.into() },
            (command, _) => command,
        })
    }

    fn of_mouse(&self, mouse: &MouseEvent) -> Option<Command> {
        let place = Position::new(mouse.column, mouse.row);
        let clicked = self.clicks.iter().rfind(|(area, _)| area.contains(place));
        let clicked = clicked.map(|(_, command)| command.clone());
        let wheel = |on_chart, elsewhere| {
            let is_on_chart = self.chart.is_some_and(|chart| chart.contains(place));
            Some(Command::Gesture(if is_on_chart { on_chart } else { elsewhere }))
        };
        match mouse.kind {
            MouseEventKind::Down(MouseButton::Left) => clicked,
            MouseEventKind::Drag(MouseButton::Left) => {
                clicked.filter(|it| matches!(it, Command::Visit(_) | Command::SelectBlock(_)))
            }
            MouseEventKind::ScrollUp => wheel(Gesture::Closer, Gesture::Up),
            MouseEventKind::ScrollDown => wheel(Gesture::Farther, Gesture::Down),
            _ => None,
        }
    }
}
