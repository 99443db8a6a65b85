//! What a record is, by its fields.

use meshloom_hub::Chat;
use serde_json::Value;

use super::files::Fields;

/// The most fields that an error lists.
const MOST_LISTED: usize = 8;

pub(super) enum Record {
    /// All of it counts. `hides_example` says that other fields would have made an example.
    Document { text: String, hides_example: bool },
    /// The completion counts.
    Pair { prompt: String, completion: String },
    /// The assistant's turns count, but for those in the first `context` messages.
    Chat { chat: Chat, context: usize },
}

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Text,
    Messages,
    Pair,
    /// Messages with `from` and `value`, as in ShareGPT.
    Conversations,
    /// As in Alpaca, with an optional `input`.
    Instruction,
}

/// Which fields make a record. Their letter case and the spaces around them do not matter.
#[derive(Clone, Copy)]
pub(super) struct FieldNames<'a> {
    /// If the user has named the text's field, every record is a document.
    pub(super) text: Option<&'a str>,
}

impl<'a> FieldNames<'a> {
    /// Each kind with the fields that it needs. Of several that a record has, the first is taken.
    fn kinds(self) -> Vec<(Kind, Vec<&'a str>)> {
        match self.text {
            Some(name) => vec![(Kind::Text, vec![name])],
            None => vec![
                (Kind::Text, vec!["text"]),
                (Kind::Messages, vec!["messages"]),
                (Kind::Pair, vec!["prompt", "completion"]),
                (Kind::Conversations, vec!["conversations"]),
                (Kind::Instruction, vec!["instruction", "output"]),
            ],
        }
    }

    /// The kinds whose fields are all among these, in order.
    fn kinds_among<'b>(self, fields: impl Iterator<Item = &'b str>) -> Vec<(Kind, Vec<&'a str>)> {
        let fields: Vec<_> = fields.collect();
        let is_there = |name: &&str| fields.iter().any(|field| is_called(field, name));
        let mut kinds = self.kinds();
        kinds.retain(|(_, needed)| needed.iter().all(is_there));
        kinds
    }

    /// Whether these fields make a record of some kind.
    pub(super) fn are_among<'b>(self, fields: impl Iterator<Item = &'b str>) -> bool {
        !self.kinds_among(fields).is_empty()
    }

    /// Whether a record of some kind may use this field.
    pub(super) fn is_read(self, field: &str) -> bool {
        let needed = self.kinds().into_iter().flat_map(|(_, needed)| needed);
        needed.chain(["input", "system", "tools"]).any(|name| is_called(field, name))
    }

    /// What to say of `fields` that make no record.
    pub(super) fn describe_lack<'b>(self, fields: impl Iterator<Item = &'b str>) -> String {
        let shown = |name: &str| format!("`{:.40}`", name.escape_debug().to_string());
        let listed = fields.take(MOST_LISTED).map(shown).collect::<Vec<_>>().join(", ");
        match self.text {
            Some(name) => format!("`--text-field {name}` is not among the fields [{listed}]"),
            None => format!(
                "the fields [{listed}] have no `text`, no `messages`, and no `prompt` with a \
                 `completion`; rename them, or name the one with the text by `--text-field`"
            ),
        }
    }

    /// The record that `fields` make, or `None` if those that it needs are null.
    pub(super) fn record(self, mut fields: Fields) -> Result<Option<Record>, String> {
        let present = fields.iter().filter(|(_, value)| !value.is_null());
        let kinds = self.kinds_among(present.map(|(name, _)| name.as_str()));
        let Some(&(kind, ref needed)) = kinds.first() else {
            let names = || fields.keys().map(String::as_str);
            return if self.are_among(names()) {
                Ok(None)
            } else {
                Err(self.describe_lack(names()))
            };
        };
        fields.retain(|_, value| !value.is_null());
        let mut chat = Chat::default();
        let mut context = 0;
        match kind {
            Kind::Text => {
                let text = text(&mut fields, needed[0])?;
                return Ok(Some(Record::Document { text, hides_example: kinds.len() > 1 }));
            }
            Kind::Pair => match [take(&mut fields, "prompt")?, take(&mut fields, "completion")?] {
                [Value::String(prompt), Value::String(completion)] => {
                    return Ok(Some(Record::Pair { prompt, completion }));
                }
                [prompt @ Value::Array(_), completion @ Value::Array(_)] => {
                    chat.messages = messages(prompt)?;
                    context = chat.messages.len();
                    chat.messages.extend(messages(completion)?);
                }
                _ => return Err("its `prompt` and `completion` are not both strings".into()),
            },
            Kind::Messages | Kind::Conversations => {
                chat.messages = messages(take(&mut fields, needed[0])?)?;
            }
            Kind::Instruction => {
                let mut request = text(&mut fields, "instruction")?;
                let input = text(&mut fields, "input")?;
                if !input.trim().is_empty() {
                    request = format!("{request}\n\n{input}");
                }
                chat.push("user", &request);
                chat.push("assistant", &text(&mut fields, "output")?);
            }
        }
        // The two older forms keep the system's message beside the others.
        if matches!(kind, Kind::Conversations | Kind::Instruction) {
            let system = text(&mut fields, "system")?;
            if !system.trim().is_empty() {
                chat.push("system", &system);
                chat.messages.rotate_right(1);
            }
        }
        chat.tools = Some(parsed(take(&mut fields, "tools")?)).filter(Value::is_array);
        Ok(Some(Record::Chat { chat, context }))
    }
}

