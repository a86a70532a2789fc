//! Copies XML whose settings are the texts of elements, as Maven's are. Attributes are not copied.

use quick_xml::Reader;
use quick_xml::escape::{escape, unescape};
use quick_xml::events::Event;

use super::lines::invalid;
use crate::filter::{self, Filter};
use crate::limits::NESTING;

#[derive(Default)]
struct Element {
    name: String,
    text: String,
    children: Vec<Element>,
}

pub fn copy(text: &str, filter: &mut Filter<'_>) -> Result<String, String> {
    let root = parse(text)?;
    let children = copy_children(&root, &[], filter);
    let is_wanted = !children.is_empty() && filter::is_safe_name(&root.name);
    Ok(if is_wanted { format!("<{0}>\n{children}</{0}>\n", root.name) } else { String::new() })
}

fn copy_children(parent: &Element, parents: &[&str], filter: &mut Filter<'_>) -> String {
    let indent = "  ".repeat(parents.len() + 1);
    let mut copy = String::new();
    for child in &parent.children {
        let name = [parents, &[&child.name]].concat();
        let content = match (child.children.is_empty(), child.text.trim()) {
            (true, "") => continue,
            (true, text) => filter.setting(&name, text).map(|text| escape(text).into_owned()),
            (false, _) => {
                let inner = copy_children(child, &name, filter);
                (!inner.is_empty()).then(|| format!("\n{inner}{indent}"))
            }
        };
        match content {
            Some(content) => copy.extend([&indent, "<", &child.name, ">", &content, "</", &child.name, ">\n"]),
            // A mirror or a repository without its URL would be an error to Maven.
            None if child.name == "url" && parent.children.iter().any(|it| it.name == "id") => return String::new(),
            None => {}
        }
    }
    copy
}

fn parse(text: &str) -> Result<Element, String> {
    let mut reader = Reader::from_str(text);
    reader.config_mut().expand_empty_elements = true;
    let (mut open, mut current) = (Vec::new(), Element::default());
    loop {
        let start = reader.buffer_position() as usize;
        let error = || invalid(text.bytes().take(start).filter(|byte| *byte == b'\n').count() + 1);
        let event = reader.read_event().map_err(|_| error())?;
        let raw = text.get(start..reader.buffer_position() as usize).ok_or_else(error)?;
        match event {
            Event::Start(_) if open.len() == NESTING => return Err(format!("nested more than {NESTING} deep")),
            Event::Start(_) => {
                let name = raw.split(|c: char| c.is_whitespace() || "</>".contains(c)).nth(1).ok_or_else(error)?;
                open.push(std::mem::replace(&mut current, Element { name: name.to_owned(), ..Element::default() }));
            }
            Event::End(_) => {
                let done = std::mem::replace(&mut current, open.pop().ok_or_else(error)?);
                current.children.push(done);
            }
            Event::Text(_) | Event::GeneralRef(_) => current.text.push_str(&unescape(raw).map_err(|_| error())?),
            Event::CData(_) => current.text.push_str(raw.trim_start_matches("<![CDATA[").trim_end_matches("]]>")),
            Event::Eof if open.is_empty() && current.children.len() <= 1 && current.text.trim().is_empty() => {
                return Ok(current.children.pop().unwrap_or_default());
            }
            Event::Eof => return Err(error()),
            _ => {}
        }
    }
}
