use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use cordis::{BoxFuture, Result};
use dsh_session::ToolSchema;
use schemars::JsonSchema;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::legal_name;
use super::signature::{generator, read_argument};
use super::{Call, FromCall, IntoToolOutput, ToolOutput, Verdict};

type Body = dyn Fn(Call) -> BoxFuture<'static, Result<ToolOutput>> + Send + Sync;
type Policy = dyn Fn(Call) -> BoxFuture<'static, Result<Verdict>> + Send + Sync;
pub(super) type Containment = dyn Fn(&Call) -> bool + Send + Sync;
type ParallelTest = dyn Fn(&Value) -> bool + Send + Sync;

/// Something that a model can call. Make one with [`#[tool]`](macro@crate::tool), or from a closure:
///
/// ```
/// use std::sync::{Arc, Mutex};
/// use dsh_core::prelude::*;
///
/// #[derive(serde::Deserialize, JsonSchema)]
/// struct Note {
///     /// What to remember.
///     text: String,
/// }
///
/// let notes = Arc::new(Mutex::new(Vec::new()));
/// let remember = Tool::new("remember", "Keeps a note.", move |note: Note| async move {
///     notes.lock().unwrap().push(note.text);
///     Ok("Noted.")
/// });
/// assert_eq!(remember.schema().parameters["required"], json!(["text"]));
/// ```
///
/// By default a tool is assumed to have side effects: it runs alone, only once its call is
/// durable, and never twice for one call. If the process dies while it runs, the model is told that the
/// outcome is unknown.
#[derive(Clone)]
#[must_use = "a tool does nothing until an agent has it"]
pub struct Tool {
    schema: Arc<ToolSchema>,
    pub(super) body: Arc<Body>,
    parallel: Option<Arc<ParallelTest>>,
    pub(super) policies: Vec<Arc<Policy>>,
    pub(super) read_only: bool,
    pub(super) contained: Option<Arc<Containment>>,
    pub(super) repeatable: bool,
    pub(super) timeout: Option<Duration>,
    pub(super) max_output: usize,
    /// A mistake in its definition, which registering it reports.
    pub(super) flaw: Option<String>,
}

/// The arguments of a closure tool that takes none.
#[derive(Debug, Clone, Copy, Default, Deserialize, JsonSchema)]
#[schemars(extend("properties" = {}))]
pub struct NoArgs {}

impl Tool {
    /// A tool from a closure. Its first parameter is a struct of the model's arguments, whose doc
    /// comments describe them; up to seven more are [`FromCall`].
    ///
    /// The closure is cloned for each call, so state that calls share must be in an `Arc`.
    pub fn new<A, M>(
        name: impl Into<String>,
        description: impl Into<String>,
        body: impl ToolFn<A, M>,
    ) -> Self
    where
        A: DeserializeOwned + JsonSchema,
    {
        let mut parameters = generator().into_root_schema_for::<A>();
        // These describe the Rust type, where the model needs the tool's own description.
        parameters.remove("title");
        parameters.remove("description");
        // Only a plain struct has a closed list of arguments; a map or a flattened enum takes more.
        let open = ["additionalProperties", "patternProperties", "oneOf", "anyOf", "allOf"];
        if parameters.get("properties").is_some()
            && open.iter().all(|key| parameters.get(*key).is_none())
        {
            parameters.insert("additionalProperties".into(), false.into());
        }
        Self::from_parts(name.into(), description.into(), parameters.to_value(), move |call| {
            let started = read_argument("", call.arguments())
                .map_err(Into::into)
                .and_then(|arguments| body.clone().start(arguments, &call));
            async { started?.await }
        })
    }

    /// A tool whose JSON Schema is known only at run time. `body` is like that of [`new`](Self::new),
    /// and gets arguments that have passed the schema, usually as a `serde_json::Value`.
    ///
    /// A `$ref` may point only into the schema itself. Needs the `json-schema` feature.
    #[cfg(feature = "json-schema")]
    pub fn from_schema<A: DeserializeOwned, M>(
        name: impl Into<String>,
        description: impl Into<String>,
        parameters: Value,
        body: impl ToolFn<A, M>,
    ) -> Self {
        let validator = crate::schema::Validator::new(&parameters);
        let flaw = validator.as_ref().err().map(|error| format!("its schema is invalid: {error}"));
        let start = move |call: &Call| {
            if let Ok(Err(problems)) = validator.as_ref().map(|it| it.check(call.arguments())) {
                return Err(super::signature::invalid_arguments(problems).into());
            }
            // The schema has said what is allowed, and the body may want only a part of it.
            body.clone().start(super::signature::read_leniently("", call.arguments())?, call)
        };
        let run = move |call| {
            let started = start(&call);
            async { started?.await }
        };
        Self { flaw, ..Self::from_parts(name.into(), description.into(), parameters, run) }
    }

