//! Adds the transformations of ordinary ETL to a data flow.

use crate::dtsx::{Flow, format_connection, properties, split_type};

fn format_input(id: &str, columns: &str) -> String {
    format!(r#"<input refId="{id}"><inputColumns>{columns}</inputColumns></input>"#)
}

fn format_output(id: &str, columns: &str) -> String {
    format!(r#"<output refId="{id}"><outputColumns>{columns}</outputColumns></output>"#)
}

/// An output column whose `property` has the id of the column that it is computed from.
fn format_output_column(column: &str, property: &str, input_id: &str) -> String {
    let (name, data_type) = split_type(column);
    let settings = properties(&[(property, &format!("#{{{input_id}}}"))]);
    format!(r#"<outputColumn lineageId="{name}" dataType="{data_type}">{settings}</outputColumn>"#)
}

impl Flow {
    /// `on` is `input=reference`, and `copied` are reference columns. If `redirects`, unmatched rows leave by
    /// `NAME.unmatched`.
    pub fn add_lookup(
        self,
        name: &str,
        after: &str,
        reference: (&str, &str),
        on: &str,
        copied: &[&str],
        redirects: bool,
    ) -> Self {
        let (manager, sql) = reference;
        let (input_column, reference_column) = on.split_once('=').unwrap();
        let join = properties(&[("JoinToReferenceColumn", reference_column)]);
        let input = format_input(
            &format!("{name}.in"),
            &format!(r#"<inputColumn lineageId="{input_column}">{join}</inputColumn>"#),
        );
        let format_copy = |column: &&str| {
            format!(
                r#"<outputColumn lineageId="{column}">{}</outputColumn>"#,
                properties(&[("CopyFromReferenceColumn", column)])
            )
        };
        let matched = format_output(&format!("{name}.out"), &copied.iter().map(format_copy).collect::<String>());
        let unmatched = format_output(&format!("{name}.unmatched"), "");
        let settings = properties(&[("SqlCommand", sql), ("NoMatchBehavior", if redirects { "1" } else { "0" })]);
        let connection = format_connection(manager);
        let body = format!("{settings}{connection}<inputs>{input}</inputs><outputs>{matched}{unmatched}</outputs>");
        self.component(name, "Microsoft.Lookup", Some(after), &body)
    }

    pub fn add_conversion(self, after: &str, input_column: &str, output_column: &str) -> Self {
        let output = format_output(
            "Convert.out",
            &format_output_column(output_column, "SourceInputColumnLineageID", input_column),
        );
        let body = format!("<inputs>{}</inputs><outputs>{output}</outputs>", format_input("Convert.in", ""));
        self.component("Convert", "Microsoft.DataConvert", Some(after), &body)
    }

    /// A left Merge Join. Each side is an output and its columns, the first of which is the key.
    pub fn add_left_join(mut self, sides: [(&str, &str); 2]) -> Self {
        let (mut inputs, mut output_columns) = (String::new(), String::new());
        for (side, (after, columns)) in sides.into_iter().enumerate() {
            let mut input_columns = String::new();
            for (index, column) in columns.split(' ').enumerate() {
                let position = usize::from(index == 0);
                input_columns += &format!(
                    r#"<inputColumn refId="in.{column}" lineageId="{column}" cachedSortKeyPosition="{position}" />"#
                );
                output_columns += &format_output_column(column, "InputColumnID", &format!("in.{column}"));
            }
            inputs += &format_input(&format!("Join.in{side}"), &input_columns);
            self = self.connect(after, &format!("Join.in{side}"));
        }
        let settings = properties(&[("JoinType", "1"), ("NumKeyColumns", "1")]);
        let body = format!(
            "{settings}<inputs>{inputs}</inputs><outputs>{}</outputs>",
            format_output("Join.out", &output_columns)
        );
        self.component("Join", "Microsoft.MergeJoin", None, &body)
    }

    /// Each branch is an output and its columns, as `name` or `from>to`. The first branch has every column.
    pub fn add_union(mut self, branches: &[(&str, &str)]) -> Self {
        let (mut inputs, mut output_columns) = (String::new(), String::new());
        for (index, (after, columns)) in branches.iter().enumerate() {
            let mut input_columns = String::new();
            for (from, to) in columns.split(' ').map(|pair| pair.split_once('>').unwrap_or((pair, pair))) {
                let settings = properties(&[("OutputColumnLineageID", &format!("#{{{to}}}"))]);
                input_columns += &format!(r#"<inputColumn lineageId="{from}">{settings}</inputColumn>"#);
                output_columns.extend((index == 0).then(|| format!(r#"<outputColumn lineageId="{to}" />"#)));
            }
            inputs += &format_input(&format!("Union.in{index}"), &input_columns);
            self = self.connect(after, &format!("Union.in{index}"));
        }
        let body =
            format!("<inputs>{inputs}</inputs><outputs>{}</outputs>", format_output("Union.out", &output_columns));
        self.component("Union", "Microsoft.UnionAll", None, &body)
    }

    /// A Slowly Changing Dimension. `columns` are `name:type`, with SSIS's number for the type of the attribute.
    pub fn add_dimension(self, after: &str, table: &str, columns: &str) -> Self {
        let format_column = |(name, column_type): (&str, &str)| {
            let settings = properties(&[("ColumnType", column_type)]);
            format!(r#"<inputColumn name="{name}" lineageId="{name}">{settings}</inputColumn>"#)
        };
        let input =
            format_input("Dimension.in", &columns.split(' ').map(split_type).map(format_column).collect::<String>());
        let outputs = ["unchanged", "new", "fixed", "changing", "historical"]
            .map(|name| format_output(&format!("Dimension.{name}"), ""));
        let settings = properties(&[
            ("SqlCommand", &format!("SELECT * FROM {table}")),
            ("CurrentRowWhere", "[StartDate] IS NOT NULL AND [EndDate] IS NULL"),
        ]);
        let body = format!(
            "{settings}{}<inputs>{input}</inputs><outputs>{}</outputs>",
            format_connection("Dwh"),
            outputs.concat()
        );
        self.component("Dimension", "Microsoft.SCD", Some(after), &body)
    }
}
