use proc_macro2::TokenStream;
use quote::quote;
use syn::meta::ParseNestedMeta;
use syn::{DeriveInput, Error, LitStr, Result, Type, parenthesized, parse_quote, token};

const MODES: &str = "`emit`, `parallel`, `serial(Answer)`, `bail(Answer)` or `waterfall(Output)`";

/// The trait that a mode implements, and its `Output`.
struct Mode {
    name: TokenStream,
    output: Option<Type>,
}

pub(crate) fn expand(input: &DeriveInput) -> Result<TokenStream> {
    let mut name: Option<LitStr> = None;
    let mut mode = None;
    let mut cordis = crate::default_crate_path();
    for attribute in input.attrs.iter().filter(|attribute| attribute.path().is_ident("event")) {
        crate::parse_options(attribute.meta.require_list()?.tokens.clone(), |meta| {
            if meta.path.is_ident("name") {
                name = Some(crate::parse_name(&meta)?);
            } else if meta.path.is_ident("crate") {
                cordis = meta.value()?.parse()?;
            } else if mode.replace(parse_mode(&meta)?).is_some() {
                return Err(meta.error("an event has one mode; remove this one or the other"));
            }
            Ok(())
        })?;
    }
    let name = name.ok_or_else(|| {
        Error::new(input.ident.span(), "an event needs a name: add `#[event(name = \"…\")]`")
    })?;
    let Mode { name: mode, output } = mode.unwrap_or(Mode { name: quote!(Emit), output: None });
    let output = output.map(|output| quote!(type Output = #output;));
    let ident = &input.ident;
    let (generics, arguments, bounds) = input.generics.split_for_impl();
    Ok(quote! {
        impl #generics #cordis::Event for #ident #arguments #bounds {
            const NAME: &'static str = #name;
        }
        impl #generics #cordis::event::#mode for #ident #arguments #bounds {
            #output
        }
    })
}

fn parse_mode(meta: &ParseNestedMeta<'_>) -> Result<Mode> {
    let mut output: Option<Type> = None;
    if meta.input.peek(token::Paren) {
        let inner;
        parenthesized!(inner in meta.input);
        output = Some(inner.parse()?);
    }
    let word = meta.path.get_ident().map(ToString::to_string).unwrap_or_default();
    let (name, output) = match (word.as_str(), output) {
        ("emit", None) => (quote!(Emit), None),
        ("emit", Some(_)) => {
            return Err(meta.error("`emit` has no result; for an answer use `bail(Answer)`"));
        }
        ("parallel", output) => (quote!(Parallel), output.or(Some(parse_quote!(())))),
        ("serial" | "bail" | "waterfall", None) => {
            return Err(meta.error(format!(
                "a `{word}` event has a result: name its type, as in `{word}(String)`"
            )));
        }
        ("serial", output) => (quote!(Serial), output),
        ("bail", output) => (quote!(Bail), output),
        ("waterfall", output) => (quote!(Waterfall), output),
        _ => return Err(meta.error(format!("expected `name = \"…\"` or a mode: {MODES}"))),
    };
    Ok(Mode { name, output })
}
