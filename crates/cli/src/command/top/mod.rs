//! `top`.

mod dashboard;
mod screen;

use std::io::{self, IsTerminal};
use std::time::{Duration, Instant};

use onceward_admin::error::{ErrorKind, Result};
use onceward_admin::request::status::GetStatus;
use onceward_admin::socket::Client;
use onceward_admin::text::parse_interval;

use super::output::Output;
use super::status::{StatusArgs, StatusReport};
use super::terminal::SignalFlag;
use dashboard::Dashboard;
use screen::{Input, Screen};

/// The longest that an unresponsive service blocks drawing and key input.
const SCREEN_REQUEST_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(clap::Args)]
pub(super) struct Top {
    #[command(flatten)]
    status: StatusArgs,
    /// The time between samples
    #[arg(long, short, default_value = "1s", value_parser = parse_interval)]
    interval: Duration,
}

impl Top {
    pub(super) fn run(mut self, out: &mut Output) -> Result<()> {
        if !out.is_json {
            self.status.store.timeout = self.status.store.timeout.min(SCREEN_REQUEST_TIMEOUT);
        }
        let client = self.connect()?;
        if out.is_json {
            return self.stream_json(client, out);
        }
        if !io::stdout().is_terminal() {
            return Err(ErrorKind::Invalid.with_message("top needs a terminal, or --json"));
        }
        let signal_flag = SignalFlag::register()?;
        self.run_dashboard(client, &signal_flag)
            .map_err(ErrorKind::Failed.with_context("the terminal failed"))
    }

    /// `top` never opens the store itself, because its lock would prevent the service from starting.
    fn connect(&self) -> Result<Client> {
        self.status.store.connect()?.ok_or_else(|| {
            let message = format!("no service listens in {:?}", self.status.store.dir);
            ErrorKind::Unavailable.with_message(message)
        })
    }

    fn stream_json(&self, mut client: Client, out: &mut Output) -> Result<()> {
        loop {
            out.print_json(&self.fetch_sample(&mut client)?)?;
            out.flush()?;
            if out.is_closed() {
                return Ok(());
            }
            std::thread::sleep(self.interval);
        }
    }

    /// Reconnects when the service restarts.
    fn run_dashboard(&self, client: Client, signal_flag: &SignalFlag) -> io::Result<()> {
        let (mut client, mut screen) = (Some(client), Screen::enter()?);
        let mut dashboard = Dashboard::new(&self.status.store.dir);
        loop {
            let connected = client.take().map_or_else(|| self.connect(), Ok);
            dashboard.update(connected.and_then(|mut connected| {
                self.fetch_sample(&mut connected).inspect(|_| client = Some(connected))
            }));
            let next_sample = Instant::now() + self.interval;
            loop {
                screen.draw(|width, height| dashboard.render_lines(width, height))?;
                match screen.wait_for_input(next_sample, signal_flag) {
                    None => break,
                    Some(Input::Quit) => return Ok(()),
                    Some(Input::Scroll(rows)) => dashboard.scroll(rows),
                    Some(Input::Resize) => {}
                }
            }
        }
    }

    fn fetch_sample(&self, client: &mut Client) -> Result<StatusReport> {
        Ok(self.status.make_report(client.call(GetStatus)?, true))
    }
}
