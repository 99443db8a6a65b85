//! Chat templates, which turn messages into the text that a model was trained on.

use std::collections::BTreeMap;
use std::ops::Range;

use minijinja::Environment;
use minijinja::value::Serde;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::tokenizer::common_prefix;
use crate::{Config, Error, Repo, Result, TextReader, Tokenizer, jinja};

const LONGEST_TEMPLATE: u64 = 16 << 20;

/// The names of the templates that are used.
const DEFAULT: &str = "default";
const TOOL_USE: &str = "tool_use";

/// A conversation, as transformers' `apply_chat_template` takes it.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Chat {
    /// Objects with a `role`, a `content`, and whatever else the template reads.
    pub messages: Vec<Value>,
    /// The descriptions of the functions that the assistant may call.
    pub tools: Option<Value>,
}

impl Chat {
    /// Adds a message. `role` is `system`, `user` or `assistant`.
    pub fn push(&mut self, role: &str, content: &str) {
        self.messages.push(json!({ "role": role, "content": content }));
    }
}

/// A model's chat template.
pub struct ChatTemplate {
    environment: Environment<'static>,
    /// The template for conversations with tools, if they have one of their own.
    for_tools: Option<Environment<'static>>,
    special_tokens: BTreeMap<&'static str, String>,
}

/// The `chat_template` of `tokenizer_config.json`.
#[derive(Deserialize)]
#[serde(untagged)]
enum Configured {
    One(String),
    Several(Vec<Named>),
}

#[derive(Deserialize)]
struct Named {
    name: String,
    template: String,
}

impl Repo {
    /// The template in `chat_template.jinja`, or else in `tokenizer_config.json`. As in transformers,
    /// conversations with tools get the one called `tool_use` if there is one.
    pub fn chat_template(&self, tokenizer: &Tokenizer) -> Result<ChatTemplate> {
        let sources = self.template_sources()?;
        let missing = || {
            Error::ChatTemplate(format!(
                "of `{self}` is missing: take an instruction-tuned model, or put a \
                 `chat_template.jinja` into the model's folder"
            ))
        };
        let usual = ChatTemplate::new(sources.get(DEFAULT).ok_or_else(missing)?, tokenizer)?;
        let for_tools = sources.get(TOOL_USE).map(|source| compile(source)).transpose()?;
        Ok(ChatTemplate { for_tools, ..usual })
    }

    /// The Jinja text of each template, by its name.
    fn template_sources(&self) -> Result<BTreeMap<String, String>> {
        let mut sources = BTreeMap::new();
        if let Some(path) = self.find("chat_template.jinja")? {
            sources.insert(DEFAULT.into(), TextReader::read_all(&path, LONGEST_TEMPLATE)?);
            if let Some(path) = self.find("additional_chat_templates/tool_use.jinja")? {
                sources.insert(TOOL_USE.into(), TextReader::read_all(&path, LONGEST_TEMPLATE)?);
            }
        } else if let Some(path) = self.find("tokenizer_config.json")? {
            match Config::read(&path)?.get("chat_template")? {
                Some(Configured::One(source)) => _ = sources.insert(DEFAULT.into(), source),
                Some(Configured::Several(all)) => {
                    sources.extend(all.into_iter().map(|one| (one.name, one.template)));
                }
                None => {}
            }
        }
        Ok(sources)
    }
}

impl ChatTemplate {
    /// Compiles the Jinja text `source`, which may use the special tokens of `tokenizer`.
    pub fn new(source: &str, tokenizer: &Tokenizer) -> Result<Self> {
        let special_tokens = tokenizer.special.clone();
        Ok(Self { environment: compile(source)?, for_tools: None, special_tokens })
    }

    /// The text of a whole conversation. It has all its special tokens.
    pub fn render(&self, chat: &Chat) -> Result<String> {
        self.render_first(chat, chat.messages.len(), false)
    }

    /// The text that the assistant's next answer continues.
    pub fn render_prompt(&self, chat: &Chat) -> Result<String> {
        self.render_first(chat, chat.messages.len(), true)
    }

