//! Random SELECT statements of every shape, in SQL that all warehouses evaluate alike.
//!
//! Invariant: every table and every generated query has the integer columns `a` and `b` and the text column `t`, all
//! nullable, so any query can be the input of any shape.

use fastrand::Rng;

pub const KEYED_TABLES: [&str; 2] = ["items", "parts"];
/// `events` has no key.
pub const TABLES: [&str; 3] = ["items", "parts", "events"];

// In a template, `{x}`, `{y}` and `{z}` are inputs, and `{one|other}` is a random choice.

/// The shapes that are maintained incrementally.
pub const INCREMENTAL_SHAPES: &[&str] = &[
    "SELECT {x.a|x.b|x.a + x.b} AS a, {x.b|coalesce(x.b, 0)|CASE WHEN x.a > 1 THEN x.b END} AS b, x.t FROM {x} x \
     WHERE {x.b > 0|x.a IS NULL OR x.a <> 2|x.t <> 'p'|1 = 1}",
    "SELECT {x.a|y.a} AS a, {y.b|x.b + y.b} AS b, {x.t|y.t} AS t FROM {x} x JOIN {y} y ON {on}",
    "SELECT x.a, {y.b|coalesce(y.b, 7)} AS b, {x.t|y.t} AS t FROM {x} x LEFT JOIN {y} y ON {on}\
     {| WHERE y.b IS NULL OR y.b > 0}",
    "SELECT y.a AS a, x.b AS b, {x.t|y.t} AS t FROM {x} x RIGHT JOIN {y} y ON {on}",
    "SELECT {x.a|coalesce(x.a, y.a)} AS a, y.b AS b, {x.t|y.t} AS t FROM {x} x FULL JOIN {y} y ON {on}",
    "SELECT x.a AS a, y.b AS b, z.t AS t FROM {x} x, {y} y, {z} z WHERE x.a = y.a AND y.b = z.{a|b}",
    "SELECT x.a AS a, y.b AS b, z.t AS t FROM {x} x {LEFT |}JOIN items y ON y.id = x.a \
     LEFT JOIN parts z ON z.id = {x|y}.b",
    "SELECT x.a, x.b, x.t FROM {x} x WHERE EXISTS (SELECT 1 FROM {y} y WHERE {on})",
    "SELECT x.a, x.b, x.t FROM {x} x WHERE NOT EXISTS (SELECT 1 FROM {y} y WHERE {on})",
    "SELECT x.a, x.b, x.t FROM {x} x WHERE x.a IN (SELECT y.b FROM {y} y{| WHERE y.a > 1})",
    "SELECT x.a, {sum(x.b)|{count}} AS b, 'p' AS t FROM {x} x GROUP BY x.a{| HAVING count(*) > 1| HAVING sum(x.b) < 4}",
    "SELECT {count} AS a, CASE WHEN avg(x.b) >= 2 THEN sum(x.a) END AS b, x.t FROM {x} x GROUP BY x.t",
    "SELECT x.a, {max(x.b)|min(x.b)|count(DISTINCT x.b) - 0} AS b, {min|max}(x.t) AS t FROM {x} x GROUP BY x.a",
    "SELECT x.a + 1 AS a, sum(x.b) + max(x.b) AS b, x.t FROM {x} x GROUP BY x.a + 1, x.t",
    "SELECT {count} AS a, sum(x.b) AS b, 'q' AS t FROM {x} x WHERE x.a = 1",
    "SELECT DISTINCT x.a, {x.b|1} AS b, x.t FROM {x} x",
    "SELECT x.a, x.b, x.t FROM {x} x UNION ALL SELECT y.b, y.a, y.t FROM {y} y",
    "SELECT x.a, x.b, x.t FROM {x} x UNION{distinct} SELECT y.a, y.b, y.t FROM {y} y",
    "SELECT x.a, 1 AS b, x.t FROM {x} x INTERSECT{distinct} SELECT y.a, 1, y.t FROM {y} y",
    "SELECT x.a, 1 AS b, x.t FROM {x} x EXCEPT{distinct} SELECT y.a, 1, y.t FROM {y} y",
    "SELECT x.a, (SELECT {max|sum}(y.b) FROM {y} y WHERE y.a = x.a) AS b, x.t FROM {x} x",
    "SELECT x.a, {sum(x.b)|max(x.b)} OVER (PARTITION BY x.{a|t}{| ORDER BY coalesce(x.b, 0)}) AS b, x.t FROM {x} x",
    "SELECT x.a, {rank|dense_rank}() OVER (PARTITION BY x.a ORDER BY coalesce(x.b, 9)) - 0 AS b, x.t FROM {x} x",
    "SELECT r.a, r.b, r.t FROM (SELECT x.a, x.b, x.t, \
     row_number() OVER (PARTITION BY x.a ORDER BY coalesce(x.b, 9), coalesce(x.t, 'z')) AS n FROM {x} x) r WHERE r.n = 1",
    LIMIT_SHAPE,
];

