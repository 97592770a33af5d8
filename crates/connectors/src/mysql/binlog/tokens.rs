//! Splits a logged statement into words, names and punctuation.
//!
//! Invariant: text in a string or a comment yields no word, except in a comment that the server executes.

#[derive(Debug, Clone, PartialEq)]
pub enum Token<'a> {
    /// A keyword, a number, or a name without quotes.
    Word(&'a str),
    QuotedName(String),
    Text,
    Symbol(char),
}

/// The parts of `sql_mode` that change how a statement is split.
#[derive(Debug, Clone, Copy, Default)]
pub struct Syntax {
    pub has_ansi_quotes: bool,
    pub has_literal_backslashes: bool,
}

impl Token<'_> {
    pub fn is_keyword(&self, keyword: &str) -> bool {
        matches!(self, Self::Word(word) if word.eq_ignore_ascii_case(keyword))
    }

    /// `keywords` are separated by spaces.
    pub fn is_any_keyword(&self, keywords: &str) -> bool {
        keywords.split_ascii_whitespace().any(|keyword| self.is_keyword(keyword))
    }

    pub fn get_name(&self) -> Option<&str> {
        match self {
            Self::Word(name) => Some(name),
            Self::QuotedName(name) => Some(name),
            _ => None,
        }
    }
}

pub struct Tokens<'a> {
    rest: &'a str,
    syntax: Syntax,
}

impl<'a> Tokens<'a> {
    pub fn new(sql: &'a str, syntax: Syntax) -> Self {
        Self { rest: sql, syntax }
    }

    fn skip_comments(&mut self) {
        loop {
            let rest = self.rest.trim_ascii_start();
            let is_dash_comment = rest.strip_prefix("--").is_some_and(|text| text.starts_with(char::is_whitespace));
            self.rest = if let Some(executed) = rest.strip_prefix("/*!").or(rest.strip_prefix("/*M!")) {
                executed.trim_start_matches(|character: char| character.is_ascii_digit())
            } else if let Some(after_executed) = rest.strip_prefix("*/") {
                after_executed
            } else if let Some(comment) = rest.strip_prefix("/*") {
                comment.split_once("*/").map_or("", |(_, after)| after)
            } else if rest.starts_with('#') || is_dash_comment {
                rest.split_once('\n').map_or("", |(_, after)| after)
            } else {
                self.rest = rest;
                return;
            };
        }
    }

    /// Reads from the opening `quote` to the closing one.
    fn read_quoted(&mut self, quote: char, has_escapes: bool) -> String {
        let mut content = String::new();
        let mut characters = self.rest[1..].chars();
        while let Some(character) = characters.next() {
            let is_escape =
                character == '\\' && has_escapes || character == quote && characters.as_str().starts_with(quote);
            match character {
                _ if is_escape => content.extend(characters.next()),
                _ if character == quote => break,
                _ => content.push(character),
            }
        }
        self.rest = characters.as_str();
        content
    }
}

impl<'a> Iterator for Tokens<'a> {
    type Item = Token<'a>;

    fn next(&mut self) -> Option<Token<'a>> {
        let is_in_word =
            |character: char| character.is_alphanumeric() || "_$".contains(character) || !character.is_ascii();
        self.skip_comments();
        let first = self.rest.chars().next()?;
        Some(match first {
            '`' => Token::QuotedName(self.read_quoted(first, false)),
            '"' if self.syntax.has_ansi_quotes => Token::QuotedName(self.read_quoted(first, false)),
            '"' | '\'' => {
                self.read_quoted(first, !self.syntax.has_literal_backslashes);
                Token::Text
            }
            _ if is_in_word(first) => {
                let length = self.rest.find(|character| !is_in_word(character)).unwrap_or(self.rest.len());
                let (word, rest) = self.rest.split_at(length);
                self.rest = rest;
                Token::Word(word)
            }
            _ => {
                self.rest = &self.rest[1..];
                Token::Symbol(first)
            }
        })
    }
}