    pub(super) fn from_parts<Fut>(
        name: String,
        description: String,
        parameters: Value,
        body: impl Fn(Call) -> Fut + Send + Sync + 'static,
    ) -> Self
    where
        Fut: Future<Output = Result<ToolOutput>> + Send + 'static,
    {
        Self {
            schema: Arc::new(ToolSchema { name, description, parameters }),
            body: Arc::new(move |call| Box::pin(body(call))),
            parallel: None,
            policies: Vec::new(),
            read_only: false,
            contained: None,
            repeatable: false,
            timeout: None,
            max_output: 50_000,
            flaw: None,
        }
    }

    /// What the model is told of it.
    pub fn schema(&self) -> &Arc<ToolSchema> {
        &self.schema
    }

    /// Declares that it changes nothing. It is then [parallel](Self::parallel) and
    /// [idempotent](Self::idempotent), starts without waiting for the store, and is dropped at once when
    /// it is cancelled.
    pub fn read_only(self) -> Self {
        Self { read_only: true, ..self.parallel().idempotent() }
    }

    /// Declares that it changes nothing but the sessions of its agent and that one's subagents, as a to-do list does.
    /// Plan mode lets it run.
    pub fn contained(self) -> Self {
        self.contained_if(|_| true)
    }

    /// Like [`contained`](Self::contained), for the calls that pass `test`.
    pub fn contained_if(self, test: impl Fn(&Call) -> bool + Send + Sync + 'static) -> Self {
        Self { contained: Some(Arc::new(test)), ..self }
    }

    /// Declares that running a call twice has the effect of running it once, as when the tool passes on
    /// its [idempotency key](Call::idempotency_key). A call that a crash cut short is then run again.
    pub fn idempotent(self) -> Self {
        Self { repeatable: true, ..self }
    }

    /// Declares that it keeps its progress in [memos](Call::memo), so that a call can be entered again
    /// from the top: after a crash, or when its [question](Call::ask) is answered.
    pub fn resumable(self) -> Self {
        self.idempotent()
    }

    /// Lets it run at the same time as neighbouring parallel calls.
    pub fn parallel(self) -> Self {
        self.parallel_if(|_| true)
    }

    /// Like [`parallel`](Self::parallel), for the arguments that pass `test`.
    pub fn parallel_if(self, test: impl Fn(&Value) -> bool + Send + Sync + 'static) -> Self {
        Self { parallel: Some(Arc::new(test)), ..self }
    }

    /// Gives it a policy of its own, which goes wherever it does. Its [`Verdict`] counts like that of a
    /// listener of [`PreExecute`](super::PreExecute).
    ///
    /// ```
    /// use dsh_core::prelude::*;
    ///
    /// let launch = Tool::new("launch", "Launches the rocket.", |_: NoArgs| async { Ok("Lift-off.") })
    ///     .policy(|_: Call| async { Ok(Verdict::ask("it can't be undone")) });
    /// ```
    pub fn policy<Fut>(
        mut self,
        policy: impl FnOnce(Call) -> Fut + Clone + Send + Sync + 'static,
    ) -> Self
    where
        Fut: Future<Output = Result<Verdict>> + Send + 'static,
    {
        self.policies.push(Arc::new(move |call| {
            let policy = policy.clone();
            Box::pin(async { policy(call).await })
        }));
        self
    }

    /// Cancels a call that runs longer than `limit`, and tells the model so.
    pub fn timeout(self, limit: Duration) -> Self {
        Self { timeout: Some(limit), ..self }
    }

    /// Of a result with more than `bytes` of text, the model gets the two ends and a notice of how to
    /// read the rest, which the store keeps. That notice counts towards `bytes`, and stays even if it
    /// alone is longer. The default is 50,000.
    pub fn max_output(self, bytes: usize) -> Self {
        Self { max_output: bytes, ..self }
    }