/// Only equal rows are ties, so any choice among them gives one result.
pub const LIMIT_SHAPE: &str = "SELECT r.a, r.b, r.t FROM (SELECT x.a, x.b, x.t FROM {x} x \
    ORDER BY coalesce(x.a, 9){| DESC}, coalesce(x.b, 9){| DESC}, coalesce(x.t, 'z') {limit}) r";

/// The shapes that may be recomputed.
pub const OTHER_SHAPES: &[&str] = &[
    "SELECT x.a AS a, y.b AS b, x.t AS t FROM {x} x {LEFT |}JOIN {y} y ON x.a < y.b",
    "SELECT x.a, x.b, x.t FROM {x} x WHERE x.a NOT IN (SELECT y.b FROM {y} y WHERE y.a = 1)",
    "SELECT x.a, x.b, x.t FROM {x} x WHERE x.b < (SELECT max(y.b) FROM {y} y)",
    "SELECT x.a, rank() OVER (ORDER BY coalesce(x.b, 9)) - 0 AS b, x.t FROM {x} x",
];

/// Not every warehouse allows this in a subquery.
pub const COMMON_TABLE_SHAPE: &str = "WITH c AS (SELECT x.a, x.b, x.t FROM {x} x), \
    d AS (SELECT c.a, sum(c.b) AS total FROM c GROUP BY c.a) SELECT c.a, d.total AS b, c.t FROM c JOIN d ON d.a = c.a";

/// Its result has the key `a`, which is never NULL.
pub const KEYED_SHAPE: &str = "SELECT coalesce(x.a, 0) AS a, {sum(x.b)|max(x.b)|{count}} AS b, min(x.t) AS t FROM {x} x GROUP BY coalesce(x.a, 0)";

const JOIN_CONDITION: &str = "{x.a = y.a|x.a = y.b|x.t = y.t|x.a = y.a AND x.t = y.t|x.a + 1 = y.a}\
    {|| AND x.b <= y.b| AND y.b > 0| AND x.b BETWEEN y.b - 1 AND y.b}";

/// ClickHouse's counts are unsigned, and have no common type with the other integers.
const COUNT: &str = "count({*|x.b}) - 0";

pub struct SelectGenerator {
    pub random: Rng,
    /// What makes a set operation remove duplicates.
    pub distinct_keyword: &'static str,
    /// The template of what follows an ORDER BY to keep some rows.
    pub limit_clause: &'static str,
    /// The source tables that an input may read.
    pub source_tables: &'static [&'static str],
    /// The targets that an input may read with `ref`.
    pub referable_targets: Vec<String>,
    /// The shapes that an input may have.
    pub input_shapes: Vec<&'static str>,
}

impl SelectGenerator {
    /// Expands `template`, with inputs that nest up to `depth` further shapes.
    pub fn generate_select(&mut self, template: &str, depth: u32) -> String {
        let mut sql = String::new();
        let mut remaining = template;
        while let Some((text, rest)) = remaining.split_once('{') {
            let (choices, rest) = split_choices(rest);
            sql += text;
            sql += &self.expand_placeholder(&choices, depth);
            remaining = rest;
        }
        sql + remaining
    }

    fn expand_placeholder(&mut self, choices: &[&str], depth: u32) -> String {
        match choices {
            ["x"] => self.generate_input(depth),
            // Two deep inputs would multiply the rows.
            ["y" | "z"] => self.generate_input(depth.saturating_sub(1)),
            ["on"] => self.generate_select(JOIN_CONDITION, depth),
            ["count"] => self.generate_select(COUNT, depth),
            ["limit"] => self.generate_select(self.limit_clause, depth),
            ["distinct"] => self.distinct_keyword.to_owned(),
            _ => {
                let choice = self.random.choice(choices).unwrap();
                self.generate_select(choice, depth)
            }
        }
    }

    fn generate_input(&mut self, depth: u32) -> String {
        if depth > 0 {
            let shape = *self.random.choice(&self.input_shapes).unwrap();
            return format!("({})", self.generate_select(shape, depth - 1));
        }
        match self.random.choice(&self.referable_targets) {
            Some(target) if self.random.u32(..6) == 0 => format!("ref('{target}')"),
            _ => self.random.choice(self.source_tables).unwrap().to_string(),
        }
    }
}

/// Splits the text after a `{` into the choices up to its `}`, and the text after that.
fn split_choices(text: &str) -> (Vec<&str>, &str) {
    let mut choices = Vec::new();
    let mut start = 0;
    let mut open_brace_count = 0;
    for (index, character) in text.char_indices() {
        match (character, open_brace_count) {
            ('|' | '}', 0) => {
                choices.push(&text[start..index]);
                start = index + 1;
                if character == '}' {
                    return (choices, &text[start..]);
                }
            }
            ('{', _) => open_brace_count += 1,
            ('}', _) => open_brace_count -= 1,
            _ => {}
        }
    }
    panic!("a brace is not closed in `{text}`")
}