fn is_called(field: &str, name: &str) -> bool {
    field.trim().to_lowercase() == name.trim().to_lowercase()
}

/// Removes a field, which is null if it is missing.
fn take(fields: &mut Fields, name: &str) -> Result<Value, String> {
    if let Some(value) = fields.remove(name) {
        return Ok(value);
    }
    let spellings: Vec<_> = fields.keys().filter(|field| is_called(field, name)).cloned().collect();
    match &spellings[..] {
        [first, second, ..] => Err(format!("both `{first}` and `{second}` could be its `{name}`")),
        _ => Ok(spellings.first().and_then(|only| fields.remove(only)).unwrap_or_default()),
    }
}

/// Removes a string, which is empty if it is missing.
fn text(fields: &mut Fields, name: &str) -> Result<String, String> {
    match take(fields, name)? {
        Value::String(text) => Ok(text),
        Value::Null => Ok(String::new()),
        _ => Err(format!("its `{name}` is not a string")),
    }
}

/// A cell of a table has a list as JSON text.
fn parsed(value: Value) -> Value {
    value.as_str().and_then(|text| text.parse().ok()).unwrap_or(value)
}

/// A list of messages as templates take them.
fn messages(list: Value) -> Result<Vec<Value>, String> {
    let Value::Array(list) = parsed(list) else {
        return Err("its messages are no list, and no JSON text of one".into());
    };
    let mut messages = Vec::new();
    for (number, message) in (1..).zip(list) {
        let Value::Object(mut message) = message else {
            return Err(format!("message {number} is not an object with a `role` and a `content`"));
        };
        // In Parquet, each message has every field that any has.
        message.retain(|name, value| !value.is_null() || name == "content");
        for (alias, name) in [("from", "role"), ("value", "content")] {
            if let Some(value) = message.shift_remove(alias) {
                message.entry(name).or_insert(value);
            }
        }
        let role = message.get("role").and_then(Value::as_str).map(str::to_lowercase);
        let role = match role.as_deref().map(str::trim) {
            Some("human") => "user",
            Some("gpt" | "model" | "bot") => "assistant",
            Some(role) => role,
            None => return Err(format!("message {number} has no `role`")),
        };
        message.insert("role".into(), role.into());
        let has_content = message.get("content").is_some_and(|content| !content.is_null());
        if !has_content && !message.contains_key("tool_calls") {
            return Err(format!("message {number} has no `content`"));
        }
        messages.push(message.into());
    }
    Ok(messages)
}
