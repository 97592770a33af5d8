//! Expressions over text with one of SQL Server's linguistic collations, in a warehouse that lacks it.
//!
//! Invariant: comparisons and `LIKE` ignore letter case as the collation does, and a function that would search the
//! text for letters is refused.

use nightload_core::Result;
use nightload_core::model::{CaseSensitivity, Column, Equality, TextComparison, WindowsCollation};
use nightload_core::sql::syntax::{self, build_raw_sql, get_string_literal};
use sqlparser::ast::Expr;

use super::{Operand, Rewriter, Storage};

/// Functions that search their first argument for the others.
const SEARCH_FUNCTIONS: &[&str] = &[
    "endswith",
    "instr",
    "locate",
    "position",
    "replace",
    "split_part",
    "starts_with",
    "startswith",
    "strpos",
    "translate",
];

/// The collation of `source`, if it is linguistic and `stored` lacks it.
pub(super) fn find_lost_collation<'a>(source: &'a Column, stored: &Column) -> Option<&'a WindowsCollation> {
    match &source.equality {
        Equality::Windows(collation) if stored.equality != source.equality => Some(collation),
        _ => None,
    }
}

/// The SQL that makes the sides of one comparison equal exactly if a collation says so.
pub(super) struct Folding {
    comparison: TextComparison,
    ligatures: Vec<(char, &'static str)>,
    needs_unicode: bool,
}

impl Folding {
    /// A comparison of one value with constants needs only the rules that can affect those constants.
    pub fn new(operand: &Operand, sides: &[&Expr]) -> Self {
        let comparison = operand.source.text_comparison.subtract(operand.stored.text_comparison);
        let Some(collation) = find_lost_collation(&operand.source, &operand.stored) else {
            return Self { comparison, ligatures: Vec::new(), needs_unicode: false };
        };
        let constants: Vec<_> = sides.iter().filter_map(|side| get_string_literal(side)).collect();
        let has_two_variables = sides.len() - constants.len() > 1;
        let constant_text = constants.join(" ").to_lowercase();
        let is_relevant = |(ligature, letters): &(char, &str)| {
            let spellings = [ligature.to_lowercase().to_string(), letters.to_lowercase()];
            has_two_variables || spellings.iter().any(|spelling| constant_text.contains(spelling))
        };
        let is_ascii = !has_two_variables && constant_text.is_ascii();
        Self {
            comparison,
            ligatures: collation.list_ligatures().filter(is_relevant).collect(),
            needs_unicode: !is_ascii && comparison.case != CaseSensitivity::Exact,
        }
    }

    /// For the two `sides` of a `LIKE`.
    pub fn for_pattern(operand: &Operand, sides: &[&Expr]) -> Self {
        let mut folding = Self::new(operand, sides);
        folding.comparison.trailing_spaces = false;
        // An expanded ligature would need two `_`.
        folding.ligatures.clear();
        folding
    }
}

impl Rewriter<'_> {
    pub(super) fn render_folded(&self, side: &Expr, folding: &Folding) -> String {
        let mut text = side.to_string();
        for (ligature, letters) in &folding.ligatures {
            text = format!("replace({text}, '{ligature}', '{letters}')");
        }
        if !folding.needs_unicode {
            return self.dialect.render_normalized_text(&text, folding.comparison);
        }
        let padding = TextComparison { case: CaseSensitivity::Exact, ..folding.comparison };
        self.dialect.render_unicode_lowercase(&self.dialect.render_normalized_text(&text, padding))
    }

    /// Rewrites `node` if it is a `LIKE` on case-insensitive text, and refuses it if it searches such text for letters.
    pub(super) fn adapt_search(&self, node: &mut Expr) -> Result<()> {
        if let Expr::Like { expr, pattern, .. } = node {
            let Some(operand) = self.find_caseless_operand(&[expr, pattern]) else { return Ok(()) };
            let folding = Folding::for_pattern(operand, &[expr, pattern]);
            for side in [expr, pattern] {
                **side = build_raw_sql(self.render_folded(side, &folding));
            }
            return Ok(());
        }
        let compared_arguments = list_compared_arguments(node);
        let is_letterless =
            |argument: &&Expr| get_string_literal(argument).is_some_and(|text| !text.contains(char::is_alphabetic));
        match self.find_caseless_operand(&compared_arguments) {
            Some(operand) if !compared_arguments.iter().any(is_letterless) => {
                Err(self.build_collation_refusal(operand))
            }
            _ => Ok(()),
        }
    }

    fn find_caseless_operand(&self, sides: &[&Expr]) -> Option<&Operand> {
        let mut operands = sides.iter().filter_map(|side| self.find_collation_source(side));
        operands.find(|operand| {
            operand.storage == Storage::UnfoldedText
                && operand.source.text_comparison.case != CaseSensitivity::Exact
                && find_lost_collation(&operand.source, &operand.stored).is_some()
        })
    }
}

/// The text that `node` searches and the text that it searches for; none if it is no search.
fn list_compared_arguments(node: &Expr) -> Vec<&Expr> {
    match (node, syntax::get_function_name(node)) {
        (Expr::Position { expr, r#in }, _) => vec![r#in, expr],
        (_, Some(name)) if SEARCH_FUNCTIONS.contains(&name.as_str()) => {
            syntax::get_arguments(node).into_iter().take(2).collect()
        }
        _ => Vec::new(),
    }
}
