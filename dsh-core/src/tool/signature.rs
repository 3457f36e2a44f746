//! What `#[tool]` expands to. It sorts parameters by their types, so the macro reads no type's name.

#![allow(missing_docs, reason = "only the macro names these items")]

use cordis::{Error, Result};
use dsh_session::{ErrorCode, Failure};
use schemars::generate::SchemaSettings;
use schemars::{JsonSchema, SchemaGenerator};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer};
use serde_json::{Map, Value, json};

use super::{Call, FromCall, IntoToolOutput, Tool, ToolOutput};

/// Nested types are written in place, since not every provider follows `$ref`.
pub(crate) fn generator() -> SchemaGenerator {
    let inline = |settings: &mut SchemaSettings| {
        (settings.inline_subschemas, settings.meta_schema) = (true, None);
    };
    SchemaSettings::draft2020_12().with(inline).into_generator()
}

pub(super) fn invalid_arguments(problem: impl std::fmt::Display) -> Failure {
    let message = format!("Invalid arguments: {problem}. Correct them and call the tool again.");
    Failure::new(ErrorCode::InvalidArgs, message)
}

/// Reads the argument `name`, or all of them if that is empty. A field that `T` doesn't know is an
/// error: were a misspelt optional one ignored, the tool would do something else.
pub(super) fn read_argument<T: DeserializeOwned>(name: &str, value: &Value) -> Result<T, Failure> {
    let mut unknown = None;
    let mut note = |path: serde_ignored::Path<'_>| _ = unknown.get_or_insert(path.to_string());
    let read = read_leniently(name, serde_ignored::Deserializer::new(value, &mut note))?;
    unknown.map_or(Ok(read), |path| {
        // `?` is how a path shows an `Option` or a newtype.
        let path: Vec<_> = path.split('.').filter(|part| *part != "?").collect();
        let dot = if name.is_empty() { "" } else { "." };
        Err(invalid_arguments(format_args!("there is no argument `{name}{dot}{}`", path.join("."))))
    })
}

pub(super) fn read_leniently<'de, T: Deserialize<'de>>(
    name: &str,
    value: impl Deserializer<'de>,
) -> Result<T, Failure> {
    serde_path_to_error::deserialize(value).map_err(|error| {
        let inner = error.path().iter().next().map(|_| error.path().to_string());
        let dot = if name.is_empty() || inner.as_ref().is_none_or(|path| path.starts_with('[')) {
            ""
        } else {
            "."
        };
        match format!("{name}{dot}{}", inner.unwrap_or_default()).as_str() {
            "" => invalid_arguments(error.inner()),
            path => invalid_arguments(format_args!("`{path}`: {}", error.inner())),
        }
    })
}

fn join_doc(lines: &[&str]) -> String {
    let lines: Vec<_> = lines.iter().map(|line| line.strip_prefix(' ').unwrap_or(line)).collect();
    lines.join("\n").trim().to_owned()
}

#[diagnostic::on_unimplemented(
    message = "`{Self}` can't be a tool's parameter",
    note = "an argument for the model must derive `serde::Deserialize` and `JsonSchema`",
    note = "the harness supplies `Call`, `LocalAgent`, `CancelToken`, `Inject<S>`, `State<T>` and `With<T>`"
)]
pub trait Parameter<M>: Sized {
    fn describe(signature: &mut Signature, name: &str, docs: &[&str]);

    fn take(arguments: &mut Arguments<'_>, name: &'static str) -> Result<Self>;
}

#[derive(Debug)]
pub enum FromModel {}

#[derive(Debug)]
pub enum FromHarness {}

#[diagnostic::do_not_recommend]
impl<T: DeserializeOwned + JsonSchema> Parameter<FromModel> for T {
    fn describe(signature: &mut Signature, name: &str, docs: &[&str]) {
        let mut schema = signature.generator.subschema_for::<T>();
        // Providers refuse the bare `true` that stands for any value.
        schema.ensure_object();
        if !docs.is_empty() {
            schema.insert("description".into(), join_doc(docs).into());
        }
        signature.properties.insert(name.to_owned(), schema.to_value());
        if T::deserialize(&Value::Null).is_err() {
            signature.required.push(name.to_owned());
        }
    }

