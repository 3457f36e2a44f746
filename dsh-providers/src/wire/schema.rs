//! JSON Schemas as providers accept them. What is loosened here is still checked when the value arrives.

use std::collections::BTreeMap;

use serde_json::{Map, Value, json};

/// A tool's parameters as one plain object: providers refuse `$schema`, and alternatives at the top.
pub(super) fn parameters(schema: &Value) -> Value {
    let mut root = schema.as_object().cloned().unwrap_or_default();
    let mut properties = BTreeMap::new();
    gather(schema, &mut properties);
    for keyword in ["$schema", "allOf", "anyOf", "oneOf", "not", "enum", "const"] {
        root.remove(keyword);
    }
    let merged = properties.into_iter().map(|(name, forms)| match forms[..] {
        [only] => (name, only.clone()),
        _ => (name, json!({ "anyOf": forms })),
    });
    root.insert("properties".into(), merged.collect());
    root.into()
}

/// The forms that each property has, in `schema` and in its alternatives.
fn gather<'a>(schema: &'a Value, all: &mut BTreeMap<&'a str, Vec<&'a Value>>) {
    for (name, property) in schema["properties"].as_object().into_iter().flatten() {
        let forms = all.entry(name).or_default();
        if !forms.contains(&property) {
            forms.push(property);
        }
    }
    let forms =
        ["allOf", "anyOf", "oneOf"].into_iter().filter_map(|keyword| schema[keyword].as_array());
    forms.flatten().for_each(|form| gather(form, all));
}

/// `schema` in the subset that Anthropic holds a model to, if it can be said in that: closed objects, no
/// bounds and no recursion.
pub(super) fn closed(schema: &Value) -> Option<Value> {
    let (fields, mut kept) = (schema.as_object()?, Map::new());
    for (keyword, value) in fields {
        let (keyword, value) = match keyword.as_str() {
            "type" | "description" | "required" | "enum" | "const" => {
                (keyword.as_str(), value.clone())
            }
            "items" => ("items", closed(value)?),
            "anyOf" | "oneOf" => {
                ("anyOf", value.as_array()?.iter().map(closed).collect::<Option<_>>()?)
            }
            "properties" => {
                let each =
                    value.as_object()?.iter().map(|(name, it)| Some((name.clone(), closed(it)?)));
                ("properties", each.collect::<Option<Map<_, _>>>()?.into())
            }
            "additionalProperties" if *value == false => continue,
            "additionalProperties" | "patternProperties" | "prefixItems" | "allOf" | "$ref" => {
                return None;
            }
            _ => continue,
        };
        kept.insert(keyword.into(), value);
    }
    let is_object = |kind: &Value| *kind == "object";
    if is_object(&schema["type"])
        || schema["type"].as_array().is_some_and(|it| it.iter().any(is_object))
    {
        // Closing it would shut out whatever its alternatives add.
        if kept.contains_key("anyOf") || !kept.contains_key("properties") {
            return None;
        }
        kept.insert("additionalProperties".into(), false.into());
    }
    ["type", "anyOf"].iter().any(|keyword| kept.contains_key(*keyword)).then(|| kept.into())
}
