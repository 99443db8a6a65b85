//! Reads data files into one stream of tokens, and notes which of them count.

use std::ops::Range;
use std::path::{Path, PathBuf};

use meshloom_hub::{Chat, ChatTemplate, Repo, Tokenizer};

use super::files::{self, Content, Format};
use super::record::{FieldNames, Record};
use super::tokenize::TokenWriter;
use super::{TokenType, Tokens, Vocabulary};
use crate::{Error, Result};

/// No token has more bytes, so the text of an example past so many for each token is never needed.
const LONGEST_TOKEN: usize = 1024;

/// How files become tokens.
pub(crate) struct Reading<'a> {
    pub(crate) vocabulary: &'a Vocabulary<'a>,
    /// Where the chat template is.
    pub(crate) repo: Option<&'a Repo>,
    pub(crate) text_field: Option<&'a str>,
    pub(crate) token_type: Option<TokenType>,
    /// The tokens at which an example is cut.
    pub(crate) longest_example: usize,
}

/// All the tokens of some files.
pub(crate) struct Corpus {
    pub(crate) tokens: Tokens,
    pub(crate) files: Vec<PathBuf>,
    /// Where each text and each example is among the tokens. Files of ids do not say.
    pub(super) texts: Option<Vec<Range<usize>>>,
    /// The tokens that are no targets, in order.
    pub(super) uncounted: Vec<Range<usize>>,
    pub(super) tally: Tally,
    /// The tokenizer, if reading took one.
    pub(crate) tokenizer: Option<Tokenizer>,
    /// The id that ends each document.
    pub(super) end_token: Option<u32>,
}

/// What became of the records.
#[derive(Clone, Copy, Default)]
pub(super) struct Tally {
    pub(super) records: usize,
    /// Prompts with their completions, and conversations.
    pub(super) examples: usize,
    cut: usize,
    /// Examples that are left out, since no target of theirs counts.
    without_targets: usize,
    null: usize,
    /// Documents that have the fields of an example too.
    ambiguous: usize,
}

impl<'a> Reading<'a> {
    pub(crate) fn of(vocabulary: &'a Vocabulary<'a>) -> Self {
        Self {
            vocabulary,
            repo: None,
            text_field: None,
            token_type: None,
            longest_example: usize::MAX,
        }
    }
}

impl Corpus {
    /// Reads files and folders, in this order.
    pub(crate) fn read(paths: &[PathBuf], reading: &Reading<'_>) -> Result<Self> {
        let files = files::list(paths)?;
        let name = match paths {
            [] => return Err(Error::Setting("the data needs at least one file".into())),
            [only] => only.display().to_string(),
            [first, others @ ..] => format!("{} with {} more", first.display(), others.len()),
        };
        let (ids, texts): (Vec<_>, Vec<_>) =
            files.iter().partition(|file| Format::of(file) == Some(Format::Ids));
        let corpus = match (ids.first(), texts.first()) {
            (Some(ids), Some(text)) => {
                let cause =
                    format!("it has token ids, and cannot be mixed with {}", text.display());
                return Err(Error::file(ids, cause));
            }
            (Some(_), None) => {
                let tokens =
                    Tokens::map(name, &files, reading.token_type, reading.vocabulary.size)?;
                Self { end_token: reading.vocabulary.end_of_text, ..Self::of_ids(tokens) }
            }
            (None, _) => Self::tokenize(name, reading, |reader| {
                files.iter().try_for_each(|file| reader.add_file(file))
            })?,
        };
        corpus.warn_of_losses(reading.longest_example);
        Ok(Self { files, ..corpus })
    }

    /// One text. Messages call it `name`.
    pub(crate) fn of_text(name: &str, text: &str, reading: &Reading<'_>) -> Result<Self> {
        Self::tokenize(name.into(), reading, |reader| {
            reader.writer.document(text)?;
            reader.texts.push(0..reader.writer.len);
            Ok(())
        })
    }