    /// The bytes of each of the assistant's turns in `text`, which is `chat` [rendered](Self::render).
    /// A turn is what its message adds to the [prompt](Self::render_prompt) of those before it.
    ///
    /// Turns in the first `context` messages are left out. So are those after byte `limit`, since each
    /// takes two renderings.
    pub fn assistant_turns(
        &self,
        chat: &Chat,
        context: usize,
        text: &str,
        limit: usize,
    ) -> Result<Vec<Range<usize>>> {
        let mut turns = Vec::new();
        let mut done = 0;
        for (index, message) in chat.messages.iter().enumerate().skip(context) {
            if message["role"] != "assistant" || done >= limit {
                continue;
            }
            let prompt = match self.render_first(chat, index, true) {
                // Many templates need a first message, and an answer to nothing teaches little.
                Err(_) if index == 0 => continue,
                rendered => rendered?,
            };
            let answered = self.render_first(chat, index + 1, false)?;
            let question = chat.messages[..index].last().and_then(|last| last["content"].as_str());
            let question = question.unwrap_or_default().trim();
            let added = &answered[end_of_prompt(&answered, &prompt, question, 0)..];
            let from = end_of_prompt(text, &prompt, question, done);
            let Some(turn) = self.find_turn(&text[from..], added, message) else {
                return Err(Error::ChatTemplate(format!(
                    "rewrites message {} once others follow it, so its tokens cannot be told",
                    index + 1
                )));
            };
            done = from + turn.end;
            turns.push(from + turn.start..done);
        }
        Ok(turns)
    }

    /// Where the text that `message` has `added` is in `text`. Some templates write the last turn in
    /// a way of its own: Qwen3 opens it with its thoughts, and Phi-3 closes it with an end token.
    fn find_turn(&self, text: &str, added: &str, message: &Value) -> Option<Range<usize>> {
        let content = message["content"].as_str().unwrap_or_default();
        let spoken = content.rsplit("</think>").next().unwrap_or_default().trim();
        let without_thoughts = added.rfind("</think>").map(|end| added[end + 8..].trim_start());
        let from_content = added.find(spoken).map(|start| &added[start..]);
        let without_end =
            self.special_tokens.get("eos_token").and_then(|end| added.strip_suffix(end));
        let forms =
            [Some(added), without_thoughts, from_content, without_end].into_iter().flatten();
        let found = forms.filter_map(|form| text.find(form).map(|start| start..start + form.len()));
        found.min_by_key(|turn| turn.start)
    }

    fn render_first(
        &self,
        chat: &Chat,
        count: usize,
        add_generation_prompt: bool,
    ) -> Result<String> {
        let mut context = json!({
            "messages": chat.messages[..count],
            "tools": chat.tools,
            "documents": null,
            "add_generation_prompt": add_generation_prompt,
        });
        for (name, token) in &self.special_tokens {
            context[name] = token.as_str().into();
        }
        let for_tools = self.for_tools.as_ref().filter(|_| chat.tools.is_some());
        let template = for_tools.unwrap_or(&self.environment).get_template(jinja::NAME);
        let rendered = template.and_then(|template| template.render(Serde(&context)));
        rendered.map_err(|error| Error::ChatTemplate(format!("failed: {error}")))
    }
}

fn compile(source: &str) -> Result<Environment<'static>> {
    jinja::environment(source)
        .map_err(|error| Error::ChatTemplate(format!("cannot be read: {error}")))
}

