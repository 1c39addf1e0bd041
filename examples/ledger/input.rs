//! Parses JSON Lines into transfers.

use std::io::{self, BufRead, Read};

use onceward::{BoxError, Envelope, MessageId, Timestamp, limits};
use serde::Deserialize;

use crate::{TRANSFER, Transfer};

/// Enough for the largest memo with every byte escaped.
const MAX_LINE_LEN: usize = 7 * limits::VALUE;
const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

/// A parsed transfer request.
pub struct Request {
    /// The id as it appears in the input.
    pub id: String,
    pub envelope: Envelope,
    pub sent_at: Option<Timestamp>,
}

/// A line number, and the line's request or parse error.
pub type Line = (u64, Result<Request, BoxError>);

/// Reads the non-blank lines of `input`.
pub struct Lines<R> {
    input: R,
    buffer: Vec<u8>,
    line_number: u64,
}

impl<R: BufRead> Lines<R> {
    pub fn new(input: R) -> Self {
        Self { input, buffer: Vec::new(), line_number: 0 }
    }

    /// Returns the next line, or `None` at the end of the input.
    pub fn read(&mut self) -> io::Result<Option<Line>> {
        loop {
            self.buffer.clear();
            self.line_number += 1;
            let mut bounded = self.input.by_ref().take(MAX_LINE_LEN as u64);
            match bounded.read_until(b'\n', &mut self.buffer)? {
                0 => return Ok(None),
                MAX_LINE_LEN if !self.buffer.ends_with(b"\n") => {
                    self.input.skip_until(b'\n')?;
                    return Ok(Some((
                        self.line_number,
                        Err(format!("the line exceeds {MAX_LINE_LEN} bytes").into()),
                    )));
                }
                _ => {}
            }
            let text = self.buffer.trim_prefix(BYTE_ORDER_MARK);
            if !text.trim_ascii().is_empty() {
                return Ok(Some((self.line_number, parse_request(text.trim_ascii_end()))));
            }
        }
    }
}

#[derive(Deserialize)]
struct Fields {
    id: String,
    from: String,
    to: String,
    amount: i64,
    memo: Option<String>,
    sent_at: Option<Timestamp>,
    deliver_at: Option<Timestamp>,
}

fn parse_request(line: &[u8]) -> Result<Request, BoxError> {
    let line = str::from_utf8(line).map_err(|_| "the text is not UTF-8")?;
    // serde would also accept an array, reading the fields by index.
    if !line.trim_ascii_start().starts_with('{') {
        return Err("not a JSON object".into());
    }
    // serde_json always reports line 1, which would contradict the line number that is printed.
    let Fields { id, from, to, amount, memo, sent_at, deliver_at } = serde_json::from_str(line)
        .map_err(|error| error.to_string().replace(" at line 1 column ", " at column "))?;
    if id.contains(char::is_control) {
        return Err("the id holds a control character".into());
    }
    if from.len().max(to.len()) > limits::KEY {
        return Err(format!("an account's name is over {} bytes", limits::KEY).into());
    }
    let envelope = TRANSFER.envelope(MessageId::new(&id)?, &Transfer { from, to, amount, memo })?;
    Ok(Request { id, envelope: envelope.with_deliver_at(deliver_at), sent_at })
}
