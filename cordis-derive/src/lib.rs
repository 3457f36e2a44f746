//! The macros of `cordis`. Use them through that crate, where they are documented.

mod event;
mod service;

use proc_macro::TokenStream;
use syn::meta::ParseNestedMeta;
use syn::parse::Parser;
use syn::{Error, LitStr, Path, Result, parse_macro_input, parse_quote};

/// Declares a service, or implements a service trait.
#[proc_macro_attribute]
pub fn service(arguments: TokenStream, item: TokenStream) -> TokenStream {
    service::expand(arguments.into(), parse_macro_input!(item))
        .unwrap_or_else(Error::into_compile_error)
        .into()
}

/// Makes a type an event, with its name and dispatch mode.
#[proc_macro_derive(Event, attributes(event))]
pub fn event(item: TokenStream) -> TokenStream {
    event::expand(&parse_macro_input!(item)).unwrap_or_else(Error::into_compile_error).into()
}

/// Parses an attribute's options, each with `option`.
fn parse_options(
    options: proc_macro2::TokenStream,
    option: impl FnMut(ParseNestedMeta<'_>) -> Result<()>,
) -> Result<()> {
    if let Ok(name) = syn::parse2::<LitStr>(options.clone().into_iter().take(1).collect()) {
        let message = format!("a name needs its key: write `name = {}`", name.token());
        return Err(Error::new(name.span(), message));
    }
    syn::meta::parser(option).parse2(options)
}

/// The value of the option `name`.
fn parse_name(meta: &ParseNestedMeta<'_>) -> Result<LitStr> {
    let name = meta.value().and_then(|value| value.parse());
    name.map_err(|error| Error::new(error.span(), "a name is a string in quotes: `name = \"…\"`"))
}

/// A relative path, so that it also finds `cordis` where it was imported from a re-export.
fn default_crate_path() -> Path {
    parse_quote!(cordis)
}
