//! What config may look like, as JSON Schema.

use std::sync::OnceLock;

use schemars::generate::SchemaSettings;
use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde_json::{Value, json};

use super::Catalogue;
use super::error::Problem;
use super::node::Node;
use super::row::{GROUP, INCLUDE, SCOPE};

/// The schema of one type of config. It is made at first use, since most rows have none.
pub(super) struct Shape {
    generate: fn(&mut SchemaGenerator) -> Schema,
    schema: OnceLock<Value>,
}

fn generator() -> SchemaGenerator {
    SchemaSettings::draft2020_12().with(|it| it.inline_subschemas = true).into_generator()
}

impl Shape {
    pub(super) fn of<T: JsonSchema>() -> Self {
        Self { generate: T::json_schema, schema: OnceLock::new() }
    }

    /// Serde passes over a field that it doesn't know, and would leave a default in force.
    pub(super) fn check_fields(&self, config: &Node) -> Result<(), Problem> {
        let root = self.schema.get_or_init(|| {
            let mut generator = generator();
            let mut schema = (self.generate)(&mut generator);
            schema.insert("$defs".into(), generator.take_definitions(false).into());
            schema.to_value()
        });
        check_fields(root, &[root], config)
    }
}

/// `schema`, and each form that it combines.
fn forms<'a>(root: &'a Value, schema: &'a Value, all: &mut Vec<&'a Value>) {
    if all.iter().any(|seen| std::ptr::eq(*seen, schema)) {
        return;
    }
    all.push(schema);
    let named = schema["$ref"].as_str().and_then(|it| root.pointer(it.strip_prefix('#')?));
    let listed = ["allOf", "anyOf", "oneOf"].into_iter().filter_map(|key| schema[key].as_array());
    listed.flatten().chain(named).for_each(|inner| forms(root, inner, all));
}

fn check_fields(root: &Value, schemas: &[&Value], node: &Node) -> Result<(), Problem> {
    let mut all = Vec::new();
    schemas.iter().for_each(|schema| forms(root, schema, &mut all));
    // Of the wrong type, it is refused when it is read.
    let is_object =
        |it: &&Value| it.get("properties").is_some() || it["additionalProperties"] == false;
    if all.iter().any(|it| **it == true) {
        return Ok(());
    }
    let known =
        || all.iter().filter_map(|it| it["properties"].as_object()).flat_map(|it| it.keys());
    for (name, value) in node.fields() {
        let inner = all.iter().filter_map(|it| {
            let other = ["additionalProperties", "unevaluatedProperties"]
                .into_iter()
                .filter_map(|key| it.get(key));
            let by_pattern =
                it["patternProperties"].as_object().into_iter().flat_map(|it| it.values());
            it["properties"].get(name).or_else(|| by_pattern.chain(other).find(|it| **it != false))
        });
        let inner = Vec::from_iter(inner);
        if inner.is_empty() && all.iter().any(is_object) {
            return Err(value.unknown("config field", name, known().map(String::as_str)));
        }
        check_fields(root, &inner, value)?;
    }
    let of_items = Vec::from_iter(all.iter().filter_map(|it| it.get("items")));
    node.items().iter().try_for_each(|item| check_fields(root, &of_items, item))
}

impl Catalogue {
    /// The JSON Schema of a file of rows, for editors. It doesn't allow for expressions in `config`.
    pub fn schema(&self) -> Value {
        let mut generator = generator();
        let when = |name: &str, config: Value| {
            json!({
                "if": { "properties": { "name": { "const": name } }, "required": ["name"] },
                "then": { "properties": { "config": config } },
            })
        };
        let rows = json!({ "$ref": "#" });
        let include = json!({
            "properties": { "path": { "type": "string" }, "patches": { "type": "array" }, "initial": rows },
            "required": ["path"],
        });
        let mut rules = vec![
            when(GROUP, rows.clone()),
            when(SCOPE, rows.clone()),
            when(INCLUDE, include),
            json!({
                "if": { "properties": { "group": { "const": true } }, "required": ["group"] },
                "then": { "properties": { "config": rows } },
            }),
        ];
        for (name, entry) in &self.plugins {
            rules.push(when(name, (entry.shape.generate)(&mut generator).to_value()));
        }
        let names =
            Vec::from_iter(self.plugins.keys().map(String::as_str).chain([GROUP, SCOPE, INCLUDE]));
        let paths = self
            .readers
            .keys()
            .map(|extension| json!({ "type": "string", "pattern": format!("[.]{extension}$") }));
        let name = match self.readers.is_empty() {
            true => json!({ "enum": names }),
            false => {
                json!({ "anyOf": Vec::from_iter([json!({ "enum": names })].into_iter().chain(paths)) })
            }
        };
        json!({
            "$schema": "https://json-schema.org/draft/2020-12/schema",
            "$defs": generator.take_definitions(false),
            "type": "array",
            "items": {
                "type": "object",
                "properties": {
                    "name": name,
                    "id": { "type": "string" },
                    "config": true,
                    "disabled": { "type": ["boolean", "string", "object"] },
                    "group": { "type": "boolean" },
                    "inject": { "type": ["array", "object"] },
                    "isolate": { "type": "object", "additionalProperties": { "type": ["boolean", "string"] } },
                    "intercept": { "type": "object" },
                },
                "additionalProperties": false,
                "allOf": rules,
            },
        })
    }
}