    pub(crate) fn of_ids(tokens: Tokens) -> Self {
        Self {
            tokens,
            files: Vec::new(),
            texts: None,
            uncounted: Vec::new(),
            tally: Tally::default(),
            tokenizer: None,
            end_token: None,
        }
    }

    /// The tokens alone, if all of them count.
    pub(super) fn into_stream(self) -> Result<Tokens> {
        if self.tally.examples > 0 {
            let cause = "it has prompts or conversations, which take a `Recipe` to train on";
            return Err(Error::file(self.tokens.name().as_ref(), cause));
        }
        Ok(self.tokens)
    }

    /// Words that tell these data from others.
    pub(crate) fn fingerprint(&self) -> String {
        let of_tokens = self.tokens.fingerprint();
        match self.uncounted_tokens() {
            0 => of_tokens,
            uncounted => format!("{of_tokens}, of which {uncounted} do not count"),
        }
    }

    pub(super) fn uncounted_tokens(&self) -> usize {
        self.uncounted.iter().map(Range::len).sum()
    }

    fn tokenize(
        name: String,
        reading: &Reading<'_>,
        fill: impl FnOnce(&mut Reader<'_>) -> Result<()>,
    ) -> Result<Self> {
        let vocabulary = reading.vocabulary;
        let tokenizer = (vocabulary.tokenizer)()?;
        let end_token = tokenizer.end_token().or(vocabulary.end_of_text);
        let [opening, mut closing] = tokenizer.frame()?;
        closing.extend(end_token);
        let mut reader = Reader {
            reading,
            tokenizer: &tokenizer,
            template: None,
            opening,
            closing,
            writer: TokenWriter::new(name, vocabulary.size, &tokenizer),
            texts: Vec::new(),
            uncounted: Vec::new(),
            tally: Tally::default(),
        };
        fill(&mut reader)?;
        let Reader { writer, texts, uncounted, tally, .. } = reader;
        let tokens = writer.finish()?;
        let tokenizer = Some(tokenizer);
        Ok(Self {
            texts: Some(texts),
            uncounted,
            tally,
            tokenizer,
            end_token,
            ..Self::of_ids(tokens)
        })
    }

    fn warn_of_losses(&self, longest_example: usize) {
        let Tally { records, examples, cut, without_targets, null, ambiguous } = self.tally;
        let name = self.tokens.name();
        if cut > 0 {
            tracing::warn!(
                "{name}: {cut} of {examples} examples are cut to {longest_example} tokens; a larger \
                 `--seq` keeps more"
            );
        }
        if without_targets > 0 {
            tracing::warn!(
                "{name}: {without_targets} of {examples} examples are left out, as no completion or \
                 assistant's turn is within them"
            );
        }
        if ambiguous > 0 {
            tracing::warn!(
                "{name}: {ambiguous} records are read by their `text`, of which all counts; remove that \
                 field to train on their answers alone, or give `--text-field text`"
            );
        }
        if null > 0 {
            tracing::warn!(
                "{name}: {null} of {records} records are left out, as they are null or empty"
            );
        }
    }
}

/// A corpus of text that is being read.
struct Reader<'a> {
    reading: &'a Reading<'a>,
    tokenizer: &'a Tokenizer,
    /// It is loaded for the first conversation.
    template: Option<ChatTemplate>,
    /// The special tokens around a document or a pair.
    opening: Vec<u32>,
    closing: Vec<u32>,
    writer: TokenWriter<'a>,
    texts: Vec<Range<usize>>,
    uncounted: Vec<Range<usize>>,
    tally: Tally,
}

/// A token of an example.
struct Marked {
    id: u32,
    /// Whether it counts as a target.
    counts: bool,
}

