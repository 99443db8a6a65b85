//! Cuts text into trees of tokens, leaving out comments and locations.

use super::{Fault, MAX_DEPTH, Parsed};

#[derive(Debug)]
pub(super) struct Token<'a> {
    /// The offset in the text.
    pub(super) at: usize,
    pub(super) kind: Kind<'a>,
}

#[derive(Debug)]
pub(super) enum Kind<'a> {
    /// A name, a number, or a punctuation mark.
    Word(&'a str),
    /// What is between double quotes.
    Text(&'a str),
    /// What is in `tensor<...>`.
    Tensor(&'a str),
    /// What is in `dense<...>`.
    Dense(&'a str),
    /// The opening bracket, and what is between it and its partner.
    Group(u8, Vec<Token<'a>>),
}

impl<'a> Token<'a> {
    pub(super) fn word(&self) -> Option<&'a str> {
        if let Kind::Word(word) = self.kind { Some(word) } else { None }
    }

    /// A word, quoted or not.
    pub(super) fn name(&self) -> Option<&'a str> {
        if let Kind::Word(name) | Kind::Text(name) = self.kind { Some(name) } else { None }
    }

    pub(super) fn is(&self, word: &str) -> bool {
        self.word() == Some(word)
    }

    pub(super) fn is_value(&self) -> bool {
        self.word().is_some_and(|word| word.starts_with('%'))
    }

    pub(super) fn group(&self, bracket: u8) -> Option<&[Token<'a>]> {
        match &self.kind {
            Kind::Group(opening, inner) if *opening == bracket => Some(inner),
            _ => None,
        }
    }

    pub(super) fn inner(&self) -> &[Token<'a>] {
        if let Kind::Group(_, inner) = &self.kind { inner } else { &[] }
    }

    pub(super) fn fault(&self, problem: impl Into<String>) -> Fault {
        Fault { at: self.at, problem: problem.into() }
    }
}

/// Every token, groups and their contents alike, in the text's order.
pub(super) fn walk<'t, 'a>(tokens: &'t [Token<'a>]) -> impl Iterator<Item = &'t Token<'a>> {
    let mut stack = vec![tokens.iter()];
    std::iter::from_fn(move || {
        loop {
            match stack.last_mut()?.next() {
                Some(token) => {
                    stack.push(token.inner().iter());
                    return Some(token);
                }
                None => drop(stack.pop()),
            }
        }
    })
}

/// The parts between commas.
pub(super) fn items<'t, 'a>(tokens: &'t [Token<'a>]) -> impl Iterator<Item = &'t [Token<'a>]> {
    tokens.split(|token| token.is(",")).filter(|item| !item.is_empty())
}

/// What follows `key =` up to the next comma, at any depth.
pub(super) fn find<'t, 'a>(tokens: &'t [Token<'a>], key: &str) -> Option<&'t [Token<'a>]> {
    let here = tokens.windows(2).position(|pair| pair[0].name() == Some(key) && pair[1].is("="));
    match here {
        Some(at) => tokens[at + 2..].split(|token| token.is(",")).next(),
        None => tokens.iter().find_map(|token| find(token.inner(), key)),
    }
}

pub(super) fn tokenize(text: &str) -> Parsed<Vec<Token<'_>>> {
    let bytes = text.as_bytes();
    let fault = |at, problem: &str| Err(Fault { at, problem: problem.into() });
    let mut tokens = Vec::<Token<'_>>::new();
    let mut open = Vec::new();
    let mut next = if text.starts_with('\u{feff}') { 3 } else { 0 };
    while let Some(&byte) = bytes.get(next) {
        let mut at = next;
        let rest = &text[next..];
        next += 1;
        let kind = match byte {
            _ if byte.is_ascii_whitespace() => continue,
            b'/' if rest.starts_with("//") => {
                next = at + rest.find('\n').unwrap_or(rest.len());
                continue;
            }
            b'(' | b'[' | b'{' | b'<' if open.len() == MAX_DEPTH => {
                return fault(at, &format!("brackets nest deeper than the limit of {MAX_DEPTH}"));
            }
            b'(' | b'[' | b'{' | b'<' => {
                open.push((at, std::mem::take(&mut tokens)));
                continue;
            }
            b')' | b']' | b'}' | b'>' => {
                let Some((start, outer)) =
                    open.pop().filter(|(start, _)| closes(bytes[*start], byte))
                else {
                    return fault(at, &format!("`{}` closes nothing", byte as char));
                };
                let inner = std::mem::replace(&mut tokens, outer);
                if byte == b')' && tokens.pop_if(|token| token.is("loc")).is_some() {
                    // An alias such as `#loc3 = loc(...)` goes with its location.
                    if tokens.pop_if(|token| token.is("=")).is_some() {
                        tokens.pop();
                    }
                    continue;
                }
                at = start;
                Kind::Group(bytes[start], inner)
            }
            b'"' => {
                let Some(len) = quoted(&bytes[next..]) else {
                    return fault(at, "a string has no end");
                };
                next += len + 1;
                Kind::Text(&rest[1..=len])
            }
            _ if rest.starts_with("tensor<") || rest.starts_with("dense<") => {
                let Some((start, end)) = rest.find('<').zip(rest.find('>')) else {
                    return fault(at, "`<` is never closed");
                };
                let inner = &rest[start + 1..end];
                if inner.contains('<') {
                    let kind = if inner.contains("complex") {
                        "complex numbers"
                    } else {
                        "quantised and encoded types"
                    };
                    return fault(at, &format!("{}{kind} are not supported", op_on_line(text, at)));
                }
                next = at + end + 1;
                if byte == b't' { Kind::Tensor(inner) } else { Kind::Dense(inner) }
            }
            _ if !byte.is_ascii_graphic() => {
                return fault(at, "this character has no place in StableHLO text");
            }
            _ => {
                next = at + word_len(rest.as_bytes());
                Kind::Word(&text[at..next])
            }
        };
        tokens.push(Token { at, kind });
    }
    match open.pop() {
        Some((at, _)) => {
            fault(at, &format!("`{}` is never closed; is the file cut off?", bytes[at] as char))
        }
        None => Ok(tokens),
    }
}

fn closes(open: u8, close: u8) -> bool {
    matches!((open, close), (b'(', b')') | (b'[', b']') | (b'{', b'}') | (b'<', b'>'))
}

/// The length of a string's contents.
fn quoted(bytes: &[u8]) -> Option<usize> {
    let mut escaped = false;
    bytes.iter().position(|&byte| {
        let ends = byte == b'"' && !escaped;
        escaped = byte == b'\\' && !escaped;
        ends
    })
}

fn word_len(bytes: &[u8]) -> usize {
    let in_word = |at: usize| {
        (bytes[at].is_ascii_alphanumeric() || b"_.$%#@^!+-".contains(&bytes[at]))
            && !bytes[at..].starts_with(b"->")
    };
    if bytes.starts_with(b"->") {
        2
    } else {
        (0..bytes.len()).take_while(|&at| in_word(at)).count().max(1)
    }
}

/// The name of the op on the line of `at`, as the start of a message.
fn op_on_line(text: &str, at: usize) -> String {
    let line = text[..at].rsplit('\n').next().unwrap_or_default();
    let mut words = line.split([' ', '"', '(']);
    words.find(|word| word.contains('.')).map(|op| format!("`{op}`: ")).unwrap_or_default()
}
