//! Splits a batch into statements. sqlparser reads the queries and expressions; the statements around them
//! are read here, because its grammar for them is both wider and narrower than SQL Server 2012's.

pub mod ast;
mod ddl;
mod dml;

use ast::{CallArgument, Command, Ddl, Declaration, Name, Statement};
use sqlparser::ast::{Expr, Query};
use sqlparser::dialect::MsSqlDialect;
use sqlparser::parser::Parser;
use sqlparser::tokenizer::{Token, Tokenizer};

use crate::error::{Error, Result, fail};
use crate::value::Type;

const TABLE_HINTS: &str = "NOLOCK HOLDLOCK UPDLOCK XLOCK TABLOCK TABLOCKX ROWLOCK PAGLOCK READPAST NOWAIT INDEX \
    READCOMMITTED READCOMMITTEDLOCK READUNCOMMITTED REPEATABLEREAD SERIALIZABLE FORCESEEK FORCESCAN";
/// Words that start a statement, but that sqlparser would take for an alias.
const STARTERS: &str = "BEGIN COMMIT ROLLBACK SAVE WAITFOR USE BREAK";

pub fn batch(sql: &str) -> Result<Vec<Statement>> {
    let mut reader = Reader::new(sql)?;
    let statements = reader.statements()?;
    reader.finish()?;
    if reader.count > 1 && reader.saw_lone_statement {
        fail!(111, "'CREATE VIEW' and 'CREATE SCHEMA' must be the only statement in a query batch.");
    }
    Ok(statements)
}

pub fn query(sql: &str) -> Result<Box<Query>> {
    Ok(Reader::new(sql)?.parser.parse_query()?)
}

/// Reads `name type, ...`, as in the parameter list of `sp_executesql`.
pub fn declarations(text: &str) -> Result<Vec<Declaration>> {
    let mut reader = Reader::new(text)?;
    let declarations = if text.trim().is_empty() { Vec::new() } else { reader.list(Reader::declaration)? };
    reader.finish()?;
    Ok(declarations)
}

pub fn parse_identifiers(text: &str) -> Result<Vec<String>> {
    let mut reader = Reader::new(text)?;
    let identifiers = reader.list(Reader::identifier)?;
    reader.finish()?;
    Ok(identifiers)
}

fn is_one_of(token: &Token, words: &str) -> bool {
    matches!(token, Token::Word(word) if word.quote_style.is_none()
        && words.split(' ').any(|one| one.eq_ignore_ascii_case(&word.value)))
}

/// Drops hints, and evens out the forms that sqlparser does not know.
fn simplify(tokens: &[Token]) -> Vec<Token> {
    let solid: Vec<usize> = (0..tokens.len()).filter(|&at| !matches!(tokens[at], Token::Whitespace(_))).collect();
    let token = |n: usize| solid.get(n).map_or(&Token::EOF, |&at| &tokens[at]);
    let (mut kept, mut n) = (Vec::with_capacity(tokens.len()), 0);
    if is_one_of(token(0), "INSERT") && is_one_of(token(1), "BULK") {
        // Its options look like hints, but matter.
        return tokens.into();
    }
    while n < solid.len() {
        let hint = is_one_of(token(n), "OPTION") || is_one_of(token(n), "WITH") && is_one_of(token(n + 2), TABLE_HINTS);
        if hint && *token(n + 1) == Token::LParen {
            let mut depth = 0;
            while n < solid.len() && !(depth == 1 && *token(n) == Token::RParen) {
                depth += i32::from(*token(n) == Token::LParen) - i32::from(*token(n) == Token::RParen);
                n += 1;
            }
        } else if !(n >= 2 && is_one_of(token(n), "CHANGES") && is_one_of(token(n - 2), "CHANGETABLE")) {
            let spaces = if n == 0 { 0 } else { solid[n - 1] + 1 };
            if is_one_of(token(n), STARTERS) && !is_one_of(token(n + 1), "IMMEDIATE AFTER") {
                kept.push(Token::SemiColon);
            }
            kept.extend_from_slice(&tokens[spaces..=solid[n]]);
        }
        n += 1;
    }
    kept
}