impl Reader<'_> {
    fn add_file(&mut self, path: &Path) -> Result<()> {
        let names = FieldNames { text: self.reading.text_field };
        let start = self.writer.len;
        let mut is_one_text = false;
        files::read(path, names, &mut |content| match content {
            Content::Text(piece) => {
                is_one_text = true;
                self.writer.feed(piece)
            }
            Content::Record(fields) => {
                self.add_record(names.record(fields).map_err(Error::Setting)?)
            }
        })?;
        if is_one_text {
            self.writer.flush()?;
            self.texts.push(start..self.writer.len);
        }
        Ok(())
    }

    fn add_record(&mut self, record: Option<Record>) -> Result<()> {
        self.tally.records += 1;
        match record {
            None => self.tally.null += 1,
            Some(Record::Document { text, hides_example }) => {
                self.tally.ambiguous += usize::from(hides_example);
                let start = self.writer.len;
                self.writer.append(&self.opening)?;
                self.writer.document(&text)?;
                self.writer.append(&self.closing)?;
                self.texts.push(start..self.writer.len);
            }
            Some(Record::Pair { prompt, completion }) => {
                let tokens = self.mark_pair(&prompt, &completion)?;
                self.add_example(tokens)?;
            }
            Some(Record::Chat { chat, context }) => {
                let tokens = self.mark_chat(&chat, context)?;
                self.add_example(tokens)?;
            }
        }
        Ok(())
    }

    fn mark_pair(&self, prompt: &str, completion: &str) -> Result<Vec<Marked>> {
        let mut tokens: Vec<_> =
            self.opening.iter().map(|&id| Marked { id, counts: false }).collect();
        for token in self.tokenizer.locate(self.needed_of(&format!("{prompt}{completion}")))? {
            tokens.push(Marked { id: token.id, counts: token.start >= prompt.len() });
        }
        tokens.extend(self.closing.iter().map(|&id| Marked { id, counts: true }));
        Ok(tokens)
    }

    fn mark_chat(&mut self, chat: &Chat, context: usize) -> Result<Vec<Marked>> {
        if self.template.is_none() {
            let missing =
                || Error::Setting("conversations need a model with a chat template".into());
            self.template =
                Some(self.reading.repo.ok_or_else(missing)?.chat_template(self.tokenizer)?);
        }
        let template = self.template.as_ref().expect("it was just loaded");
        if chat.messages.is_empty() {
            return Ok(Vec::new());
        }
        let text = template.render(chat)?;
        let tokens = self.tokenizer.locate(self.needed_of(&text))?;
        let limit = tokens.get(self.reading.longest_example).map_or(text.len(), |cut| cut.start);
        let turns = template.assistant_turns(chat, context, &text, limit)?;
        let is_in_a_turn = |byte: usize| {
            let next = turns.partition_point(|turn| turn.end <= byte);
            turns.get(next).is_some_and(|turn| turn.contains(&byte))
        };
        Ok(tokens
            .iter()
            .map(|token| Marked { id: token.id, counts: is_in_a_turn(token.start) })
            .collect())
    }

    /// The start of an example's text that is sure to have more tokens than are kept.
    fn needed_of<'t>(&self, text: &'t str) -> &'t str {
        let tokens = self.reading.longest_example.saturating_add(2);
        &text[..text.floor_char_boundary(tokens.saturating_mul(LONGEST_TOKEN))]
    }

    fn add_example(&mut self, mut tokens: Vec<Marked>) -> Result<()> {
        self.tally.examples += 1;
        if tokens.len() > self.reading.longest_example {
            self.tally.cut += 1;
            tokens.truncate(self.reading.longest_example);
        }
        // The first token is no one's target.
        if !tokens.iter().skip(1).any(|token| token.counts) {
            self.tally.without_targets += 1;
            return Ok(());
        }
        let start = self.writer.len;
        for run in tokens.chunk_by(|a, b| a.counts == b.counts) {
            if !run[0].counts {
                self.uncounted.push(self.writer.len..self.writer.len + run.len());
            }
            self.writer.append(&Vec::from_iter(run.iter().map(|token| token.id)))?;
        }
        self.texts.push(start..self.writer.len);
        Ok(())
    }
}
