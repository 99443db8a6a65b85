//! CSV and TSV, as programs write them and as spreadsheets save them.

use std::io::Read;

use csv::{ReaderBuilder, StringRecord};
use serde_json::Value;

use super::text::{Text, passed_on};
use super::{Fields, Take, at_line};
use crate::data::record::FieldNames;
use crate::{Error, Result};

pub(super) const SEPARATORS: [u8; 4] = [b',', b'\t', b';', b'|'];

/// A table of one column has no separator, so no comma in a cell is taken for one. UTF-8 never has
/// this byte.
const NO_SEPARATOR: u8 = 0xff;

/// The header is looked for in so many rows. Those above it are titles and notes.
const MOST_TITLE_ROWS: usize = 50;

/// A line that follows the file's last, and that no text has. The parser takes a quote that is never
/// closed without a word, and then this ends up in its cell.
const LAST_LINE: &str = "\0";

struct Header {
    separator: u8,
    /// Its number among the rows that are not blank lines, from 0.
    row: usize,
    names: StringRecord,
    /// A title is narrower than its table. Under a row that is as full, this one is data.
    is_under_data: bool,
}

pub(super) fn read(mut text: Text, names: FieldNames<'_>, take: Take<'_>) -> Result<()> {
    let path = text.path.clone();
    let progress = text.progress.clone();
    let header = find_header(text.peek()?, names).map_err(|cause| Error::file(&path, cause))?;
    let mut table = reader(header.separator, text.chain(LAST_LINE.as_bytes()));
    for row in table.records().skip(header.row + 1) {
        let row = row.map_err(|error| match error.into_kind() {
            csv::ErrorKind::Io(error) => passed_on(&path, error),
            other => Error::file(&path, format!("{other:?}")),
        })?;
        progress.end_record();
        // Joining tables repeats their header.
        let is_empty = row.iter().all(|cell| cell.trim().is_empty());
        if is_empty || row == [LAST_LINE][..] || (row.len() > 1 && row == header.names) {
            continue;
        }
        let line = row.position().map_or(0, |position| position.line() as usize);
        let taken = header.fields_of(&row).map_err(Error::Setting).and_then(&mut *take);
        taken.map_err(|error| at_line(&path, line, error))?;
    }
    Ok(())
}

fn reader<R: Read>(separator: u8, source: R) -> csv::Reader<R> {
    ReaderBuilder::new().delimiter(separator).has_headers(false).flexible(true).from_reader(source)
}

/// The first row in `start` that has the columns of a record, with the separator that shows them.
fn find_header(start: &str, names: FieldNames<'_>) -> Result<Header, String> {
    let mut candidates = Vec::new();
    for separator in SEPARATORS {
        let rows = reader(separator, start.as_bytes()).into_records().map_while(Result::ok);
        let mut fullest_above = 0;
        for (row, cells) in rows.take(MOST_TITLE_ROWS).enumerate() {
            let filled = cells.iter().filter(|cell| !cell.trim().is_empty()).count();
            let is_under_data = fullest_above >= filled.max(2);
            fullest_above = if filled == 0 { 0 } else { fullest_above.max(filled) };
            let separator = if cells.len() == 1 { NO_SEPARATOR } else { separator };
            candidates.push(Header { separator, row, names: cells, is_under_data });
        }
    }
    // Of the readings of one row, the one with the most columns goes first.
    candidates.sort_by_key(|header| (header.row, usize::MAX - header.names.len()));
    match candidates
        .iter()
        .position(|header| !header.is_under_data && names.are_among(header.names.iter()))
    {
        Some(found) => Ok(candidates.swap_remove(found)),
        None => {
            let first = candidates.iter().flat_map(|header| &header.names);
            let width = candidates.first().map_or(0, |header| header.names.len());
            Err(format!("no header is found: {}", names.describe_lack(first.take(width))))
        }
    }
}

impl Header {
    fn fields_of(&self, row: &StringRecord) -> Result<Fields, String> {
        if row.iter().any(|cell| cell.contains(LAST_LINE)) {
            return Err("a quote opens here, and is never closed".into());
        }
        let columns = self.names.len();
        if row.iter().skip(columns).any(|cell| !cell.trim().is_empty()) {
            return Err(format!(
                "the row has {} cells, and the header {columns}; a cell with `{}` in it needs quotes",
                row.len(),
                char::from(self.separator).escape_debug()
            ));
        }
        let mut fields = Fields::new();
        // A header that was typed as `id, text` has that space in every row.
        let has_spaces = self.names.iter().skip(1).all(|name| name.starts_with(' '));
        for (column, (name, mut cell)) in self.names.iter().zip(row).enumerate() {
            if has_spaces && column > 0 {
                cell = cell.strip_prefix(' ').unwrap_or(cell);
                if cell.starts_with('"') {
                    return Err("a quote must follow its separator without a space".into());
                }
            }
            // Rows of totals or of units have no text, and a table cannot say null in another way.
            let value = if cell.is_empty() { Value::Null } else { cell.into() };
            let is_repeated = fields.insert(name.into(), value).is_some();
            if is_repeated && !name.trim().is_empty() {
                return Err(format!("the header has two columns called `{}`", name.escape_debug()));
            }
        }
        Ok(fields)
    }
}
