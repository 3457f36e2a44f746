use proc_macro2::{Span, TokenStream};
use quote::quote;
use syn::{Error, Item, ItemEnum, ItemStruct, LitStr, Result, parse_quote};

pub(crate) fn expand(arguments: TokenStream, mut item: Item) -> Result<TokenStream> {
    let mut name: Option<LitStr> = None;
    let mut cordis = crate::default_crate_path();
    crate::parse_options(arguments, |meta| {
        if meta.path.is_ident("name") {
            name = Some(crate::parse_name(&meta)?);
        } else if meta.path.is_ident("crate") {
            cordis = meta.value()?.parse()?;
        } else {
            return Err(meta.error(
                "unknown option of `#[service]`: expected `name = \"…\"` or `crate = path`",
            ));
        }
        Ok(())
    })?;

    let boxed_futures = quote!(#[#cordis::__private::async_trait]);
    let (attribute, keyword, ident, generics) = match &mut item {
        Item::Impl(block) if block.trait_.is_none() => {
            let message = "this `impl` is of no trait: remove `#[service]`, and put it on the type";
            return Err(Error::new_spanned(&block.self_ty, message));
        }
        Item::Impl(_) => {
            let message = "the name goes on the trait: write a bare `#[service]` on its `impl`";
            return match name {
                Some(name) => Err(Error::new(name.span(), message)),
                None => Ok(quote!(#boxed_futures #item)),
            };
        }
        Item::Trait(item) => {
            item.colon_token.get_or_insert_default();
            item.supertraits.push(parse_quote!(::core::marker::Send));
            item.supertraits.push(parse_quote!(::core::marker::Sync));
            item.supertraits.push(parse_quote!('static));
            (Some(boxed_futures), Some(quote!(dyn)), item.ident.clone(), item.generics.clone())
        }
        Item::Struct(ItemStruct { ident, generics, .. })
        | Item::Enum(ItemEnum { ident, generics, .. }) => {
            (None, None, ident.clone(), generics.clone())
        }
        _ => {
            let message = "`#[service]` goes on a trait, a struct, an enum or a trait's `impl`";
            return Err(Error::new(Span::call_site(), message));
        }
    };
    let name = name.ok_or_else(|| {
        Error::new(ident.span(), "a service needs a name: write `#[service(name = \"…\")]`")
    })?;
    let (generics, arguments, bounds) = generics.split_for_impl();
    Ok(quote! {
        #attribute
        #item
        impl #generics #cordis::Service for #keyword #ident #arguments #bounds {
            const NAME: &'static str = #name;
        }
    })
}