struct Reader {
    parser: Parser<'static>,
    count: usize,
    saw_lone_statement: bool,
}

impl Reader {
    fn new(sql: &str) -> Result<Self> {
        let tokens = Tokenizer::new(&MsSqlDialect {}, sql).tokenize().map_err(Error::syntax)?;
        let parser = Parser::new(&MsSqlDialect {}).with_recursion_limit(200).with_tokens(simplify(&tokens));
        Ok(Self { parser, count: 0, saw_lone_statement: false })
    }

    fn peek(&self, n: usize) -> &Token {
        &self.parser.peek_nth_token_ref(n).token
    }

    fn unexpected(&self) -> Error {
        Error::syntax(self.peek(0))
    }

    fn finish(&self) -> Result<()> {
        if *self.peek(0) == Token::EOF { Ok(()) } else { Err(self.unexpected()) }
    }

    /// Whether these words come next, in this order.
    fn sees(&self, words: &str) -> bool {
        words.split(' ').enumerate().all(|(n, word)| is_one_of(self.peek(n), word))
    }

    fn eat(&mut self, words: &str) -> bool {
        let found = self.sees(words);
        if found {
            words.split(' ').for_each(|_| self.parser.advance_token());
        }
        found
    }

    fn expect(&mut self, words: &str) -> Result<()> {
        if self.eat(words) { Ok(()) } else { Err(self.unexpected()) }
    }

    fn skip_semicolons(&mut self) {
        while self.parser.consume_token(&Token::SemiColon) {}
    }

    fn identifier(&mut self) -> Result<String> {
        let Token::Word(word) = self.peek(0) else { return Err(self.unexpected()) };
        let name = word.value.clone();
        if name.chars().count() > 128 {
            fail!(103, "The identifier that starts with '{name}' is too long. Maximum length is 128.");
        }
        self.parser.advance_token();
        Ok(name)
    }

    fn name(&mut self) -> Result<Name> {
        let mut parts = vec![self.identifier()?];
        while self.parser.consume_token(&Token::Period) {
            parts.push(if *self.peek(0) == Token::Period { String::new() } else { self.identifier()? });
        }
        Ok(Name::from_parts(parts))
    }

    fn integer(&mut self) -> Result<i64> {
        let sign = if self.parser.consume_token(&Token::Minus) { "-" } else { "" };
        let digits = self.parser.next_token().to_string();
        format!("{sign}{digits}").parse().map_err(|_| Error::syntax(digits))
    }

    fn expression(&mut self) -> Result<Expr> {
        Ok(self.parser.parse_expr()?)
    }

    fn list<T>(&mut self, mut item: impl FnMut(&mut Self) -> Result<T>) -> Result<Vec<T>> {
        let mut items = vec![item(self)?];
        while self.parser.consume_token(&Token::Comma) {
            items.push(item(self)?);
        }
        Ok(items)
    }

    fn bracketed<T>(&mut self, item: impl FnMut(&mut Self) -> Result<T>) -> Result<Vec<T>> {
        self.parser.expect_token(&Token::LParen)?;
        let items = self.list(item)?;
        self.parser.expect_token(&Token::RParen)?;
        Ok(items)
    }

    /// A list in brackets, or nothing if no bracket follows.
    fn maybe_bracketed<T>(&mut self, item: impl FnMut(&mut Self) -> Result<T>) -> Result<Vec<T>> {
        if *self.peek(0) == Token::LParen { self.bracketed(item) } else { Ok(Vec::new()) }
    }

    fn data_type(&mut self) -> Result<Type> {
        let name = if self.eat("DOUBLE PRECISION") { "float".into() } else { self.identifier()? };
        let arguments = self.maybe_bracketed(|reader| Ok(reader.parser.next_token().to_string()))?;
        Type::parse(&format!("{name}({})", arguments.join(",")), 1)
    }

