//! Builds small packages, with just the elements and attributes that the importer reads.

fn escape(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('"', "&quot;").replace('\n', "&#xA;")
}

pub fn build_manager(name: &str, connection: &str) -> String {
    format!(
        r#"<DTS:ConnectionManager xmlns:DTS="www.microsoft.com/SqlServer/Dts" DTS:CreationName="OLEDB"
             DTS:ObjectName="{name}" DTS:DTSID="{{ID-{name}}}">
           <DTS:ObjectData><DTS:ConnectionManager DTS:ConnectionString="{}">
             <DTS:Password DTS:Name="Password" Sensitive="1">hunter2</DTS:Password>
           </DTS:ConnectionManager></DTS:ObjectData>
         </DTS:ConnectionManager>"#,
        escape(connection)
    )
}

pub fn package(managers: &str, tasks: &[String]) -> String {
    format!(
        r#"<?xml version="1.0"?>
<DTS:Executable xmlns:DTS="www.microsoft.com/SqlServer/Dts" DTS:ObjectName="Load">
  <DTS:Property DTS:Name="PackageFormatVersion">8</DTS:Property>
  <DTS:ConnectionManagers>{managers}</DTS:ConnectionManagers>
  <DTS:Executables>{}</DTS:Executables>
</DTS:Executable>"#,
        tasks.join("\n")
    )
}

pub fn task(name: &str, kind: &str, data: &str) -> String {
    format!(
        r#"<DTS:Executable DTS:ObjectName="{name}" DTS:CreationName="{kind}"><DTS:ObjectData>{data}</DTS:ObjectData></DTS:Executable>"#
    )
}

pub fn control(operation: &str, state: &str) -> String {
    let data = format!(
        r#"<CDCControlTask Connection="Shop" StateConnection="Dwh" TaskOperation="{operation}"
             AutomaticStatePersistence="True" StateName="{state}" StateTable="[dbo].[cdc_states]" />"#
    );
    task(operation, "Attunity.CdcControlTask", &data)
}

/// An Execute SQL task on the warehouse.
pub fn sql(name: &str, text: &str) -> String {
    let data = format!(
        r#"<SQLTask:SqlTaskData xmlns:SQLTask="www.microsoft.com/sqlserver/dts/tasks/sqltask"
             SQLTask:Connection="{{ID-Dwh}}" SQLTask:SqlStatementSource="{}" />"#,
        escape(text)
    );
    task(name, "Microsoft.ExecuteSQLTask", &data)
}

