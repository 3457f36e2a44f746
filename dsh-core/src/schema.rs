//! JSON Schemas that are known only at run time.

use serde_json::Value;

pub(crate) struct Validator(jsonschema::Validator);

impl Validator {
    pub(crate) fn new(schema: &Value) -> Result<Self, String> {
        // Any other crate in the build can switch on the validator's fetching of files and URLs.
        let options = jsonschema::options().offline();
        // Schemas that come from OpenAPI 3.0 are of the fourth draft, and don't say so.
        let built = options.build(schema).or_else(|error| {
            options.with_draft(jsonschema::Draft::Draft4).build(schema).map_err(|_| error)
        });
        built.map(Self).map_err(|error| error.to_string())
    }

    pub(crate) fn check(&self, value: &Value) -> Result<(), String> {
        let describe = |problem: jsonschema::ValidationError<'_>| {
            format!("at `{}`: {}", problem.instance_path(), problem.masked())
        };
        let problems = Vec::from_iter(self.0.iter_errors(value).take(10).map(describe));
        if problems.is_empty() { Ok(()) } else { Err(problems.join("; ")) }
    }
}
