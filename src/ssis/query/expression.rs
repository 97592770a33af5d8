//! Parses the SSIS expression language, as packages store it, and translates it to T-SQL.
//!
//! Invariant: an expression that is not understood in full yields `Value::Unsupported`, and never a partial result.

use super::data_type::{DataType, TypeFamily};
use super::relation::{Value, Values};
use super::scalar::{Caveats, Scalar, translate_function, translate_operator};

/// From the lowest precedence to the highest. An operator comes before any that is a prefix of it.
const BINARY_OPERATORS: [&[&str]; 6] =
    [&["||"], &["&&"], &["==", "!="], &["<=", ">=", "<", ">"], &["+", "-"], &["*", "/", "%"]];
const CLOCK_VARIABLES: [&str; 4] =
    ["System::StartTime", "System::ContainerStartTime", "System::CreationDate", "System::EventHandlerStartTime"];
const MAX_DEPTH: usize = 64;
/// A nullable condition is written twice, so nesting can double the length at each level.
const MAX_SQL_BYTES: usize = 64 << 10;
const SYNTAX_ERROR: &str = "has an expression that could not be parsed";

type Result<T> = std::result::Result<T, String>;

struct ExpressionParser<'a> {
    rest: &'a str,
    columns: &'a Values,
    caveats: &'a mut Caveats,
    depth: usize,
    /// The number of operators and function calls. Casts are not counted.
    operation_count: usize,
    reads_clock: bool,
    reads_target: bool,
}

/// `text` refers to the entries of `columns` as `#{lineage id}`.
pub fn translate_expression(text: &str, columns: &Values, caveats: &mut Caveats) -> Value {
    let mut parser = ExpressionParser {
        rest: text,
        columns,
        caveats,
        depth: 0,
        operation_count: 0,
        reads_clock: false,
        reads_target: false,
    };
    match parser.parse_conditional() {
        Err(reason) => Value::Unsupported(reason),
        Ok(_) if !parser.rest.trim().is_empty() => Value::Unsupported(SYNTAX_ERROR.to_owned()),
        Ok(_) if parser.reads_target => Value::Stored(String::new()),
        Ok(_) if parser.reads_clock && parser.operation_count == 0 => Value::LoadTime,
        Ok(_) if parser.reads_clock => Value::Unsupported("depends on the time of the load".to_owned()),
        Ok(scalar) => Value::Sql(scalar),
    }
}

impl<'a> ExpressionParser<'a> {
    fn consume_symbol(&mut self, symbol: &str) -> bool {
        self.rest.trim_start().strip_prefix(symbol).map(|rest| self.rest = rest).is_some()
    }

    fn expect_symbol(&mut self, symbol: &str) -> Result<()> {
        if self.consume_symbol(symbol) { Ok(()) } else { Err(SYNTAX_ERROR.to_owned()) }
    }

