//! JSON Lines and JSON arrays. Either is a series of objects, or of arrays of objects.

use std::fmt;
use std::path::Path;

use serde::Deserializer as _;
use serde::de::value::MapAccessDeserializer;
use serde::de::{self, Deserialize, MapAccess, SeqAccess, Visitor};

use super::text::{Progress, Text, passed_on};
use super::{Fields, Take, at_line};
use crate::{Error, Result};

pub(super) fn read(text: Text, take: Take<'_>) -> Result<()> {
    let path = text.path.clone();
    let progress = text.progress.clone();
    let mut records = Records { path: &path, progress: &progress, take, refusal: None };
    let mut parser = serde_json::Deserializer::from_reader(text);
    let error = loop {
        // This skips white space, and objects without reading on if a value follows.
        match parser.end() {
            Ok(()) => return Ok(()),
            Err(error) if error.is_io() => break error,
            Err(_) => {}
        }
        if let Err(error) = parser.deserialize_any(&mut records) {
            break error;
        }
    };
    if let Some(refusal) = records.refusal {
        return Err(refusal);
    }
    if error.is_io() {
        return Err(passed_on(&path, error.into()));
    }
    let line = error.line();
    let cause = format!("it is not JSON of records: {error}").replace(&format!("line {line} "), "");
    Err(Error::Line { path, line, cause })
}

/// Passes each object on as soon as it is parsed, so that an array is never whole in memory.
struct Records<'a, 'b> {
    path: &'a Path,
    progress: &'a Progress,
    take: Take<'b>,
    /// The error of `take`, which cannot travel through the parser.
    refusal: Option<Error>,
}

impl Records<'_, '_> {
    fn pass_on<E: de::Error>(&mut self, fields: Fields) -> Result<(), E> {
        self.progress.end_record();
        (self.take)(fields).map_err(|error| {
            self.refusal = Some(at_line(self.path, self.progress.line(), error));
            E::custom("the record is refused")
        })
    }
}

impl<'de> Visitor<'de> for &mut Records<'_, '_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object, or an array of objects")
    }

    fn visit_map<A: MapAccess<'de>>(self, object: A) -> Result<(), A::Error> {
        self.pass_on(Fields::deserialize(MapAccessDeserializer::new(object))?)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut array: A) -> Result<(), A::Error> {
        while let Some(fields) = array.next_element()? {
            self.pass_on(fields)?;
        }
        Ok(())
    }
}
