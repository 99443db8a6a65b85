//! `#[derive(Tree)]`. Use it through `meshloom` or `meshloom-tensor`, which define the trait.
//!
//! ```
//! use meshloom_tensor::{Tensor, Tree};
//!
//! #[derive(Clone, Tree)]
//! enum Head {
//!     Tied,
//!     Own { weights: Vec<Tensor> },
//! }
//!
//! let heads = (Head::Tied, Head::Own { weights: vec![Tensor::ones([2])] });
//! assert_eq!(heads.named_tensors()[0].0, "1.weights.0");
//! ```

use proc_macro2::TokenStream;
use quote::{ToTokens, format_ident, quote, quote_spanned};
use syn::ext::IdentExt;
use syn::spanned::Spanned;
use syn::{Data, DeriveInput, Field, Fields, parse_macro_input, parse_quote};

/// Implements `Tree` for a struct or enum whose fields are all trees.
///
/// A field's name or index becomes a step of its tensors' paths; the only field of a tuple struct
/// or variant adds no step. `#[tree(plain)]` marks a field of any other type that is
/// `Clone + Debug + PartialEq`: it holds no tensors, and a compiled function is guarded on it.
///
/// `#[tree(buffer)]` marks a field whose tensors are never trained, and `#[tree(optional)]` one
/// whose tensors a checkpoint may lack. The trait's `Attribute` describes both.
#[proc_macro_derive(Tree, attributes(tree))]
pub fn derive_tree(input: proc_macro::TokenStream) -> proc_macro::TokenStream {
    derive(input, &quote!(::meshloom_tensor::tree))
}

/// [`Tree`] for crates that depend on `meshloom` alone, which exports it as `Tree`.
#[proc_macro_derive(FacadeTree, attributes(tree))]
pub fn derive_facade_tree(input: proc_macro::TokenStream) -> proc_macro::TokenStream {
    derive(input, &quote!(::meshloom::tree))
}

fn derive(input: proc_macro::TokenStream, module: &TokenStream) -> proc_macro::TokenStream {
    let input = parse_macro_input!(input as DeriveInput);
    implementation(input, module).unwrap_or_else(syn::Error::into_compile_error).into()
}

fn implementation(mut input: DeriveInput, module: &TokenStream) -> syn::Result<TokenStream> {
    let arms = match &input.data {
        Data::Struct(data) => vec![arm(&quote!(Self), &data.fields, &quote!(), module)?],
        Data::Enum(data) => {
            let mut arms = Vec::new();
            for variant in &data.variants {
                let ident = &variant.ident;
                let name = ident.to_string();
                let prologue = quote!(visitor.plain(&#name););
                arms.push(arm(&quote!(Self::#ident), &variant.fields, &prologue, module)?);
            }
            arms
        }
        Data::Union(_) => return Err(syn::Error::new(input.span(), "a union cannot be a tree")),
    };
    let reads = arms.iter().map(|arm| &arm.visit);
    let writes = arms.iter().map(|arm| &arm.for_each_mut);
    for parameter in input.generics.type_params_mut() {
        parameter.bounds.push(parse_quote!(#module::Tree));
    }
    let name = &input.ident;
    let (generics, arguments, bounds) = input.generics.split_for_impl();
    Ok(quote! {
        #[automatically_derived]
        #[allow(unused_variables)]
        impl #generics #module::Tree for #name #arguments #bounds {
            fn visit<'tree>(&'tree self, visitor: &mut impl #module::Visitor<'tree>) {
                match self { #(#reads)* }
            }

            fn for_each_mut(&mut self, change: &mut impl FnMut(&mut #module::Tensor)) {
                match self { #(#writes)* }
            }
        }
    })
}

/// What one struct or variant adds to the `match` of each method.
struct Arm {
    visit: TokenStream,
    for_each_mut: TokenStream,
}

/// `prologue` is what `visit` does before the fields.
fn arm(
    path: &TokenStream,
    fields: &Fields,
    prologue: &TokenStream,
    module: &TokenStream,
) -> syn::Result<Arm> {
    let mut bindings = Vec::new();
    let mut reads = Vec::new();
    let mut writes = Vec::new();
    for (index, (field, member)) in fields.iter().zip(fields.members()).enumerate() {
        let value = format_ident!("field{index}");
        bindings.push(quote!(#member: #value));
        let options = Options::of(field)?;
        let mut read = if options.plain {
            quote_spanned!(field.ty.span()=> visitor.plain(#value);)
        } else {
            writes.push(quote!(#module::Tree::for_each_mut(#value, change);));
            quote_spanned!(field.ty.span()=> #module::Tree::visit(#value, visitor);)
        };
        for attribute in &options.attributes {
            let attribute = quote!(#module::Attribute::#attribute);
            read = quote!(visitor.begin(#attribute); #read visitor.end(#attribute););
        }
        let step = match &field.ident {
            Some(name) => Some(name.unraw().to_string().into_token_stream()),
            None => (fields.len() > 1).then(|| index.into_token_stream()),
        };
        reads.push(match step {
            Some(step) => quote!(visitor.enter(&#step); #read visitor.leave();),
            None => read,
        });
    }
    let pattern = quote!(#path { #(#bindings),* });
    Ok(Arm {
        visit: quote!(#pattern => { #prologue #(#reads)* }),
        for_each_mut: quote!(#pattern => { #(#writes)* }),
    })
}

/// What `#[tree(..)]` says of a field.
#[derive(Default)]
struct Options {
    plain: bool,
    /// Variants of the trait's `Attribute`.
    attributes: Vec<TokenStream>,
}

impl Options {
    fn of(field: &Field) -> syn::Result<Self> {
        let mut options = Self::default();
        for attribute in field.attrs.iter().filter(|attribute| attribute.path().is_ident("tree")) {
            attribute.parse_nested_meta(|option| {
                if option.path.is_ident("plain") {
                    options.plain = true;
                } else if option.path.is_ident("buffer") {
                    options.attributes.push(quote!(Buffer));
                } else if option.path.is_ident("optional") {
                    options.attributes.push(quote!(Optional));
                } else {
                    return Err(option.error("the options are `plain`, `buffer` and `optional`"));
                }
                Ok(())
            })?;
        }
        Ok(options)
    }
}
