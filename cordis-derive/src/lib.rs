//! The macros of `cordis`. Use them through that crate, where they are documented.

mod event;
mod service;

use proc_macro::TokenStream;
use syn::{Path, parse_macro_input, parse_quote};

/// Declares a service, or implements a service trait.
#[proc_macro_attribute]
pub fn service(arguments: TokenStream, item: TokenStream) -> TokenStream {
    service::expand(arguments.into(), parse_macro_input!(item))
        .unwrap_or_else(syn::Error::into_compile_error)
        .into()
}

/// Makes a type an event, with its name and dispatch mode.
#[proc_macro_derive(Event, attributes(event))]
pub fn event(item: TokenStream) -> TokenStream {
    event::expand(&parse_macro_input!(item)).unwrap_or_else(syn::Error::into_compile_error).into()
}

/// A relative path, so that it also finds `cordis` where it was imported from a re-export.
fn default_crate_path() -> Path {
    parse_quote!(cordis)
}