    fn declaration(&mut self) -> Result<Declaration> {
        let name = self.identifier()?;
        self.eat("AS");
        if self.sees("TABLE") || self.sees("CURSOR") {
            return Err(Error::not_modelled("table variables and cursors"));
        }
        let ty = self.data_type()?;
        let value = self.parser.consume_token(&Token::Eq).then(|| self.expression()).transpose()?;
        self.eat_output();
        Ok(Declaration { name, ty, value })
    }

    fn eat_output(&mut self) -> bool {
        self.eat("OUTPUT") || self.eat("OUT")
    }

    fn statements(&mut self) -> Result<Vec<Statement>> {
        let mut statements = Vec::new();
        loop {
            self.skip_semicolons();
            if *self.peek(0) == Token::EOF || self.sees("END") {
                return Ok(statements);
            }
            statements.push(self.statement()?);
        }
    }

    fn statement(&mut self) -> Result<Statement> {
        self.skip_semicolons();
        self.count += 1;
        let start = self.parser.index();
        let command = self.command()?;
        self.saw_lone_statement |= matches!(command, Command::Ddl(Ddl::CreateSchema(_) | Ddl::CreateView { .. }));
        let text: String = (start..self.parser.index()).map(|at| self.parser.token_at(at).to_string()).collect();
        Ok(Statement { text: text.trim().into(), command })
    }

    fn block(&mut self, end: &str) -> Result<Vec<Statement>> {
        let statements = self.statements()?;
        self.expect(end)?;
        Ok(statements)
    }

    fn command(&mut self) -> Result<Command> {
        if let Some(command) = self.dml()? {
            return Ok(command);
        }
        if let Some(ddl) = self.ddl()? {
            return Ok(Command::Ddl(ddl));
        }
        Ok(match self.identifier()?.to_uppercase().as_str() {
            "IF" => {
                let (condition, then) = (self.expression()?, Box::new(self.statement()?));
                self.skip_semicolons();
                let otherwise = self.eat("ELSE").then(|| self.statement().map(Box::new)).transpose()?;
                Command::If { condition, then, otherwise }
            }
            "WHILE" => Command::While { condition: self.expression()?, body: Box::new(self.statement()?) },
            "BEGIN" if self.eat("TRY") => {
                let body = self.block("END TRY")?;
                self.skip_semicolons();
                self.expect("BEGIN CATCH")?;
                Command::Try { body, catch: self.block("END CATCH")? }
            }
            "BEGIN" if is_one_of(self.peek(0), "TRAN TRANSACTION") => {
                self.transaction_name().map(|_| Command::Begin)?
            }
            "BEGIN" => Command::Block(self.block("END")?),
            "COMMIT" => self.transaction_name().map(|_| Command::Commit)?,
            "ROLLBACK" => Command::Rollback(self.transaction_name()?),
            "SAVE" => Command::Save(self.transaction_name()?.ok_or_else(|| self.unexpected())?),
            "BREAK" => Command::Break,
            "RECONFIGURE" => {
                self.eat("WITH OVERRIDE");
                Command::Reconfigure
            }
            "RETURN" => Command::Return,
            "DECLARE" => Command::Declare(self.list(Self::declaration)?),
            "SET" => self.set()?,
            "USE" => Command::Use(self.identifier()?),
            "PRINT" => Command::Print(self.expression()?),
            "THROW" if self.at_value() => Command::Throw(self.list(Self::expression)?),
            "THROW" => Command::Throw(Vec::new()),
            "RAISERROR" => Command::Raise(self.bracketed(Self::expression)?),
            "WAITFOR" if self.eat("DELAY") => Command::WaitFor(self.expression()?),
            "EXEC" | "EXECUTE" => self.call()?,
            verb @ ("GRANT" | "DENY" | "REVOKE") => {
                let state = verb.chars().next().filter(|_| verb != "REVOKE");
                let rights = self.list(Self::identifier)?;
                self.expect("ON")?;
                let table = self.name()?;
                self.expect(if state.is_some() { "TO" } else { "FROM" })?;
                Command::Ddl(Ddl::SetPermission { state, rights, table, grantee: self.identifier()? })
            }
            word @ ("MERGE" | "BACKUP" | "RESTORE" | "DBCC" | "GOTO" | "KILL") => {
                return Err(Error::not_modelled(word));
            }
            word => return Err(Error::syntax(word)),
        })
    }