    /// Returns the text before `delimiter`, and consumes both.
    fn consume_until(&mut self, delimiter: char) -> Result<&'a str> {
        let (text, rest) = self.rest.split_once(delimiter).ok_or(SYNTAX_ERROR)?;
        self.rest = rest;
        Ok(text)
    }

    fn consume_word(&mut self) -> &'a str {
        let text = self.rest.trim_start();
        let is_word_character = |character: char| character.is_alphanumeric() || matches!(character, '_' | '.');
        let word;
        (word, self.rest) = text.split_at(text.find(|character| !is_word_character(character)).unwrap_or(text.len()));
        word
    }

    /// Calls `parse` within the limits on nesting and length.
    fn parse_nested(&mut self, parse: fn(&mut Self) -> Result<Scalar>) -> Result<Scalar> {
        self.depth += 1;
        let scalar = if self.depth <= MAX_DEPTH { Some(parse(self)?) } else { None };
        self.depth -= 1;
        let too_complex = || format!("has an expression of more than {MAX_DEPTH} levels or {MAX_SQL_BYTES} bytes");
        scalar.filter(|scalar| scalar.sql.len() <= MAX_SQL_BYTES).ok_or_else(too_complex)
    }

    fn parse_conditional(&mut self) -> Result<Scalar> {
        let condition = self.parse_binary(0)?;
        if !self.consume_symbol("?") {
            return Ok(condition);
        }
        self.operation_count += 1;
        let if_true = self.parse_nested(Self::parse_conditional)?.into_value();
        self.expect_symbol(":")?;
        let if_false = self.parse_nested(Self::parse_conditional)?.into_value();
        let family = if if_true.family == TypeFamily::Integer { if_false.family } else { if_true.family };
        Ok(Scalar::new(condition.render_case(&if_true.sql, &if_false.sql), family))
    }

    fn parse_binary(&mut self, precedence: usize) -> Result<Scalar> {
        let Some(operators) = BINARY_OPERATORS.get(precedence) else { return self.parse_nested(Self::parse_unary) };
        let mut left = self.parse_binary(precedence + 1)?;
        while let Some(operator) = operators.iter().find(|operator| self.consume_symbol(operator)) {
            self.operation_count += 1;
            let right = self.parse_binary(precedence + 1)?;
            left = translate_operator(operator, left, right, self.caveats);
            if left.sql.len() > MAX_SQL_BYTES {
                return Err(format!("has an expression of more than {MAX_SQL_BYTES} bytes"));
            }
        }
        Ok(left)
    }

    fn parse_unary(&mut self) -> Result<Scalar> {
        if self.consume_symbol("!") {
            self.operation_count += 1;
            let operand = self.parse_nested(Self::parse_unary)?;
            return Ok(Scalar::from_predicate(format!("(NOT {})", operand.to_predicate()), operand.is_nullable));
        }
        if self.consume_symbol("-") {
            self.operation_count += 1;
            let operand = self.parse_nested(Self::parse_unary)?.into_value();
            return Ok(Scalar::new(format!("(-{})", operand.sql), operand.family));
        }
        if !self.consume_symbol("(") {
            return self.parse_operand();
        }
        if let Some(data_type) = self.parse_type()? {
            return self.parse_nested(Self::parse_unary)?.cast(&data_type, false, self.caveats);
        }
        let scalar = self.parse_conditional()?;
        self.expect_symbol(")")?;
        Ok(scalar)
    }

    /// Parses a type and the parenthesis after it, such as `DT_WSTR,50)`, if one follows.
    fn parse_type(&mut self) -> Result<Option<DataType>> {
        if !self.consume_symbol("DT_") {
            return Ok(None);
        }
        let mut parts = self.consume_until(')')?.split(',').map(str::trim);
        let name = parts.next().unwrap_or_default();
        let arguments: Vec<_> =
            parts.map(|part| part.parse().map_err(|_| SYNTAX_ERROR)).collect::<std::result::Result<_, _>>()?;
        Ok(Some(DataType::from_cast(name, &arguments)))
    }

    fn parse_operand(&mut self) -> Result<Scalar> {
        if self.consume_symbol("#{") {
            let lineage_id = self.consume_until('}')?;
            return self.read_column(lineage_id);
        }
        if self.consume_symbol("@[") {
            let variable = self.consume_until(']')?;
            if !CLOCK_VARIABLES.iter().any(|name| name.eq_ignore_ascii_case(variable)) {
                return Err(format!("reads the variable {variable}"));
            }
            return Ok(self.read_clock());
        }
        if self.consume_symbol("\"") {
            return self.parse_text();
        }
        let word = if self.consume_symbol("[") { self.consume_until(']')? } else { self.consume_word() }.to_uppercase();
        let is_number = word.parse::<f64>().is_ok() && word.bytes().all(|byte| byte.is_ascii_digit() || byte == b'.');
        match word.as_str() {
            "TRUE" | "FALSE" => Ok(Scalar::from_boolean(word == "TRUE")),
            _ if is_number && word.contains('.') => Ok(Scalar::new(word, TypeFamily::Decimal)),
            _ if is_number => Ok(Scalar::new(word, TypeFamily::Integer)),
            _ => self.parse_call(&word),
        }
    }

    fn read_clock(&mut self) -> Scalar {
        self.reads_clock = true;
        Scalar::new("NULL".to_owned(), TypeFamily::Time)
    }

    fn read_column(&mut self, lineage_id: &str) -> Result<Scalar> {
        match self.columns.get(lineage_id).ok_or("reads an unknown column")? {
            Value::Sql(scalar) => Ok(scalar.clone()),
            Value::LoadTime => Ok(self.read_clock()),
            Value::Stored(_) => {
                self.reads_target = true;
                Ok(Scalar::new("NULL".to_owned(), TypeFamily::Other))
            }
            Value::Unsupported(reason) => Err(format!("reads a column that has no translation: {reason}")),
        }
    }

    /// Parses what follows the opening quote of a text constant.
    fn parse_text(&mut self) -> Result<Scalar> {
        let mut text = String::new();
        let mut characters = self.rest.chars();
        loop {
            match characters.next().ok_or(SYNTAX_ERROR)? {
                '"' => break,
                '\\' => text.push(match characters.next() {
                    Some('t') => '\t',
                    Some(escaped @ ('"' | '\\')) => escaped,
                    _ => return Err("has a text constant with an escape sequence that is not translated".to_owned()),
                }),
                character => text.push(character),
            }
        }
        self.rest = characters.as_str();
        Ok(Scalar::new(format!("N'{}'", text.replace('\'', "''")), TypeFamily::Text))
    }

    fn parse_call(&mut self, name: &str) -> Result<Scalar> {
        self.expect_symbol("(")?;
        if name == "NULL" {
            let data_type = self.parse_type()?.filter(|data_type| !data_type.sql.is_empty()).ok_or(SYNTAX_ERROR)?;
            return Ok(Scalar::new(format!("CAST(NULL AS {})", data_type.sql), data_type.family));
        }
        if matches!(name, "GETDATE" | "GETUTCDATE") {
            self.expect_symbol(")")?;
            return Ok(self.read_clock());
        }
        let mut arguments = vec![self.parse_conditional()?];
        while self.consume_symbol(",") {
            arguments.push(self.parse_conditional()?);
        }
        self.expect_symbol(")")?;
        self.operation_count += 1;
        translate_function(name, arguments, self.caveats)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns the value, and whether it has a caveat.
    fn translate(text: &str) -> (Value, bool) {
        let families = [("n", TypeFamily::Integer), ("s", TypeFamily::Text), ("f", TypeFamily::Float)];
        let columns =
            families.map(|(name, family)| (name.to_owned(), Value::Sql(Scalar::new(name.to_owned(), family))));
        let mut caveats = Caveats::new();
        (translate_expression(text, &columns.into(), &mut caveats), !caveats.is_empty())
    }

    #[test]
    fn expressions_keep_their_ssis_semantics_or_have_a_caveat() {
        for (text, expected_sql, expects_caveat) in [
            ("1 - #{n} - -2 * 3", "((1 - n) - ((-2) * 3))", false),
            ("[ISNULL](#{n}) ? 0 : #{n}", "CASE WHEN (n IS NULL) THEN 0 ELSE n END", false),
            ("#{n} >= 1 ? 1 : 2", "CASE WHEN (n >= 1) THEN 1 WHEN NOT (n >= 1) THEN 2 END", false),
            ("#{n} != 1 || #{n} < 2 && !TRUE", "((n <> 1) OR ((n < 2) AND (NOT (CAST(1 AS bit) <> 0))))", false),
            (r#"[TRIM](#{s}) + "it's \"""#, r#"(LTRIM(RTRIM(s)) + N'it''s "')"#, false),
            ("[LEN](#{s})", "(LEN(s + N'.') - 1)", false),
            ("(DT_STR,5,1252)#{s}", "s", false),
            ("(DT_NUMERIC,9,2)#{n} + 1", "(CAST(n AS decimal(9, 2)) + 1)", false),
            ("NULL(DT_WSTR,9)", "CAST(NULL AS nvarchar(9))", false),
            ("(DT_I4)#{f}", "CAST(ROUND(f, 0) AS int)", true),
            (r#"#{s} == "a""#, "(s = N'a')", true),
        ] {
            let (Value::Sql(scalar), has_caveat) = translate(text) else { panic!("{text} was not translated") };
            assert_eq!((scalar.sql.as_str(), has_caveat), (expected_sql, expects_caveat), "{text}");
        }
        assert_eq!(translate("(DT_DBDATE)(@[System::StartTime])").0, Value::LoadTime);
    }

    #[test]
    fn unknown_and_malformed_expressions_are_unsupported() {
        let deeply_nested = format!("{}1{}", "(".repeat(5000), ")".repeat(5000));
        for text in
            ["@[User::Cutoff]", "[YEAR]([GETDATE]())", "[HEX](1)", "#{n} & 1", "1 +", "\"a", "", "0x1F", &deeply_nested]
        {
            assert!(matches!(translate(text).0, Value::Unsupported(_)), "{text}");
        }
    }
}
