//! TypeScript types from JSON Schemas. Their text comes from outside, and stays text.

use std::collections::BTreeSet;

use schemars::JsonSchema;
use schemars::generate::SchemaSettings;
use serde_json::Value;

/// References can make a small schema stand for a huge one. What lies past these is `any`.
const MAX_DEPTH: usize = 16;
const MAX_NODES: usize = 2000;
/// What a type can't say, and so its comment does.
const NOTED: [&str; 7] =
    ["default", "minimum", "maximum", "minItems", "maxItems", "maxLength", "pattern"];

pub(crate) fn schema_of<T: JsonSchema>() -> Value {
    SchemaSettings::draft2020_12().into_generator().into_root_schema_for::<T>().to_value()
}

/// A doc comment at `level` of indentation, with its line break, or nothing.
pub(crate) fn comment(text: &str, level: usize) -> String {
    let (text, indent) =
        (text.trim().replace("*/", "*\\/").replace("```", "'''"), "  ".repeat(level));
    if text.is_empty() {
        text
    } else {
        format!("{indent}/** {} */\n", text.replace('\n', &format!("\n{indent} * ")))
    }
}

/// A property's name, quoted if it must be.
pub(crate) fn key(name: &str) -> String {
    let is_word = name.chars().all(|it| it.is_ascii_alphanumeric() || it == '_')
        && name.starts_with(|it: char| !it.is_ascii_digit());
    // Unquoted, `new(…)` would declare a constructor.
    if is_word && name != "new" { name.into() } else { Value::from(name).to_string() }
}

/// The type, for a place at `level` of indentation.
pub(crate) fn type_of(schema: &Value, level: usize) -> String {
    Writer { root: schema, inside: vec!["#"], nodes: 0 }.write(schema, level, 0)
}

struct Writer<'a> {
    root: &'a Value,
    /// The references that are being written.
    inside: Vec<&'a str>,
    nodes: usize,
}

fn joined(mut parts: Vec<String>, by: &str) -> Option<String> {
    parts.dedup();
    let tight = |it: &String| if by == " & " && parts.len() > 1 { grouped(it) } else { it.clone() };
    (!parts.is_empty()).then(|| Vec::from_iter(parts.iter().map(tight)).join(by))
}

fn grouped(text: &str) -> String {
    if text.contains(" | ") || text.contains(" & ") { format!("({text})") } else { text.into() }
}

impl<'a> Writer<'a> {
    fn write(&mut self, schema: &'a Value, level: usize, depth: usize) -> String {
        self.nodes += 1;
        if depth > MAX_DEPTH || self.nodes > MAX_NODES || !schema.is_object() {
            return if *schema == false { "never" } else { "any" }.into();
        }
        if let Some(value) = schema.get("const") {
            return value.to_string();
        }
        let list = |name: &str| schema[name].as_array().into_iter().flatten();
        if let Some(values) = joined(list("enum").map(Value::to_string).collect(), " | ") {
            return values;
        }
        let mut all = Vec::new();
        if let Some(reference) = schema["$ref"].as_str().filter(|it| !self.inside.contains(it))
            && let Some(target) = reference.strip_prefix('#').and_then(|it| self.root.pointer(it))
        {
            self.inside.push(reference);
            all.push(self.write(target, level, depth + 1));
            self.inside.pop();
        }
        let implied =
            schema.get("properties").map(|_| "object").filter(|_| schema.get("type").is_none());
        let kinds = list("type").chain([&schema["type"]]).filter_map(Value::as_str).chain(implied);
        all.extend(joined(
            kinds.take(8).map(|kind| self.write_kind(schema, kind, level, depth + 1)).collect(),
            " | ",
        ));
        all.extend(list("allOf").map(|it| self.write(it, level, depth + 1)));
        all.extend(joined(
            list("anyOf").chain(list("oneOf")).map(|it| self.write(it, level, depth + 1)).collect(),
            " | ",
        ));
        all.retain(|it| it != "any");
        let all = joined(all, " & ").unwrap_or("any".into());
        if schema["nullable"] == true { all + " | null" } else { all }
    }

