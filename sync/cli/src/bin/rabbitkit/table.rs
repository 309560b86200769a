//! Formats rows as aligned columns.

use rabbitkit_cli::escape_control_characters;
use std::io::{self, Write};
use unicode_width::UnicodeWidthStr;

/// A table of `N` columns. The first row has the column titles.
pub struct Table<const N: usize>(Vec<[String; N]>);

impl<const N: usize> Table<N> {
    pub fn new(titles: [&str; N]) -> Self {
        Self(vec![titles.map(String::from)])
    }

    pub fn push_row(&mut self, cells: [&str; N]) {
        let mut column = 0;
        self.0.push(cells.map(|cell| {
            column += 1;
            match cell.char_indices().nth(if column == N { 100 } else { 48 }) {
                Some((end_index, _)) => escape_control_characters(&cell[..end_index]) + "…",
                None if cell.is_empty() => "-".into(),
                None => escape_control_characters(cell),
            }
        }));
    }

    /// Writes nothing if there are no rows.
    pub fn write(&self, writer: &mut impl Write) -> io::Result<()> {
        let max_width = |column: usize| self.0.iter().map(|row| row[column].width()).max();
        let widths: [usize; N] = std::array::from_fn(|column| max_width(column).unwrap_or(0));
        for row in self.0.iter().filter(|_| self.0.len() > 1) {
            for (cell, width) in row.iter().zip(widths).take(N - 1) {
                write!(writer, "{cell}{:1$}", "", width - cell.width() + 2)?;
            }
            writeln!(writer, "{}", row[N - 1])?;
        }
        Ok(())
    }
}
