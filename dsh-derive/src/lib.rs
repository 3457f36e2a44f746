//! The `#[tool]` macro. Use it through `dsh-core`, where it is documented.

use proc_macro2::{Span, TokenStream};
use quote::{format_ident, quote, quote_spanned};
use syn::ext::IdentExt;
use syn::parse::Parser;
use syn::spanned::Spanned;
use syn::{Attribute, Error, Expr, FnArg, ItemFn, LitStr, Meta, Pat, Path, Result, Type};

/// Turns a function into one that returns a tool.
#[proc_macro_attribute]
pub fn tool(
    options: proc_macro::TokenStream,
    item: proc_macro::TokenStream,
) -> proc_macro::TokenStream {
    let function = syn::parse_macro_input!(item);
    expand(options.into(), function).unwrap_or_else(Error::into_compile_error).into()
}

const FLAGS: [&str; 4] = ["read_only", "idempotent", "resumable", "parallel"];

struct Options {
    name: Option<LitStr>,
    core: Path,
    /// Calls of the tool's builder methods.
    settings: TokenStream,
}

fn parse_options(tokens: TokenStream) -> Result<Options> {
    let mut options =
        Options { name: None, core: syn::parse_quote!(::dsh_core), settings: TokenStream::new() };
    syn::meta::parser(|meta| {
        let path = &meta.path;
        if path.is_ident("name") {
            options.name = Some(meta.value()?.parse()?);
        } else if path.is_ident("crate") {
            options.core = meta.value()?.parse()?;
        } else if FLAGS.iter().any(|flag| path.is_ident(flag)) {
            options.settings.extend(quote!(.#path()));
        } else if path.is_ident("timeout") {
            let limit: Expr = meta.value()?.parse()?;
            options.settings.extend(quote!(.timeout(#limit)));
        } else {
            let expected = "`name = \"…\"`, `read_only`, `idempotent`, `resumable`, `parallel` or `timeout = Duration::…`";
            return Err(meta.error(format!("unknown option of `#[tool]`: expected {expected}")));
        }
        Ok(())
    })
    .parse2(tokens)?;
    Ok(options)
}

/// The doc comments among `attributes`, as an array of string expressions.
fn doc_lines(attributes: &[Attribute]) -> TokenStream {
    let lines = attributes.iter().filter_map(|attribute| match &attribute.meta {
        Meta::NameValue(doc) if doc.path.is_ident("doc") => Some(&doc.value),
        _ => None,
    });
    quote!(&[#(#lines),*])
}

struct Parameter {
    name: String,
    docs: TokenStream,
    ty: Type,
}

/// Reads a parameter and strips its doc comments, which a function may not keep.
fn take_parameter(input: &mut FnArg) -> Result<Parameter> {
    let FnArg::Typed(input) = input else {
        let message =
            "a tool can't take `self`; take `State<T>`, or use `Tool::new` with a closure";
        return Err(Error::new(input.span(), message));
    };
    if let Type::Reference(reference) = &*input.ty {
        return Err(Error::new_spanned(
            reference,
            "a tool can't borrow its arguments: take an owned type, such as `String` for `&str` or `Vec<T>` for `&[T]`",
        ));
    }
    let name = match &*input.pat {
        Pat::Ident(binding) => binding.ident.unraw().to_string(),
        // A pattern such as `State(pool)`. If the model were to fill it, registration says so.
        _ => String::new(),
    };
    let docs = doc_lines(&input.attrs);
    input.attrs.retain(|attribute| !attribute.path().is_ident("doc"));
    Ok(Parameter { name, docs, ty: (*input.ty).clone() })
}

fn expand(options: TokenStream, mut function: ItemFn) -> Result<TokenStream> {
    let Options { name, core, settings } = parse_options(options)?;
    let ident = function.sig.ident.clone();
    if !function.sig.generics.params.is_empty() {
        return Err(Error::new_spanned(
            &function.sig.generics,
            "a tool can't be generic, since the model gets one schema: name concrete types",
        ));
    }
    let (docs, others): (Vec<_>, Vec<_>) =
        function.attrs.drain(..).partition(|attribute| attribute.path().is_ident("doc"));
    if docs.is_empty() {
        let message =
            "this tool has no description: add a `///` comment, which is what the model reads";
        return Err(Error::new(ident.span(), message));
    }
    function.attrs = others;
    let description = doc_lines(&docs);
    let name = name.unwrap_or_else(|| LitStr::new(&ident.unraw().to_string(), ident.span()));
    let visibility = std::mem::replace(&mut function.vis, syn::Visibility::Inherited);
    let parameters: Vec<_> =
        function.sig.inputs.iter_mut().map(take_parameter).collect::<Result<_>>()?;

    // These names are hygienic, so that they can't hide the function's own.
    let [schema, arguments, call] =
        ["schema", "arguments", "call"].map(|name| syn::Ident::new(name, Span::mixed_site()));
    let values: Vec<_> = (0..parameters.len())
        .map(|index| format_ident!("value_{index}", span = Span::mixed_site()))
        .collect();
    let describe = parameters.iter().map(|Parameter { name, docs, ty }| {
        quote_spanned!(ty.span()=> #schema.add::<#ty, _>(#name, #docs);)
    });
    let extract = parameters.iter().zip(&values).map(|(Parameter { name, ty, .. }, value)| {
        quote_spanned!(ty.span()=> let #value = #arguments.take::<#ty, _>(#name)?;)
    });
    let run = match function.sig.asyncness {
        Some(_) => quote!(#ident(#(#values),*).await),
        None => quote! {
            #call.agent().context().runtime().blocking(move || #ident(#(#values),*)).await?
        },
    };
    // An error about the returned value should point at its type.
    let output = match &function.sig.output {
        syn::ReturnType::Type(_, ty) => ty.span(),
        syn::ReturnType::Default => ident.span(),
    };
    let returned = syn::Ident::new("returned", output);
    let convert = quote_spanned!(output=> (&#returned).return_kind().convert(#returned));
    Ok(quote! {
        #(#docs)*
        #visibility fn #ident() -> #core::Tool {
            #function

            #[allow(unused_mut)]
            let mut #schema = #core::__private::Signature::new();
            #(#describe)*
            #schema.into_tool(#name, #description, |#call: #core::Call| async move {
                #[allow(unused_imports)]
                use #core::__private::{FallibleKind as _, PlainKind as _};
                #[allow(unused_mut)]
                let mut #arguments = #core::__private::Arguments::new(&#call);
                #(#extract)*
                #arguments.finish()?;
                let #returned = #run;
                #convert
            })
            #settings
        }
    })
}