    /// Whether a call may overlap others. Any doubt means that it may not.
    pub(super) fn is_parallel(&self, arguments: &Value) -> bool {
        let passes = |test: &Arc<ParallelTest>| {
            cordis::Error::catch(|| Ok(test(arguments))).unwrap_or(false)
        };
        self.parallel.as_ref().is_some_and(passes)
    }

    pub(super) fn check(&self) -> Result<(), String> {
        let ToolSchema { name, parameters, .. } = &*self.schema;
        let flaw = if legal_name(name) != *name {
            "name it with 1 to 64 ASCII letters, digits, `_` and `-`, beginning with a letter or `_`, \
             or pass its name through `legal_name`"
        } else if parameters.get("type").is_none_or(|kind| kind != "object") {
            "its arguments must be a struct, or a schema with `\"type\": \"object\"`"
        } else {
            self.flaw.as_deref().unwrap_or_default()
        };
        if flaw.is_empty() {
            Ok(())
        } else {
            Err(format!("the tool {name:?} can't be used: {flaw}"))
        }
    }
}

impl fmt::Debug for Tool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Tool").field(&self.schema.name).finish()
    }
}

/// A [`Tool`], or a function marked [`#[tool]`](macro@crate::tool).
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a tool",
    label = "needs `#[tool]`",
    note = "put `#[tool]` on the function, or wrap a closure in `Tool::new(name, description, closure)`"
)]
pub trait IntoTool {
    /// Makes the tool.
    fn into_tool(self) -> Tool;
}

impl IntoTool for Tool {
    fn into_tool(self) -> Tool {
        self
    }
}

#[diagnostic::do_not_recommend]
impl<F> IntoTool for F
where
    Function<F>: MakesTool,
{
    fn into_tool(self) -> Tool {
        Function(self).make()
    }
}

/// `FnOnce() -> Tool`, by a detour. With one impl to try, the compiler would tell a function without
/// `#[tool]` to take no arguments. With two that both fail, it gives the note on [`IntoTool`].
mod marked {
    use super::Tool;

    #[derive(Debug)]
    pub struct Function<F>(pub F);

    pub trait MakesTool {
        fn make(self) -> Tool;
    }

    impl<F: FnOnce() -> Tool> MakesTool for Function<F> {
        fn make(self) -> Tool {
            self.0()
        }
    }

    pub trait Never: Into<Tool> {}

    impl<F> MakesTool for Function<F>
    where
        Self: Never,
    {
        fn make(self) -> Tool {
            self.into()
        }
    }
}
use marked::{Function, MakesTool};

/// The body of a closure tool, with arguments `A`. `M` only tells the forms apart.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a tool's body",
    note = "write `move |args: Args| async move {{ Ok(value) }}`, naming each parameter's type",
    note = "further parameters are `Call`, `LocalAgent`, `CancelToken`, `Inject<S>`, `State<T>` or `With<T>`",
    note = "the result is a `dsh_core::Result`; `?` converts other errors, `anyhow`'s too",
    note = "it may capture only `Clone + Send + Sync` values"
)]
pub trait ToolFn<A, M>: Clone + Send + Sync + 'static {
    #[doc(hidden)]
    fn start(self, arguments: A, call: &Call) -> Result<BoxFuture<'static, Result<ToolOutput>>>;
}

macro_rules! tool_fn {
    ($($supplied:ident)*) => {
        #[diagnostic::do_not_recommend]
        impl<F, A, Fut, T, $($supplied),*> ToolFn<A, (T, $($supplied,)*)> for F
        where
            F: FnOnce(A, $($supplied),*) -> Fut + Clone + Send + Sync + 'static,
            Fut: Future<Output = Result<T>> + Send + 'static,
            T: IntoToolOutput,
            $($supplied: FromCall,)*
        {
            fn start(self, arguments: A, _call: &Call) -> Result<BoxFuture<'static, Result<ToolOutput>>> {
                let running = self(arguments, $($supplied::from_call(_call)?),*);
                Ok(Box::pin(async { running.await?.into_output() }))
            }
        }
        tool_fn!(@fewer $($supplied)*);
    };
    (@fewer) => {};
    (@fewer $first:ident $($rest:ident)*) => {
        tool_fn!($($rest)*);
    };
}
tool_fn!(S1 S2 S3 S4 S5 S6 S7);