    /// Whether a constant or a variable comes next, as opposed to another statement.
    fn at_value(&self) -> bool {
        match self.peek(0) {
            Token::Word(word) => word.value.starts_with('@') || self.sees("NULL"),
            token => !matches!(token, Token::SemiColon | Token::EOF | Token::LParen),
        }
    }

    fn transaction_name(&mut self) -> Result<Option<String>> {
        const NEXT: &str =
            "SELECT INSERT UPDATE DELETE SET IF ELSE END EXEC EXECUTE DECLARE CREATE ALTER DROP TRUNCATE RETURN PRINT";
        let named = (self.eat("TRAN") || self.eat("TRANSACTION"))
            && matches!(self.peek(0), Token::Word(_))
            && !is_one_of(self.peek(0), NEXT);
        named.then(|| self.identifier()).transpose()
    }

    fn set(&mut self) -> Result<Command> {
        if self.eat("TRANSACTION ISOLATION LEVEL") {
            let levels = ["READ COMMITTED", "READ UNCOMMITTED", "REPEATABLE READ", "SERIALIZABLE", "SNAPSHOT"];
            let level = levels.into_iter().find(|level| self.eat(level)).ok_or_else(|| self.unexpected())?;
            return Ok(Command::Set { options: vec!["ISOLATION".into()], value: level.into() });
        }
        if self.eat("IDENTITY_INSERT") {
            return Ok(Command::IdentityInsert(self.name()?, self.identifier()?.eq_ignore_ascii_case("ON")));
        }
        let options = self.list(|reader| Ok(reader.identifier()?.to_uppercase()))?;
        if options[0].starts_with('@') {
            let variable = options[0].clone();
            if *self.peek(1) == Token::Eq && *self.peek(0) != Token::Eq {
                return Err(Error::not_modelled("compound assignment"));
            }
            self.parser.expect_token(&Token::Eq)?;
            return Ok(Command::Assign(variable, self.expression()?));
        }
        let value = match self.peek(0) {
            Token::Word(_) => self.identifier()?.to_uppercase(),
            _ => self.integer()?.to_string(),
        };
        Ok(Command::Set { options, value })
    }

    /// Reads `@name =`, if that comes next.
    fn assigned_variable(&mut self) -> Result<Option<String>> {
        let name = (*self.peek(1) == Token::Eq).then(|| self.identifier()).transpose()?;
        if name.is_some() {
            self.parser.advance_token();
        }
        Ok(name)
    }

    fn call(&mut self) -> Result<Command> {
        if *self.peek(0) == Token::LParen {
            return Ok(Command::Execute(self.expression()?));
        }
        let (status, name) = (self.assigned_variable()?, self.name()?);
        let argument = |reader: &mut Self| {
            let (name, value) = (reader.assigned_variable()?, reader.expression()?);
            // A procedure takes constants and variables, never expressions.
            if !matches!(value, Expr::Value(_) | Expr::Identifier(_) | Expr::UnaryOp { .. }) {
                return Err(Error::syntax(value));
            }
            Ok(CallArgument { name, value, output: reader.eat_output() })
        };
        let arguments = if self.at_value() { self.list(argument)? } else { Vec::new() };
        Ok(Command::Call { status, name, arguments })
    }
}