    fn take(arguments: &mut Arguments<'_>, name: &'static str) -> Result<Self> {
        arguments.known.push(name);
        Ok(match arguments.call.arguments().get(name) {
            Some(value) => read_argument(name, value)?,
            None => T::deserialize(&Value::Null)
                .map_err(|_| invalid_arguments(format_args!("`{name}` is missing")))?,
        })
    }
}

#[diagnostic::do_not_recommend]
impl<T: FromCall> Parameter<FromHarness> for T {
    fn describe(_: &mut Signature, _: &str, _: &[&str]) {}

    fn take(arguments: &mut Arguments<'_>, _: &'static str) -> Result<Self> {
        T::from_call(arguments.call)
    }
}

#[derive(Debug)]
pub struct Signature {
    generator: SchemaGenerator,
    properties: Map<String, Value>,
    required: Vec<String>,
}

impl Signature {
    #[allow(clippy::new_without_default, reason = "only the macro makes one")]
    pub fn new() -> Self {
        Self { generator: generator(), properties: Map::new(), required: Vec::new() }
    }

    pub fn add<T: Parameter<M>, M>(&mut self, name: &str, docs: &[&str]) {
        T::describe(self, name, docs);
    }

    pub fn into_tool<Fut>(
        mut self,
        name: &str,
        docs: &[&str],
        body: impl Fn(Call) -> Fut + Send + Sync + 'static,
    ) -> Tool
    where
        Fut: Future<Output = Result<ToolOutput>> + Send + 'static,
    {
        let unnamed = self.properties.contains_key("");
        let mut schema = json!({
            "type": "object",
            "properties": self.properties,
            "required": self.required,
            "additionalProperties": false,
        });
        let recursive_types = self.generator.take_definitions(true);
        if !recursive_types.is_empty() {
            schema["$defs"] = recursive_types.into();
        }
        let mut tool = Tool::from_parts(name.to_owned(), join_doc(docs), schema, body);
        tool.flaw = unnamed.then(|| "give each argument a plain name, not a pattern".to_owned());
        tool
    }
}

#[derive(Debug)]
pub struct Arguments<'a> {
    call: &'a Call,
    known: Vec<&'static str>,
}

impl<'a> Arguments<'a> {
    pub fn new(call: &'a Call) -> Self {
        Self { call, known: Vec::new() }
    }

    pub fn take<T: Parameter<M>, M>(&mut self, name: &'static str) -> Result<T> {
        T::take(self, name)
    }

    pub fn finish(self) -> Result<()> {
        let mut given = self.call.arguments().as_object().into_iter().flat_map(Map::keys);
        given.find(|name| !self.known.contains(&name.as_str())).map_or(Ok(()), |name| {
            let problem = format!("there is no argument `{name}`, only {:?}", self.known);
            Err(invalid_arguments(problem).into())
        })
    }
}

/// Method resolution prefers this to [`PlainKind`], which needs one more reference.
pub trait FallibleKind {
    fn return_kind(&self) -> Fallible {
        Fallible
    }
}

impl<T, E> FallibleKind for Result<T, E> {}

pub trait PlainKind {
    fn return_kind(&self) -> Plain {
        Plain
    }
}

impl<T> PlainKind for &T {}

#[derive(Debug)]
pub struct Fallible;

impl Fallible {
    pub fn convert(
        self,
        returned: Result<impl IntoToolOutput, impl Into<Error>>,
    ) -> Result<ToolOutput> {
        returned.map_err(Into::into)?.into_output()
    }
}

#[derive(Debug)]
pub struct Plain;

impl Plain {
    pub fn convert(self, returned: impl IntoToolOutput) -> Result<ToolOutput> {
        returned.into_output()
    }
}
