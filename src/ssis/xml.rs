//! The XML of SSIS files. Prefixes and namespaces differ between tasks and versions, so only local names count.

use std::path::Path;

use nightload_core::{Error, Result};
use nightload_engine::config::decode_text;
use roxmltree::{Document, Node};

pub type Element<'a> = Node<'a, 'a>;

/// Reads a file and passes its root element to `read`.
pub fn parse_file<T>(path: &Path, read: impl FnOnce(Element<'_>) -> Result<T>) -> Result<T> {
    const REMEDY: &str = "name .dtsx and .conmgr files as Visual Studio saved them; unzip an .ispac first";
    let text = decode_text(path).map_err(|error| error.remedy(REMEDY))?;
    // The library's own report may quote the file, which may hold a password.
    let document = Document::parse(text.trim_start()).map_err(|error| {
        Error::setup(format!("{}:{}: this is not well-formed XML", path.display(), error.pos().row), REMEDY)
    })?;
    read(document.root_element()).map_err(|error| error.add_context(path.display()))
}

pub trait ElementExt<'a>: Copy {
    /// An attribute; a missing one reads as the empty text.
    fn get_attribute(self, name: &str) -> &'a str;

    /// The elements that a path such as `inputs/input` leads to.
    fn find_all(self, path: &str) -> Vec<Element<'a>>;

    fn find_first(self, path: &str) -> Option<Element<'a>> {
        self.find_all(path).into_iter().next()
    }

    fn is_set(self, name: &str) -> bool {
        ["true", "-1", "1"].iter().any(|word| self.get_attribute(name).eq_ignore_ascii_case(word))
    }

    /// A property of a data flow's component, output or column.
    fn get_property(self, name: &str) -> &'a str {
        let property =
            self.find_all("properties/property").into_iter().find(|property| property.get_attribute("name") == name);
        property.and_then(|property| property.text()).unwrap_or_default().trim()
    }
}

impl<'a> ElementExt<'a> for Element<'a> {
    fn get_attribute(self, name: &str) -> &'a str {
        self.attributes().find(|attribute| attribute.name() == name).map_or("", |attribute| attribute.value().trim())
    }

    fn find_all(self, path: &str) -> Vec<Element<'a>> {
        path.split('/').fold(vec![self], |parents, name| {
            parents.iter().flat_map(Node::children).filter(|child| child.tag_name().name() == name).collect()
        })
    }
}
