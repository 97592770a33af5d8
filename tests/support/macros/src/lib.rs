//! The `#[test]` attribute of `test_support::harness`. An attribute macro needs a crate of its own.

use proc_macro::{Delimiter, Group, TokenStream, TokenTree};

/// Registers a function as a test. `#[ignore = "reason"]` may follow it.
#[proc_macro_attribute]
pub fn test(_arguments: TokenStream, function: TokenStream) -> TokenStream {
    let mut invocation: TokenStream = "::test_support::register_test!".parse().expect("the path is valid Rust");
    invocation.extend([TokenTree::Group(Group::new(Delimiter::Brace, function))]);
    invocation
}
