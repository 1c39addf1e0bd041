//! Aligned columns, for any number of rows.

use onceward_admin::text::escape_text;
use unicode_width::{UnicodeWidthChar, UnicodeWidthStr};

use super::output::Fields;

/// A column's heading, and its alignment.
#[derive(Clone, Copy)]
pub(super) enum Column {
    Left(&'static str),
    Right(&'static str),
}

pub(super) trait Row {
    const COLUMNS: &[Column];

    fn to_cells(&self) -> Vec<String>;
}

/// Escapes text, and truncates it to `max_width` columns.
pub(super) fn truncate_text(text: &str, max_width: usize) -> String {
    let (text, mut width) = (escape_text(text), 0);
    let mut ends = text.char_indices().map(|(index, c)| {
        width += c.width().unwrap_or(0);
        (index, width)
    });
    match ends.find(|&(_, width)| width >= max_width) {
        Some((end_index, width)) if width > max_width || ends.next().is_some() => {
            format!("{}…", &text[..end_index])
        }
        _ => text.into_owned(),
    }
}

/// Buffers rows until `take_lines`. Column widths never shrink.
pub(super) struct Table {
    columns: Vec<Column>,
    widths: Vec<usize>,
    rows: Vec<Vec<String>>,
    has_headings: bool,
}

impl Table {
    /// The number of rows that are measured before any is printed.
    const BATCH_ROW_COUNT: usize = 1000;
    /// A longer cell overflows its column instead of widening every row.
    const MAX_WIDTH: usize = 64;

    pub(super) fn new(columns: &[Column]) -> Self {
        let widths = vec![0; columns.len()];
        Self { columns: columns.into(), widths, rows: Vec::new(), has_headings: false }
    }

    pub(super) fn format_fields(fields: Fields) -> Vec<String> {
        let mut table = Self::new(&[Column::Left(""), Column::Left("")]);
        let fields = fields.into_iter().filter(|(_, value)| !value.is_empty());
        for (name, value) in fields {
            table.add_cells(&[name, value]);
        }
        table.take_lines()
    }

    /// Adds a row, after the headings if it is the first.
    pub(super) fn push(&mut self, cells: Vec<String>) {
        if !std::mem::replace(&mut self.has_headings, true) {
            let heading = |&(Column::Left(it) | Column::Right(it)): &Column| it.to_owned();
            self.add_cells(&self.columns.iter().map(heading).collect::<Vec<_>>());
        }
        self.add_cells(&cells);
    }

    fn add_cells(&mut self, cells: &[String]) {
        let cell =
            |text: &String| if text.is_empty() { "-".into() } else { escape_text(text).into() };
        let cells: Vec<String> = cells.iter().map(cell).collect();
        for (width, cell) in self.widths.iter_mut().zip(&cells) {
            *width = cell.width().min(Self::MAX_WIDTH).max(*width);
        }
        self.rows.push(cells);
    }

    pub(super) fn is_full(&self) -> bool {
        self.rows.len() >= Self::BATCH_ROW_COUNT
    }

    pub(super) fn take_lines(&mut self) -> Vec<String> {
        std::mem::take(&mut self.rows).iter().map(|cells| self.format_line(cells)).collect()
    }

    fn format_line(&self, cells: &[String]) -> String {
        let aligned = cells.iter().enumerate().map(|(index, cell)| {
            let padding = " ".repeat(self.widths[index].saturating_sub(cell.width()));
            match self.columns[index] {
                Column::Left(_) if index + 1 == cells.len() => cell.clone(),
                Column::Left(_) => format!("{cell}{padding}"),
                Column::Right(_) => format!("{padding}{cell}"),
            }
        });
        aligned.collect::<Vec<_>>().join("  ")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_is_truncated_only_if_it_does_not_fit() {
        let truncated =
            ["abc", "abcd", "abcde", "注文", "注文書", "abc注"].map(|text| truncate_text(text, 4));
        assert_eq!(truncated, ["abc", "abcd", "abc…", "注文", "注…", "abc…"]);
    }

    #[test]
    fn columns_are_aligned_by_display_width() {
        let mut table = Table::new(&[Column::Left("A"), Column::Right("B")]);
        for cells in [["注文", "1"], ["\n", "22"], ["", "3"]] {
            table.push(cells.map(str::to_owned).into());
        }
        assert_eq!(table.take_lines(), ["A      B", "注文   1", "\\n    22", "-      3"]);
    }
}