    fn write_kind(&mut self, schema: &'a Value, kind: &str, level: usize, depth: usize) -> String {
        match kind {
            "string" | "boolean" | "null" => kind.into(),
            "integer" | "number" => "number".into(),
            "array"
                if let Some(items) =
                    schema["prefixItems"].as_array().or(schema["items"].as_array()) =>
            {
                format!(
                    "[{}]",
                    Vec::from_iter(items.iter().map(|it| self.write(it, level, depth))).join(", ")
                )
            }
            "array" => grouped(&self.write(&schema["items"], level, depth)) + "[]",
            "object" => self.write_object(schema, level, depth),
            _ => "any".into(),
        }
    }

    fn write_object(&mut self, schema: &'a Value, level: usize, depth: usize) -> String {
        let Some(fields) = schema["properties"].as_object().filter(|it| !it.is_empty()) else {
            return format!(
                "Record<string, {}>",
                self.write(&schema["additionalProperties"], level, depth)
            );
        };
        let (mut text, indent) = (String::from("{\n"), "  ".repeat(level));
        let required = BTreeSet::from_iter(
            schema["required"].as_array().into_iter().flatten().filter_map(Value::as_str),
        );
        let mut fields = Vec::from_iter(
            fields.iter().map(|(name, field)| (!required.contains(&**name), name, field)),
        );
        // Whether a map keeps its order depends on the other crates in the build.
        fields.sort_by_key(|(is_optional, name, _)| (*is_optional, *name));
        for (is_optional, name, field) in fields {
            // Every unsigned number has that minimum.
            let noted = NOTED
                .iter()
                .filter_map(|it| Some((it, field.get(it).filter(|value| !value.is_null())?)));
            let notes = String::from_iter(
                noted
                    .filter(|(it, value)| **it != "minimum" || **value != 0)
                    .map(|(it, value)| format!(" @{it} {value}")),
            );
            let about = comment(
                &format!("{}{notes}", field["description"].as_str().unwrap_or_default()),
                level + 1,
            );
            let kind = self.write(field, level + 1, depth);
            let (mark, kind) =
                if !is_optional { ("", &*kind) } else { ("?", kind.trim_end_matches(" | null")) };
            text += &format!("{about}{indent}  {}{mark}: {kind};\n", key(name));
        }
        if [&Value::Bool(false), &Value::Null]
            .iter()
            .all(|it| **it != schema["additionalProperties"])
        {
            text += &format!("{indent}  [other: string]: any;\n");
        }
        text + &indent + "}"
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn each_form_of_schema_has_its_type() {
        for (schema, expected) in [
            (json!({ "type": ["integer", "null"] }), "number | null"),
            (json!({ "type": "string", "nullable": true }), "string | null"),
            (json!({ "type": "array", "items": { "enum": ["a\"", 1] } }), r#"("a\"" | 1)[]"#),
            (json!({ "type": "array", "prefixItems": [{ "const": 1 }, true] }), "[1, any]"),
            (
                json!({ "type": "object", "additionalProperties": { "type": "boolean" } }),
                "Record<string, boolean>",
            ),
            (
                json!({ "allOf": [{ "type": "string" }, { "enum": ["a", "b"] }] }),
                r#"string & ("a" | "b")"#,
            ),
            (
                json!({ "$ref": "#/$defs/A", "$defs": { "A": { "type": "array", "items": { "$ref": "#/$defs/A" } } } }),
                "any[]",
            ),
            (json!({ "$ref": "https://example.com/a" }), "any"),
            (
                json!({ "properties": { "a-b": { "type": "number", "maximum": 5, "description": "*/ x" } }, "required": ["a-b"] }),
                "{\n  /** *\\/ x @maximum 5 */\n  \"a-b\": number;\n}",
            ),
        ] {
            assert_eq!(type_of(&schema, 0), expected);
        }
    }

    #[test]
    fn references_that_multiply_are_cut_short() {
        let level = |at: usize| {
            (
                at.to_string(),
                json!({ "type": "array", "prefixItems": vec![json!({ "$ref": format!("#/$defs/{}", at + 1) }); 50] }),
            )
        };
        let schema = json!({ "$ref": "#/$defs/0", "$defs": Value::from_iter((0..30).map(level)) });
        assert!(type_of(&schema, 0).len() < 20_000);
    }
}
