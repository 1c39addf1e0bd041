//! Delivers input lines to the bank on one thread, and writes the answers on another.
//!
//! The reader never waits for the disk, so many transfers share each sync. The writer never waits
//! for input, so a script can send one line and read its answer.

use std::io::{self, BufReader, BufWriter, Read, Write};
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::thread;
use std::time::Duration;

use onceward::{Answer, BoxError, Engine, Error, Ticket};

use super::input::{Lines, Request};

const MAX_IN_FLIGHT: usize = 1024;
const BACKPRESSURE_DELAY: Duration = Duration::from_millis(10);

enum Submission {
    Transfer { line: u64, id: String, ticket: Ticket<Answer> },
    Invalid { line: u64, error: BoxError },
}

/// Answers every line in order, each as soon as it is durable. Returns the number of invalid lines.
pub fn serve_lines(
    bank: &Engine,
    input: impl Read + Send + 'static,
    output: impl Write,
) -> Result<u64, BoxError> {
    // The reader and the writer each hold one more submission.
    let (sender, submissions) = mpsc::sync_channel(MAX_IN_FLIGHT - 2);
    let bank = bank.clone();
    let reader = thread::spawn(move || submit_lines(&bank, input, &sender));
    // After an error the reader is not joined, because it can block on `input` indefinitely.
    let invalid_line_count = answer_lines(&submissions, BufWriter::new(output))?;
    reader.join().map_err(|_| "the reader panicked")??;
    Ok(invalid_line_count)
}

fn submit_lines(
    bank: &Engine,
    input: impl Read,
    submissions: &SyncSender<Submission>,
) -> Result<(), BoxError> {
    let mut lines = Lines::new(BufReader::with_capacity(64 << 10, input));
    while let Some((line, request)) = lines.read()? {
        let next = match request {
            Ok(request) => Submission::Transfer {
                line,
                ticket: submit_transfer(bank, &request)?,
                id: request.id,
            },
            Err(error) => Submission::Invalid { line, error },
        };
        if submissions.send(next).is_err() {
            break;
        }
    }
    Ok(())
}

/// Retries on backpressure before returning, so that transfers are accepted in input order.
fn submit_transfer(bank: &Engine, request: &Request) -> Result<Ticket<Answer>, Error> {
    loop {
        let mut is_full = false;
        let ticket = bank.submit(|tx| {
            let message = request.envelope.clone().sent_at(request.sent_at.unwrap_or(tx.now()));
            let answer = tx.deliver("transfers", &message)?;
            is_full = answer == Answer::Backpressured;
            Ok(answer)
        })?;
        if !is_full {
            return Ok(ticket);
        }
        thread::sleep(BACKPRESSURE_DELAY);
    }
}

/// Flushes `output` only before blocking, so that a burst of answers is one write.
fn answer_lines(
    submissions: &Receiver<Submission>,
    mut output: impl Write,
) -> Result<u64, BoxError> {
    let mut invalid_line_count = 0;
    loop {
        let next = submissions.try_recv().ok();
        if !matches!(&next, Some(Submission::Transfer { ticket, .. }) if ticket.is_ready()) {
            output.flush()?;
        }
        let (line, error) = match next.or_else(|| submissions.recv().ok()) {
            None => return Ok(invalid_line_count),
            Some(Submission::Invalid { line, error }) => (line, error),
            Some(Submission::Transfer { line, id, ticket }) => match ticket.wait() {
                Ok(answer) => {
                    writeln!(output, "{id} {answer}")?;
                    continue;
                }
                Err(error @ Error::SentInFuture { .. }) => (line, error.into()),
                Err(error) => return Err(error.into()),
            },
        };
        invalid_line_count += 1;
        // Continue with the next line even if stderr is closed.
        let _ = writeln!(io::stderr(), "line {line}: {error}");
    }
}
