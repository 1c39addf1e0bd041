//! The terminal's alternate screen, in raw mode.

use std::io::{self, Write};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use crossterm::cursor::{Hide, MoveTo, Show};
use crossterm::event::{self, Event, KeyCode, KeyModifiers};
use crossterm::style::{ContentStyle, PrintStyledContent, Stylize};
use crossterm::terminal::{self, Clear, ClearType, EnterAlternateScreen, LeaveAlternateScreen};
use crossterm::{execute, queue};

use crate::command::table::truncate_text;
use crate::command::terminal::SignalFlag;

/// The longest delay before a signal is handled.
const SIGNAL_POLL_INTERVAL: Duration = Duration::from_millis(200);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum LineStyle {
    Plain,
    Heading,
    Warning,
    Error,
}

pub(super) enum Input {
    Quit,
    Scroll(isize),
    Resize,
}

/// Restores the terminal on drop.
pub(super) struct Screen {
    stdout: io::Stdout,
    inputs: Receiver<Input>,
}

impl Screen {
    pub(super) fn enter() -> io::Result<Self> {
        terminal::enable_raw_mode()?;
        let (sender, inputs) = mpsc::channel();
        let mut screen = Self { stdout: io::stdout(), inputs };
        // On a thread of its own, because reading from a terminal that has hung up never returns.
        std::thread::Builder::new().spawn(move || {
            let events = std::iter::from_fn(|| event::read().ok());
            events
                .filter_map(|event| translate_event(&event))
                .try_for_each(|input| sender.send(input))
        })?;
        execute!(screen.stdout, EnterAlternateScreen, Hide)?;
        Ok(screen)
    }

    /// Draws what `lines` returns for the terminal's width and height.
    pub(super) fn draw(
        &mut self,
        lines: impl FnOnce(usize, usize) -> Vec<(LineStyle, String)>,
    ) -> io::Result<()> {
        let (width, height) = terminal::size()?;
        let (mut lines, mut frame) = (lines(width.into(), height.into()).into_iter(), Vec::new());
        for row in 0..height {
            let (line_style, line) = lines.next().unwrap_or((LineStyle::Plain, String::new()));
            let style = match line_style {
                LineStyle::Plain => ContentStyle::new(),
                LineStyle::Heading => ContentStyle::new().bold(),
                LineStyle::Warning => ContentStyle::new().dark_yellow(),
                LineStyle::Error => ContentStyle::new().red().bold(),
            };
            let line = PrintStyledContent(style.apply(truncate_text(&line, width.into())));
            queue!(frame, MoveTo(0, row), Clear(ClearType::CurrentLine), line)?;
        }
        // In one write, so that it does not flicker.
        self.stdout.write_all(&frame)?;
        self.stdout.flush()
    }

    /// Returns the next input, or `None` at the deadline.
    pub(super) fn wait_for_input(
        &self,
        deadline: Instant,
        signal_flag: &SignalFlag,
    ) -> Option<Input> {
        while !signal_flag.is_raised() {
            let remaining = deadline.saturating_duration_since(Instant::now());
            match self.inputs.recv_timeout(remaining.min(SIGNAL_POLL_INTERVAL)) {
                Ok(input) => return Some(input),
                Err(RecvTimeoutError::Disconnected) => break,
                Err(RecvTimeoutError::Timeout) if remaining.is_zero() => return None,
                Err(RecvTimeoutError::Timeout) => {}
            }
        }
        Some(Input::Quit)
    }
}

fn translate_event(event: &Event) -> Option<Input> {
    let Event::Key(key) = event else {
        return matches!(event, Event::Resize(..)).then_some(Input::Resize);
    };
    match key.code {
        KeyCode::Char('c') if key.modifiers.contains(KeyModifiers::CONTROL) => Some(Input::Quit),
        KeyCode::Char('q') | KeyCode::Esc => Some(Input::Quit),
        KeyCode::Char('k') | KeyCode::Up => Some(Input::Scroll(-1)),
        KeyCode::Char('j') | KeyCode::Down => Some(Input::Scroll(1)),
        KeyCode::PageUp => Some(Input::Scroll(-10)),
        KeyCode::PageDown => Some(Input::Scroll(10)),
        _ => None,
    }
}

impl Drop for Screen {
    fn drop(&mut self) {
        let _ = execute!(self.stdout, Show, LeaveAlternateScreen);
        let _ = terminal::disable_raw_mode();
    }
}
