//! Rewrites `source('crm', 'accounts')` in a query's tokens to the table name `"crm:".accounts`.
//!
//! Invariant: the name's last part is the table's, so it is also its default alias.

use lazy_regex::regex_is_match;
use nightload_core::model::name;
use sqlparser::tokenizer::{Token, TokenWithSpan};

/// dbt's `{{ source('crm', 'accounts') }}` is accepted too.
pub fn replace_source_calls(tokens: &mut Vec<TokenWithSpan>) {
    use Token::{Comma, LBrace, LParen, RBrace, RParen, SingleQuotedString, Word};
    let is_significant = |index: &usize| !matches!(tokens[*index].token, Token::Whitespace(_));
    let indexes: Vec<_> = (0..tokens.len()).filter(is_significant).collect();
    let mut replacements = Vec::new();
    for (start, call_indexes) in indexes.array_windows::<6>().enumerate() {
        let [Word(function), LParen, SingleQuotedString(source), Comma, SingleQuotedString(table), RParen] =
            call_indexes.map(|index| &tokens[index].token)
        else {
            continue;
        };
        if !function.value.eq_ignore_ascii_case("source") {
            continue;
        }
        let get_token = |offset: isize| Some(&tokens[*indexes.get(start.checked_add_signed(offset)?)?].token);
        let has_braces =
            matches!([-2, -1, 6, 7].map(get_token), [Some(LBrace), Some(LBrace), Some(RBrace), Some(RBrace)]);
        let range =
            if has_braces { indexes[start - 2]..=indexes[start + 7] } else { call_indexes[0]..=call_indexes[5] };
        replacements.push((range, build_table_name(source, table)));
    }
    for (range, name_tokens) in replacements.into_iter().rev() {
        let span = tokens[*range.start()].span;
        tokens.splice(range, name_tokens.into_iter().map(|token| TokenWithSpan::new(token, span)));
    }
}

fn build_table_name(source: &str, table: &str) -> Vec<Token> {
    let mut tokens = vec![Token::make_word(&format!("{}:", source.trim()), Some('"'))];
    for part in name::split_qualified_name(table) {
        let word = Token::make_word(&part, None);
        let is_keyword = matches!(&word, Token::Word(word) if word.keyword != sqlparser::keywords::Keyword::NoKeyword);
        let is_plain = !is_keyword && regex_is_match!(r"^[A-Za-z_][A-Za-z0-9_]*$", &part);
        tokens.extend([Token::Period, if is_plain { word } else { Token::make_word(&part, Some('"')) }]);
    }
    tokens
}
