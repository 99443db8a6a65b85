//! The containers of text and of records.

mod json;
mod parquet;
mod table;
mod text;

use std::path::{Path, PathBuf};

use serde_json::{Map, Value};

use self::text::Text;
use super::record::FieldNames;
use crate::{Error, Result};

/// The longest record, and the longest run of text without the end of a word.
pub(super) const LONGEST_RECORD: usize = 64 << 20;

/// A record's values by their names.
pub(super) type Fields = Map<String, Value>;

/// What a file holds: pieces of one text, or records.
pub(super) enum Content<'a> {
    Text(&'a str),
    Record(Fields),
}

type Take<'a> = &'a mut dyn FnMut(Fields) -> Result<()>;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Format {
    Ids,
    Json,
    Table,
    Parquet,
    Text,
}

impl Format {
    /// The format that a file's name says, if any. `.gz` and `.zst` may follow that of a text.
    pub(super) fn of(path: &Path) -> Option<Self> {
        let name = path.file_name()?.to_string_lossy().to_lowercase();
        let unpacked = [".gz", ".zst", ".zstd"].into_iter().find_map(|end| name.strip_suffix(end));
        match unpacked.unwrap_or(&name).rsplit_once('.')?.1 {
            "npy" | "bin" => Some(Self::Ids),
            "jsonl" | "ndjson" | "json" => Some(Self::Json),
            "csv" | "tsv" => Some(Self::Table),
            "parquet" | "pq" => Some(Self::Parquet),
            "txt" | "text" | "md" => Some(Self::Text),
            _ => None,
        }
    }
}

/// `paths`, with each folder replaced by its data files in the order of their names.
pub(super) fn list(paths: &[PathBuf]) -> Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    for path in paths {
        if path.is_dir() {
            files.extend(data_files_in(path)?);
        } else {
            files.push(path.clone());
        }
    }
    Ok(files)
}

fn data_files_in(folder: &Path) -> Result<Vec<PathBuf>> {
    let unreadable = |error| Error::file(folder, error);
    let mut files = Vec::new();
    let mut others = Vec::new();
    for entry in folder.read_dir().map_err(unreadable)? {
        let path = entry.map_err(unreadable)?.path();
        let name = path.file_name().unwrap_or_default().to_string_lossy().into_owned();
        // Spark marks its own files with `_`, and Office its locks with `~$`.
        let describes_data = [".", "_", "~$", "README", "LICENSE", "dataset_info"]
            .iter()
            .any(|start| name.starts_with(start));
        if describes_data || name.ends_with(".idx") {
            continue;
        }
        if path.is_file() && Format::of(&path).is_some() {
            files.push(path);
        } else {
            others.push(name);
        }
    }
    files.sort();
    others.sort();
    let some_others = others[..others.len().min(4)].join(", ");
    if files.is_empty() {
        let only = if others.is_empty() { String::new() } else { format!(", only {some_others}") };
        return Err(Error::file(folder, format!("the folder has no data files{only}")));
    }
    if !others.is_empty() {
        let folder = folder.display();
        tracing::warn!("{} entries of {folder} are not read, such as {some_others}", others.len());
    }
    Ok(files)
}

/// Gives `take` what a file of text or of records holds, in order.
pub(super) fn read(
    path: &Path,
    names: FieldNames<'_>,
    take: &mut dyn FnMut(Content<'_>) -> Result<()>,
) -> Result<()> {
    let mut take_record = |fields| take(Content::Record(fields));
    match Format::of(path) {
        Some(Format::Json) => json::read(Text::open(path)?, &mut take_record),
        Some(Format::Table) => table::read(Text::open(path)?, names, &mut take_record),
        Some(Format::Parquet) => parquet::read(path, names, &mut take_record),
        _ => {
            let mut text = Text::open(path)?;
            check_is_prose(text.peek()?, names).map_err(|cause| Error::file(path, cause))?;
            while let Some(piece) = text.next_piece()? {
                take(Content::Text(&piece))?;
            }
            Ok(())
        }
    }
}

/// Refuses records under the name of a text, whose braces or separators would be trained on.
fn check_is_prose(start: &str, names: FieldNames<'_>) -> Result<(), &'static str> {
    let first_value = start.trim_start_matches(|c: char| c == '[' || c.is_whitespace());
    let first = serde_json::Deserializer::from_str(first_value).into_iter::<Fields>().next();
    if let Some(Ok(fields)) = first
        && names.are_among(fields.keys().map(String::as_str))
    {
        return Err("it holds JSON records; name it .jsonl to have them read as such");
    }
    let first_line = start.lines().next().unwrap_or_default();
    for separator in table::SEPARATORS {
        let columns: Vec<_> = first_line.split(char::from(separator)).collect();
        // Prose has a space after its commas.
        let is_header = columns.len() > 1 && columns.iter().all(|name| !name.starts_with(' '));
        if is_header && names.are_among(columns.into_iter().map(|name| name.trim_matches('"'))) {
            return Err("it holds a table; name it .csv or .tsv to have its rows read as records");
        }
    }
    Ok(())
}

/// Says where the record is that `error` is about, unless the record is not to blame.
fn at_line(path: &Path, line: usize, error: Error) -> Error {
    if error.is_failure() {
        return error;
    }
    Error::Line { path: path.into(), line, cause: error.to_string() }
}