/// Where `prompt`, whose last message says `question`, ends in the longer rendering `text`. That is
/// not before `earliest`.
///
/// Most renderings start with their prompts. But Mistral's template moves the system's message to the
/// last one, and so the two part before the question. They meet again at its end.
fn end_of_prompt(text: &str, prompt: &str, question: &str, earliest: usize) -> usize {
    let shared = common_prefix(text, prompt);
    let from = text.floor_char_boundary(shared.saturating_sub(question.len())).max(earliest);
    let in_prompt =
        prompt.rfind(question).map(|at| at + question.len()).filter(|&end| end > shared);
    let in_text = text[from..].find(question).map(|at| from + at + question.len());
    match in_prompt.zip(in_text).filter(|_| !question.is_empty()) {
        Some((in_prompt, in_text)) => {
            in_text + common_prefix(&text[in_text..], &prompt[in_prompt..])
        }
        None => shared.max(earliest),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn template(source: &str) -> ChatTemplate {
        let mut tokenizer = Tokenizer::bytes();
        tokenizer.special.insert("eos_token", "</s>".into());
        ChatTemplate::new(source, &tokenizer).unwrap()
    }

    fn chat(contents: &[&str]) -> Chat {
        let mut chat = Chat::default();
        for (content, role) in contents.iter().zip(["user", "assistant"].into_iter().cycle()) {
            chat.push(role, content);
        }
        chat
    }

    /// The turns of a conversation whose texts repeat, under a template that puts `opening` before the
    /// last answer and `closing` after the whole.
    fn turns(opening: &str, closing: &str) -> Vec<String> {
        let template = template(&format!(
            "{{% for m in messages %}}<{{{{ m.role }}}}>\
             {{% if loop.last and m.role == 'assistant' %}}{opening}{{% endif %}}\
             {{{{ m.content }}}}.{{% endfor %}}\
             {{% if add_generation_prompt %}}<assistant>{{% else %}}{closing}{{% endif %}}"
        ));
        let chat = chat(&["yes", "yes", "yes", "yes"]);
        let mut text = template.render(&chat).unwrap();
        let turns = template.assistant_turns(&chat, 0, &text, usize::MAX).unwrap();
        for turn in turns.into_iter().rev() {
            text.insert(turn.end, ']');
            text.insert(turn.start, '[');
        }
        text.split("<user>").skip(1).map(String::from).collect()
    }

    #[test]
    fn turns_are_found_also_if_the_last_is_written_differently() {
        let plain = "yes.<assistant>[yes.]";
        assert_eq!(turns("", ""), [plain, plain]);
        assert_eq!(turns("<think></think> ", ""), [plain, "yes.<assistant>[<think></think> yes.]"]);
        assert_eq!(turns("", "</s>"), [plain, "yes.<assistant>[yes.</s>]"]);
    }

    #[test]
    fn a_system_message_that_moves_makes_no_question_count() {
        let template = template(
            "{% for m in messages %}{% if m.role == 'user' %}[I]{% if loop.last %}Be brief. {% endif %}\
             {{ m.content }}[/I]{% else %} {{ m.content }}</s>{% endif %}{% endfor %}",
        );
        let chat = chat(&["Be", "one", "two", "two"]);
        let text = template.render(&chat).unwrap();
        let turns = template.assistant_turns(&chat, 0, &text, usize::MAX).unwrap();
        assert_eq!(
            Vec::from_iter(turns.into_iter().map(|turn| &text[turn])),
            [" one</s>", " two</s>"]
        );
    }

    #[test]
    fn templates_have_what_transformers_gives_them() {
        let render = |source: &str| template(source).render(&chat(&[" a<é "])).unwrap();
        assert_eq!(render("{{ messages | tojson }}"), r#"[{"role": "user", "content": " a<é "}]"#);
        assert_eq!(
            render("{{ [1, 'é'] | tojson(indent=1, ensure_ascii=true) }}"),
            "[\n 1,\n \"\\u00e9\"\n]"
        );
        assert_eq!(render("{{ messages[0].content.strip().split('<')[-1].upper() }}"), "É");
        assert_eq!(render("  {%- generation %}\nx{% endgeneration -%} {{ eos_token }}\n"), "x</s>");
        assert_eq!(render("{{ strftime_now('%Y') | length }} {{ tools is none }}"), "4 True");
    }

    #[test]
    fn a_template_that_objects_or_never_ends_is_an_error() {
        let refusal = |source: &str| template(source).render(&chat(&[])).unwrap_err().to_string();
        assert!(
            refusal("{{ raise_exception('roles must alternate') }}").contains("must alternate")
        );
        let mut endless = template(
            "{% for _ in range(9999) %}{% for _ in range(9999) %}{% endfor %}{% endfor %}",
        );
        assert!(endless.environment.fuel().is_some());
        endless.environment.set_fuel(Some(1000));
        assert!(endless.render(&chat(&[])).unwrap_err().to_string().contains("fuel"));
    }
}
