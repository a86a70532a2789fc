//! Parses a crate into its modules by following `mod` declarations. It expands no macro and skips test modules.

use std::collections::BTreeSet;
use std::io;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow};
use syn::punctuated::Punctuated;
use syn::{Attribute, Expr, ExprLit, ImplItem, Item, ItemMod, Lit, Meta, Token};

use crate::metadata::Package;
use crate::workspace;

pub struct Module {
    /// The names from the crate's root down to this module. The root has none.
    pub path: Vec<String>,
    pub file: PathBuf,
    /// Everything in it but `mod` and `#[cfg(test)]` items.
    pub items: Vec<Item>,
}

/// Returns a file's text. Tests pass one that reads from memory.
pub type Reader<'a> = &'a dyn Fn(&Path) -> io::Result<String>;

/// Reads a path that is relative to the top of the checkout.
pub fn read(file: &Path) -> io::Result<String> {
    std::fs::read_to_string(workspace::root().join(file))
}

/// All modules of the crate whose root file is `root`. The root module comes first.
pub fn modules(root: &Path, read: Reader) -> Result<Vec<Module>> {
    let mut modules = Vec::new();
    let module = Module { path: Vec::new(), file: root.to_owned(), items: parse(root, read)?.items };
    collect(module, &root.with_file_name(""), read, &mut modules)?;
    Ok(modules)
}

/// The files of a package's library and programs, without those of test modules.
pub fn files(package: &Package) -> Result<BTreeSet<PathBuf>> {
    let crates = package.crate_roots.iter().map(|root| modules(root, &read)).collect::<Result<Vec<_>>>()?;
    Ok(crates.into_iter().flatten().map(|module| module.file).collect())
}

fn parse(file: &Path, read: Reader) -> Result<syn::File> {
    let text = read(file).with_context(|| format!("read {}", file.display()))?;
    syn::parse_file(&text).map_err(|error| anyhow!("parse {}:{}: {error}", file.display(), error.span().start().line))
}

pub fn is_test_item(item: &Item) -> bool {
    is_test_only(match item {
        Item::Const(item) => &item.attrs,
        Item::Enum(item) => &item.attrs,
        Item::Fn(item) => &item.attrs,
        Item::Impl(item) => &item.attrs,
        Item::Macro(item) => &item.attrs,
        Item::Mod(item) => &item.attrs,
        Item::Static(item) => &item.attrs,
        Item::Struct(item) => &item.attrs,
        Item::Trait(item) => &item.attrs,
        Item::Type(item) => &item.attrs,
        Item::Union(item) => &item.attrs,
        Item::Use(item) => &item.attrs,
        _ => return false,
    })
}

pub fn is_test_impl_item(item: &ImplItem) -> bool {
    is_test_only(match item {
        ImplItem::Const(item) => &item.attrs,
        ImplItem::Fn(item) => &item.attrs,
        ImplItem::Type(item) => &item.attrs,
        _ => return false,
    })
}

/// Whether these include `#[cfg(test)]` or `#[cfg(all(test, …))]`.
fn is_test_only(attributes: &[Attribute]) -> bool {
    fn needs_test(condition: &Meta) -> bool {
        match condition {
            Meta::List(list) if list.path.is_ident("cfg") || list.path.is_ident("all") => list
                .parse_args_with(Punctuated::<Meta, Token![,]>::parse_terminated)
                .is_ok_and(|parts| parts.iter().any(needs_test)),
            _ => condition.path().is_ident("test"),
        }
    }
    attributes.iter().any(|attribute| needs_test(&attribute.meta))
}

/// Adds `module` and its descendants. The files of its children are in `dir`.
fn collect(mut module: Module, dir: &Path, read: Reader, modules: &mut Vec<Module>) -> Result<()> {
    let mut children = Vec::new();
    for item in std::mem::take(&mut module.items).into_iter().filter(|item| !is_test_item(item)) {
        match item {
            Item::Mod(declaration) => children.push(child(&module, declaration, dir, read)?),
            item => module.items.push(item),
        }
    }
    modules.push(module);
    children.into_iter().try_for_each(|(child, dir)| collect(child, &dir, read, modules))
}

/// The module that `declaration` declares, and the directory of that module's children.
fn child(parent: &Module, declaration: ItemMod, dir: &Path, read: Reader) -> Result<(Module, PathBuf)> {
    let name = declaration.ident.to_string();
    let mut own_dir = dir.join(name.trim_start_matches("r#"));
    let path = [&parent.path[..], &[name]].concat();
    if let Some((_, items)) = declaration.content {
        return Ok((Module { path, file: parent.file.clone(), items }, own_dir));
    }
    let mut file = own_dir.with_extension("rs");
    if let Some(explicit) = declaration.attrs.iter().find_map(path_attribute) {
        file = parent.file.with_file_name("").join(explicit);
        own_dir = file.with_file_name("");
    } else if read(&file).is_err() {
        file = own_dir.join("mod.rs");
    }
    Ok((Module { path, items: parse(&file, read)?.items, file }, own_dir))
}

/// The value of `#[path = "…"]`.
fn path_attribute(attribute: &Attribute) -> Option<String> {
    match &attribute.meta.require_name_value().ok().filter(|pair| pair.path.is_ident("path"))?.value {
        Expr::Lit(ExprLit { lit: Lit::Str(path), .. }) => Some(path.value()),
        _ => None,
    }
}
