//! Parquet, a row at a time.

use std::fs::File;
use std::io::Read;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;

use indicatif::{ProgressBar, ProgressStyle};
use meshloom_hub::foreign_format;
use parquet::file::reader::{FileReader, SerializedFileReader};
use parquet::record::{Field, Row};
use parquet::schema::types::Type;
use serde_json::Value;

use super::{Fields, Take};
use crate::data::record::FieldNames;
use crate::{Error, Result};

/// So many rows are decoded at a time.
const BATCH_ROWS: usize = 64;

pub(super) fn read(path: &Path, names: FieldNames<'_>, take: Take<'_>) -> Result<()> {
    let damaged = |error| Error::file(path, format!("it cannot be read as Parquet: {error}"));
    let file = File::open(path).map_err(|error| Error::file(path, error))?;
    let mut head = Vec::new();
    (&file).take(512).read_to_end(&mut head).map_err(|error| Error::file(path, error))?;
    if let Some(cause) = foreign_format(&head) {
        return Err(Error::file(path, cause));
    }
    let reader = SerializedFileReader::new(file).map_err(damaged)?;
    let metadata = reader.metadata().file_metadata();
    let schema = metadata.schema();
    let columns = || schema.get_fields().iter().map(|column| column.name());
    if !names.are_among(columns()) {
        return Err(Error::file(path, names.describe_lack(columns())));
    }
    // The other columns may be large, or of types that have no text.
    let wanted = schema.get_fields().iter().filter(|column| names.is_read(column.name()));
    let projection = Type::group_type_builder(schema.name()).with_fields(wanted.cloned().collect());
    let projection = projection.build().map_err(damaged)?;
    let mut rows =
        reader.get_row_iter(Some(projection)).map_err(damaged)?.with_batch_size(BATCH_ROWS);

    let style = ProgressStyle::with_template("tokenizing {wide_bar} {pos}/{len} {eta} left");
    let bar = ProgressBar::new(metadata.num_rows().unsigned_abs())
        .with_style(style.expect("the template is valid"));
    for number in 1.. {
        let at_row = |cause: String| Error::file(path, format!("row {number}: {cause}"));
        // The crate asserts much of what it reads.
        let row = catch_unwind(AssertUnwindSafe(|| rows.next()));
        let Some(row) = row.map_err(|_| at_row("the file is damaged".into()))? else { break };
        let fields = fields_of(&row.map_err(damaged)?).map_err(at_row)?;
        take(fields)
            .map_err(|error| if error.is_failure() { error } else { at_row(error.to_string()) })?;
        bar.inc(1);
    }
    Ok(())
}

fn fields_of(row: &Row) -> Result<Fields, String> {
    row.get_column_iter().map(|(name, field)| Ok((name.clone(), value_of(field)?))).collect()
}

fn value_of(field: &Field) -> Result<Value, String> {
    Ok(match field {
        Field::Str(text) => text.as_str().into(),
        // Some writers do not mark their strings.
        Field::Bytes(bytes) => bytes.as_utf8().map_err(|_| "a value is not UTF-8")?.into(),
        Field::Group(row) => fields_of(row)?.into(),
        Field::ListInternal(list) => {
            list.elements().iter().map(value_of).collect::<Result<_, _>>()?
        }
        Field::MapInternal(map) => {
            let mut fields = Fields::new();
            for (key, value) in map.entries() {
                let key = if let Field::Str(text) = key { text.clone() } else { key.to_string() };
                fields.insert(key, value_of(value)?);
            }
            fields.into()
        }
        // Null, truths and numbers print as JSON does, and dates do not.
        other => other.to_string().parse().unwrap_or_else(|_| other.to_string().into()),
    })
}