pub fn properties(pairs: &[(&str, &str)]) -> String {
    let each = pairs.iter().map(|(name, value)| format!(r#"<property name="{name}">{}</property>"#, escape(value)));
    format!("<properties>{}</properties>", each.collect::<String>())
}

pub fn format_connection(manager: &str) -> String {
    format!(
        r#"<connections><connection connectionManagerRefId="Project.ConnectionManagers[{manager}]" /></connections>"#
    )
}

/// Splits `name:type`. The default type is a 4-byte integer.
pub fn split_type(column: &str) -> (&str, &str) {
    column.split_once(':').unwrap_or((column, "i4"))
}

/// A data flow. A column's lineage id is its name, and an output's id is `component.output`.
#[derive(Default)]
pub struct Flow {
    components: String,
    paths: String,
}

impl Flow {
    pub fn component(mut self, name: &str, class: &str, after: Option<&str>, body: &str) -> Self {
        self.components += &format!(r#"<component name="{name}" componentClassID="{class}">{body}</component>"#);
        self.paths.extend(after.map(|output| format!(r#"<path startId="{output}" endId="{name}.in" />"#)));
        self
    }

    /// `columns` are names, or `name:type`.
    fn source(self, name: &str, class: &str, settings: &[(&str, &str)], columns: &str) -> Self {
        let (mut outputs, mut externals) = (String::new(), String::new());
        for (column, data_type) in columns.split(' ').map(split_type) {
            outputs += &format!(
                r#"<outputColumn name="{column}" lineageId="{column}" dataType="{data_type}" externalMetadataColumnId="x.{column}" />"#
            );
            externals += &format!(r#"<externalMetadataColumn refId="x.{column}" name="{column}" />"#);
        }
        let body = format!(
            r#"{}{}<outputs><output refId="{name}.out"><outputColumns>{outputs}</outputColumns>
               <externalMetadataColumns>{externals}</externalMetadataColumns></output></outputs>"#,
            properties(settings),
            format_connection("Shop"),
        );
        self.component(name, class, None, &body)
    }

    pub fn changes(instance: &str, columns: &str) -> Self {
        let settings = [("UserComponentTypeName", "Attunity.CdcSourceComponent"), ("CaptureInstance", instance)];
        Self::default().source(
            "Source",
            "Microsoft.ManagedComponentHost",
            &settings,
            &format!("__$start_lsn __$operation {columns}"),
        )
    }

    /// Reads a table, or a query if `from` is one.
    pub fn rows(from: &str, columns: &str) -> Self {
        Self::default().add_source("Source", from, columns)
    }

    pub fn add_source(self, name: &str, from: &str, columns: &str) -> Self {
        let mode = if from.contains(' ') { "2" } else { "0" };
        let settings = [("AccessMode", mode), ("OpenRowset", from), ("SqlCommand", from)];
        self.source(name, "Microsoft.OLEDBSource", &settings, columns)
    }

    pub fn split(self, after: &str) -> Self {
        let outputs = ["Insert", "Update", "Delete"]
            .map(|kind| format!(r#"<output refId="Split.{kind}" name="{kind}Output" />"#));
        let settings = properties(&[("UserComponentTypeName", "Attunity.CdcSplitterComponent")]);
        let body =
            format!(r#"{settings}<inputs><input refId="Split.in" /></inputs><outputs>{}</outputs>"#, outputs.concat());
        self.component("Split", "Microsoft.ManagedComponentHost", Some(after), &body)
    }

    /// A Conditional Split; an empty condition marks the default output.
    pub fn route(self, after: &str, conditions: &[(&str, &str)]) -> Self {
        let output = |(order, (name, condition)): (usize, &(&str, &str))| {
            let settings = [
                ("FriendlyExpression", *condition),
                ("Expression", *condition),
                ("EvaluationOrder", &order.to_string()),
            ];
            format!(
                r#"<output refId="Route.{name}">{}</output>"#,
                properties(if condition.is_empty() { &[] } else { &settings })
            )
        };
        let outputs: String = conditions.iter().enumerate().map(output).collect();
        let body = format!(r#"<inputs><input refId="Route.in" /></inputs><outputs>{outputs}</outputs>"#);
        self.component("Route", "Microsoft.ConditionalSplit", Some(after), &body)
    }

    /// A component that passes rows on and adds columns, each with its expression.
    pub fn add(self, name: &str, class: &str, after: &str, columns: &[(&str, &str)]) -> Self {
        let column = |(name, expression): &(&str, &str)| {
            format!(
                r#"<outputColumn lineageId="{name}">{}</outputColumn>"#,
                properties(&[("FriendlyExpression", expression), ("Expression", expression)])
            )
        };
        let body = format!(
            r#"<inputs><input refId="{name}.in" /></inputs>
               <outputs><output refId="{name}.out"><outputColumns>{}</outputColumns></output></outputs>"#,
            columns.iter().map(column).collect::<String>()
        );
        self.component(name, class, Some(after), &body)
    }

    fn sink(self, name: &str, class: &str, after: &str, settings: &[(&str, &str)], pairs: Vec<(&str, String)>) -> Self {
        let each = |spell: fn(&(&str, String)) -> String| pairs.iter().map(spell).collect::<String>();
        let body = format!(
            r#"{}<connections><connection connectionManagerRefId="Project.ConnectionManagers[Dwh]" /></connections>
               <inputs><input refId="{name}.in"><inputColumns>{}</inputColumns>
               <externalMetadataColumns>{}</externalMetadataColumns></input></inputs>"#,
            properties(settings),
            each(|(from, to)| format!(r#"<inputColumn lineageId="{from}" externalMetadataColumnId="x.{to}" />"#)),
            each(|(_, to)| format!(r#"<externalMetadataColumn refId="x.{to}" name="{to}" />"#)),
        );
        self.component(name, class, Some(after), &body)
    }

    /// `columns` are names, or `from>to`.
    pub fn insert(self, after: &str, table: &str, columns: &str) -> Self {
        let pairs = columns.split(' ').map(|pair| pair.split_once('>').unwrap_or((pair, pair)));
        let pairs = pairs.map(|(from, to)| (from, to.to_owned())).collect();
        self.sink(
            &format!("To {table}"),
            "Microsoft.OLEDBDestination",
            after,
            &[("AccessMode", "3"), ("OpenRowset", table)],
            pairs,
        )
    }

    pub fn command(self, after: &str, text: &str, parameters: &str) -> Self {
        let pairs = parameters.split(' ').enumerate().map(|(number, name)| (name, format!("Param_{number}"))).collect();
        self.sink(&format!("Command on {after}"), "Microsoft.OLEDBCommand", after, &[("SqlCommand", text)], pairs)
    }

    pub fn connect(mut self, output: &str, input: &str) -> Self {
        self.paths += &format!(r#"<path startId="{output}" endId="{input}" />"#);
        self
    }

    /// Gives the last destination an integer column that it does not map.
    pub fn add_identity_column(mut self, name: &str) -> Self {
        let offset = self.components.rfind("</externalMetadataColumns>").unwrap();
        self.components.insert_str(offset, &format!(r#"<externalMetadataColumn name="{name}" dataType="i4" />"#));
        self
    }

    pub fn task(self, name: &str) -> String {
        let Self { components, paths } = self;
        task(
            name,
            "Microsoft.Pipeline",
            &format!("<pipeline><components>{components}</components><paths>{paths}</paths></pipeline>"),
        )
    }
}
