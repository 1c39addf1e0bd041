//! All output. Control codes in stored text are escaped here.

use std::io::{self, BufWriter, Stdout, Write};

use onceward_admin::error::{Error, ErrorKind, Result};
use onceward_admin::text::{escape_json, escape_text};
use serde::Serialize;

use super::table::{Row, Table};

/// Names and values for text output. A field with an empty value is omitted.
pub(super) type Fields = Vec<(String, String)>;

pub(super) fn make_fields<const N: usize>(fields: [(&str, String); N]) -> Fields {
    fields.into_iter().map(|(name, value)| (name.to_owned(), value)).collect()
}

pub(super) struct Output {
    stdout: BufWriter<Stdout>,
    pub(super) is_json: bool,
    is_closed: bool,
}

impl Output {
    pub(super) fn new(is_json: bool) -> Self {
        Self { stdout: BufWriter::new(io::stdout()), is_json, is_closed: false }
    }

    /// Returns `true` after a broken pipe. Later output is discarded, so that a change still completes and its exit code is accurate.
    pub(super) fn is_closed(&self) -> bool {
        self.is_closed
    }

    /// Prints one result: as JSON, or as `text`.
    pub(super) fn print_result(&mut self, json: &impl Serialize, text: &str) -> Result<()> {
        if self.is_json { self.print_json(json) } else { self.print_line(text) }
    }

    /// Prints one result: as JSON, or with a line for each field.
    pub(super) fn print_record(&mut self, json: &impl Serialize, fields: Fields) -> Result<()> {
        if self.is_json {
            return self.print_json(json);
        }
        Table::format_fields(fields).iter().try_for_each(|line| self.print_line(line))
    }

    /// Prints rows incrementally, and stops consuming `rows` after a broken pipe.
    pub(super) fn print_rows<R: Row + Serialize>(
        &mut self,
        rows: impl IntoIterator<Item = Result<R>>,
    ) -> Result<()> {
        let mut table = Table::new(R::COLUMNS);
        let mut rows = rows.into_iter();
        let mut print_all = || {
            while !self.is_closed
                && let Some(row) = rows.next()
            {
                self.print_row(&mut table, &row?)?;
            }
            Ok(())
        };
        print_all().and(self.end_table(&mut table))
    }

    pub(super) fn print_row<R: Row + Serialize>(
        &mut self,
        table: &mut Table,
        row: &R,
    ) -> Result<()> {
        if self.is_json {
            return self.print_json(row);
        }
        table.push(row.to_cells());
        if table.is_full() { self.end_table(table) } else { Ok(()) }
    }

    pub(super) fn end_table(&mut self, table: &mut Table) -> Result<()> {
        table.take_lines().iter().try_for_each(|line| self.print_line(line))
    }

    pub(super) fn print_json(&mut self, value: &impl Serialize) -> Result<()> {
        let json = serde_json::to_string(value)
            .map_err(ErrorKind::Failed.with_context("cannot write the result as JSON"))?;
        self.write_stdout(|stdout| writeln!(stdout, "{}", escape_json(&json)))
    }

    pub(super) fn print_line(&mut self, text: &str) -> Result<()> {
        self.write_stdout(|stdout| writeln!(stdout, "{}", escape_text(text)))
    }

    /// Does not escape `bytes`, so they must not come from a store.
    pub(super) fn print_raw(&mut self, bytes: &[u8]) -> Result<()> {
        self.write_stdout(|stdout| stdout.write_all(bytes))
    }

    pub(super) fn flush(&mut self) -> Result<()> {
        self.write_stdout(Write::flush)
    }

    /// Prints `text` to standard error, except with `--json`.
    pub(super) fn print_note(&mut self, text: &str) -> Result<()> {
        self.flush()?;
        if !self.is_json && !self.is_closed {
            let _ = writeln!(io::stderr(), "{}", escape_text(text));
        }
        Ok(())
    }

    pub(super) fn print_error(&self, error: &Error) {
        let line = match serde_json::to_string(error) {
            Ok(json) if self.is_json => escape_json(&json).into_owned(),
            _ => format!("error: {}", escape_text(&error.message)),
        };
        let _ = writeln!(io::stderr(), "{line}");
    }

    fn write_stdout(
        &mut self,
        write: impl FnOnce(&mut BufWriter<Stdout>) -> io::Result<()>,
    ) -> Result<()> {
        if self.is_closed {
            return Ok(());
        }
        match write(&mut self.stdout) {
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => {
                self.is_closed = true;
                Ok(())
            }
            result => result.map_err(ErrorKind::Failed.with_context("cannot write the output")),
        }
    }
}
