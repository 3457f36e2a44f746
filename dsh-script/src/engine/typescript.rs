//! From TypeScript to JavaScript, and from a place in that back to its line.

use std::fmt::Display;
use std::path::Path;
use std::sync::Arc;

use dsh_core::session::{ErrorCode, Failure};
use oxc::allocator::Allocator;
use oxc::ast::ast::{ExportDefaultDeclarationKind, Statement};
use oxc::codegen::{Codegen, CodegenOptions, CommentOptions};
use oxc::diagnostics::Diagnostics;
use oxc::parser::Parser;
use oxc::semantic::SemanticBuilder;
use oxc::span::{GetSpan, SourceType};
use oxc::transformer::{TransformOptions, Transformer};

const MAX_SOURCE_BYTES: usize = 512 << 10;
const MAX_BRACKETS: usize = 1000;
/// The compiler recurses with no limit, at most once for each token. Stack that isn't used takes no memory.
const STACK_PER_TOKEN: usize = if cfg!(debug_assertions) { 8 << 10 } else { 2 << 10 };
/// It has no line break, so that lines keep their numbers.
const BODY_START: &str = "export default async function () {";
const NO_IMPORTS: &str = "a script has no imports, but for the types of a plugin";

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Form {
    /// That of an async function, which becomes a module's default export.
    Body,
    Module,
    /// Statements of the host's.
    Plain,
}

pub(crate) struct Compiled {
    pub(super) code: String,
    pub(super) lines: Lines,
}

pub(super) struct Lines {
    source: Arc<str>,
    /// Lines and columns of the JavaScript, in order, each with its line in the source. All count from 0.
    places: Vec<((u32, u32), u32)>,
}

impl Lines {
    /// Such as "at line 3: await go()", for a place in the JavaScript that counts from 1.
    pub(super) fn locate(&self, line: u32, column: u32) -> Option<String> {
        let place = (line.saturating_sub(1), column.saturating_sub(1));
        let after = self.places.partition_point(|(it, _)| *it <= place);
        let is_on_line = |it: &&((u32, u32), u32)| it.0.0 == place.0;
        let before = self.places.get(after.saturating_sub(1));
        let (_, line) =
            before.filter(is_on_line).or(self.places.get(after).filter(is_on_line)).or(before)?;
        Some(quote(&self.source, *line as usize))
    }
}

/// The lines as JavaScript counts them.
fn lines_of(source: &str) -> impl Iterator<Item = &str> {
    source.split('\n').flat_map(|line| {
        line.strip_suffix('\r').unwrap_or(line).split(['\r', '\u{2028}', '\u{2029}'])
    })
}

fn quote(source: &str, line: usize) -> String {
    match lines_of(source).nth(line) {
        Some(text) => {
            format!("at line {}: {:.200}", line + 1, text.trim_start_matches('\u{feff}').trim())
        }
        None => "at the end".into(),
    }
}

fn refused(why: impl Display) -> Failure {
    Failure::new(ErrorCode::InvalidArgs, why)
}

/// It may take milliseconds, so it is not for the executor.
pub(crate) fn compile(source: &Arc<str>, form: Form) -> Result<Compiled, Failure> {
    if source.len() > MAX_SOURCE_BYTES {
        return Err(refused(
            "The script has more than 512 KiB. Pass data to it, and don't write it in.",
        ));
    }
    let mut depth = 0_usize;
    for byte in source.bytes() {
        depth = (depth + usize::from(b"([{".contains(&byte)))
            .saturating_sub(usize::from(b")]}".contains(&byte)));
        if depth > MAX_BRACKETS {
            return Err(refused("The script nests brackets more than 1,000 deep."));
        }
    }
    let tokens = source.bytes().filter(|it| !it.is_ascii_alphanumeric()).count();
    let thread = std::thread::Builder::new()
        .stack_size((1 << 20) + tokens * STACK_PER_TOKEN + MAX_BRACKETS * 8 * STACK_PER_TOKEN);
    std::thread::scope(|scope| {
        let compiling = thread.spawn_scoped(scope, || strip_types(source, form));
        let compiling = compiling.map_err(|error| {
            refused(format_args!("The script is too large for this machine: {error}"))
        })?;
        compiling.join().unwrap_or_else(|_| {
            Err(refused("The compiler failed on this script. Write it another way."))
        })
    })
}

fn strip_types(source: &Arc<str>, form: Form) -> Result<Compiled, Failure> {
    let bare = source.trim_start_matches('\u{feff}');
    let text = if form == Form::Body { format!("{BODY_START}{bare}\n}}") } else { bare.into() };
    let syntax_error = |why: &str, at: u32| {
        let line = lines_of(&text[..text.floor_char_boundary(at as usize)]).count() - 1;
        refused(format_args!("SyntaxError: {why:.500}\n  {}", quote(source, line)))
    };
    let check = |found: &Diagnostics| match found.errors().next() {
        Some(error) => Err(syntax_error(
            &error.message,
            error.labels.iter().map(|it| it.offset()).max().unwrap_or(0),
        )),
        None => Ok(()),
    };
    let (arena, path) = (Allocator::default(), Path::new("script.ts"));
    let kind = if form == Form::Plain {
        SourceType::ts().with_script(true)
    } else {
        SourceType::ts().with_module(true)
    };
    let parsed = Parser::new(&arena, &text, kind).parse();
    check(&parsed.diagnostics)?;
    let mut program = parsed.program;
    if let (Form::Body, [first, _, ..]) = (form, &program.body[..]) {
        return Err(syntax_error("this `}` closes nothing", first.span().end));
    }
    // The transformer panics on an `enum` whose members have not been evaluated.
    let analysed =
        SemanticBuilder::new().with_check_syntax_error(true).with_enum_eval(true).build(&program);
    check(&analysed.diagnostics)?;
    let scoping = analysed.semantic.into_scoping();
    let transformer = Transformer::new(&arena, path, &TransformOptions::default());
    check(&transformer.build_with_scoping(scoping, &mut program).diagnostics)?;
    let statements = match program.body.first() {
        Some(Statement::ExportDefaultDeclaration(export))
            if form == Form::Body
                && let ExportDefaultDeclarationKind::FunctionDeclaration(function) =
                    &export.declaration
                && let Some(body) = &function.body =>
        {
            &body.statements
        }
        _ => &program.body,
    };
    if let Some(import) = statements.iter().find(|it| matches!(it, Statement::ImportDeclaration(_)))
    {
        return Err(syntax_error(NO_IMPORTS, import.span().start));
    }
    let options = CodegenOptions {
        source_map_path: Some(path.into()),
        comments: CommentOptions::disabled(),
        indent_width: 0,
        ..CodegenOptions::default()
    };
    let printed = Codegen::new().with_options(options).build(&program);
    let tokens = printed.map.iter().flat_map(|map| map.get_tokens());
    let places =
        tokens.map(|it| ((it.get_dst_line(), it.get_dst_col()), it.get_src_line())).collect();
    Ok(Compiled { lines: Lines { source: source.clone(), places }, code: printed.code })
}
