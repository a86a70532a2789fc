//! Finds which module of a crate uses an item of which other, by resolving the paths in its source.
//!
//! A `mod` declaration, a re-export and the import of a module's name are no edges. A path through any of them is an
//! edge to the module that defines the item. It knows no types, so it does not see method calls.

use std::collections::{BTreeMap, BTreeSet};

use proc_macro2::{Spacing, TokenStream, TokenTree};
use syn::visit::{self, Visit};
use syn::{Ident, ImplItem, Item, ItemUse, MetaList, UseTree, Visibility};

use crate::source::{self, Module};

/// The first place where one module uses another. `from` and `to` are indices of modules.
pub struct Edge {
    pub from: usize,
    pub to: usize,
    pub line: usize,
    /// The path as the source has it.
    pub path: String,
}

pub fn edges(modules: &[Module]) -> Vec<Edge> {
    let resolver = Resolver { modules, scopes: modules.iter().map(Scope::of).collect() };
    let mut edges = BTreeMap::new();
    for (from, scope) in resolver.scopes.iter().enumerate() {
        for (path, line) in &scope.mentions {
            if let Some(Target::ItemOf(to)) = resolver.resolve(from, path, &[])
                && to != from
            {
                edges.entry((from, to)).or_insert_with(|| Edge { from, to, line: *line, path: path.join("::") });
            }
        }
    }
    edges.into_values().collect()
}

type Segments = Vec<String>;

/// The names that one module declares, and the paths that it mentions.
#[derive(Default)]
struct Scope {
    defined: BTreeSet<String>,
    /// The `#[macro_export]` macros among `defined`, which paths find at the crate's root.
    exported_macros: BTreeSet<String>,
    /// Each name that a `use` binds, with its path. One inside a function counts for the whole module.
    imported: Vec<(String, Segments)>,
    /// The prefix of each `use prefix::*`.
    globs: Vec<Segments>,
    /// Each path, with its line.
    mentions: Vec<(Segments, usize)>,
    /// The variables of the item being visited, which shadow the module's names.
    variables: BTreeSet<String>,
}

impl Scope {
    fn of(module: &Module) -> Self {
        let mut scope = Self::default();
        for item in &module.items {
            scope.defined.extend(item_name(item).map(Ident::to_string));
            if let Item::Macro(item) = item
                && item.attrs.iter().any(|attribute| attribute.path().is_ident("macro_export"))
            {
                scope.exported_macros.extend(item.ident.iter().map(Ident::to_string));
            }
            scope.variables.clear();
            scope.visit_item(item);
        }
        scope
    }

    fn mention(&mut self, path: Segments, line: usize) {
        if !matches!(&path[..], [name] if self.variables.contains(name)) {
            self.mentions.push((path, line));
        }
    }

    /// Macros and attributes hold unparsed tokens, where any `a::b::c` that is no field or method counts as a path.
    fn scan(&mut self, tokens: TokenStream) {
        let tokens: Vec<_> = tokens.into_iter().collect();
        let mut rest = &tokens[..];
        while let [token, after @ ..] = rest {
            rest = after;
            match token {
                TokenTree::Group(group) => self.scan(group.stream()),
                TokenTree::Ident(first) => {
                    let before = &tokens[..tokens.len() - rest.len() - 1];
                    let mut path = vec![first.to_string()];
                    while let [colon, second_colon, TokenTree::Ident(next), after @ ..] = rest
                        && is_punctuation(colon, ':')
                        && is_punctuation(second_colon, ':')
                    {
                        path.push(next.to_string());
                        rest = after;
                    }
                    let is_member = before.last().is_some_and(|token| is_punctuation(token, '.'));
                    let is_label = matches!(rest.first(), Some(TokenTree::Punct(next))
                        if next.as_char() == ':' && next.spacing() == Spacing::Alone);
                    if path.len() > 1 || !(is_member || is_label) {
                        self.mention(path, first.span().start().line);
                    }
                }
                _ => {}
            }
        }
    }
}

impl Visit<'_> for Scope {
    fn visit_item(&mut self, item: &Item) {
        if !source::is_test_item(item) {
            visit::visit_item(self, item);
        }
    }

    fn visit_impl_item(&mut self, item: &ImplItem) {
        if !source::is_test_impl_item(item) {
            self.variables.clear();
            visit::visit_impl_item(self, item);
        }
    }

    fn visit_item_use(&mut self, item: &ItemUse) {
        for (name, path, line) in flatten(&item.tree, &[]) {
            if matches!(item.vis, Visibility::Inherited) {
                self.mentions.push((path.clone(), line));
            }
            match name {
                Some(name) => self.imported.push((name, path)),
                None => self.globs.push(path[..path.len() - 1].to_vec()),
            }
        }
    }

    fn visit_path(&mut self, path: &syn::Path) {
        if let (None, Some(first)) = (&path.leading_colon, path.segments.first()) {
            let segments = path.segments.iter().map(|segment| segment.ident.to_string());
            self.mention(segments.collect(), first.ident.span().start().line);
        }
        visit::visit_path(self, path);
    }

    fn visit_pat_ident(&mut self, pattern: &syn::PatIdent) {
        self.variables.insert(pattern.ident.to_string());
        visit::visit_pat_ident(self, pattern);
    }

    fn visit_macro(&mut self, invocation: &syn::Macro) {
        self.visit_path(&invocation.path);
        self.scan(invocation.tokens.clone());
    }

    fn visit_attribute(&mut self, attribute: &syn::Attribute) {
        let syn::Meta::List(MetaList { path, tokens, .. }) = &attribute.meta else { return };
        self.scan(tokens.clone());
        // These two take paths in strings, as in `#[serde(with = "crate::text")]`.
        if path.is_ident("serde") || path.is_ident("schemars") {
            let strings = tokens.clone().into_iter().filter_map(|token| syn::parse2::<syn::LitStr>(token.into()).ok());
            let paths = strings.filter_map(|string| string.parse::<syn::Path>().ok());
            for mut path in paths.filter(|path| path.segments.len() > 1) {
                // `with` names a module, so the path must go on to an item of it.
                path.segments.push(Ident::new("serialize", path.segments[0].ident.span()).into());
                self.visit_path(&path);
            }
        }
    }

    /// `pub(in crate::a)` uses nothing of `a`.
    fn visit_visibility(&mut self, _: &Visibility) {}
}

fn is_punctuation(token: &TokenTree, character: char) -> bool {
    matches!(token, TokenTree::Punct(punctuation) if punctuation.as_char() == character)
}

fn item_name(item: &Item) -> Option<&Ident> {
    match item {
        Item::Const(item) => Some(&item.ident),
        Item::Enum(item) => Some(&item.ident),
        Item::Fn(item) => Some(&item.sig.ident),
        Item::Macro(item) => item.ident.as_ref(),
        Item::Static(item) => Some(&item.ident),
        Item::Struct(item) => Some(&item.ident),
        Item::Trait(item) => Some(&item.ident),
        Item::Type(item) => Some(&item.ident),
        Item::Union(item) => Some(&item.ident),
        _ => None,
    }
}

/// Each leaf of a `use`: the name that it binds, its path and its line. A glob binds no name, and its path ends in `*`.
fn flatten(tree: &UseTree, prefix: &[String]) -> Vec<(Option<String>, Segments, usize)> {
    let extended = |name: &Ident| match name == "self" && !prefix.is_empty() {
        true => prefix.to_vec(),
        false => [prefix, &[name.to_string()]].concat(),
    };
    let line = |name: &Ident| name.span().start().line;
    match tree {
        UseTree::Path(path) => flatten(&path.tree, &extended(&path.ident)),
        UseTree::Group(group) => group.items.iter().flat_map(|tree| flatten(tree, prefix)).collect(),
        UseTree::Name(leaf) => vec![(extended(&leaf.ident).pop(), extended(&leaf.ident), line(&leaf.ident))],
        UseTree::Rename(leaf) => vec![(Some(leaf.rename.to_string()), extended(&leaf.ident), line(&leaf.ident))],
        UseTree::Glob(glob) => vec![(None, [prefix, &["*".to_owned()]].concat(), glob.star_token.span.start().line)],
    }
}

/// What a path or a name refers to.
#[derive(Clone, Copy)]
enum Target {
    Module(usize),
    ItemOf(usize),
    OtherCrate,
}

struct Resolver<'a> {
    modules: &'a [Module],
    scopes: Vec<Scope>,
}

/// The look-ups that are under way, as module and name. It ends the recursion through imports that refer to each other.
type Pending<'a> = &'a [(usize, &'a str)];

impl Resolver<'_> {
    /// Resolves a path that is written in the module `from`. `None` if that module does not declare its first name.
    fn resolve(&self, from: usize, path: &[String], pending: Pending) -> Option<Target> {
        let mut target = Target::Module(from);
        for (position, name) in path.iter().enumerate() {
            let Target::Module(module) = target else { break };
            // A function and a module can share a name. Only the module can have more segments after it.
            let child = self.child(module, name).filter(|_| position + 1 < path.len());
            target = match child.or_else(|| self.look_up(module, name, pending)) {
                Some(found) => found,
                None if position == 0 => return None,
                // A glob, or an item that a macro defines.
                None => Target::ItemOf(module),
            };
        }
        Some(target)
    }

    fn look_up(&self, module: usize, name: &str, pending: Pending) -> Option<Target> {
        let scope = &self.scopes[module];
        match name {
            "crate" => return Some(Target::Module(0)),
            "self" => return Some(Target::Module(module)),
            "super" => return self.module_at(self.modules[module].path.split_last()?.1),
            _ if scope.defined.contains(name) => return Some(Target::ItemOf(module)),
            _ if pending.contains(&(module, name)) => return None,
            _ => {}
        }
        let pending = &[pending, &[(module, name)]].concat();
        if let Some((_, path)) = scope.imported.iter().find(|(bound, _)| bound == name) {
            return self.resolve(module, path, pending).or(Some(Target::OtherCrate));
        }
        let through_glob = |prefix: &Segments| match self.resolve(module, prefix, pending)? {
            Target::Module(source) => self.look_up(source, name, pending),
            _ => None,
        };
        let exported_macro = || self.scopes.iter().position(|scope| scope.exported_macros.contains(name));
        self.child(module, name)
            .or_else(|| scope.globs.iter().find_map(through_glob))
            .or_else(|| (module == 0).then(exported_macro)?.map(Target::ItemOf))
    }

    fn child(&self, parent: usize, name: &str) -> Option<Target> {
        self.module_at(&[&self.modules[parent].path[..], &[name.to_owned()]].concat())
    }

    fn module_at(&self, path: &[String]) -> Option<Target> {
        self.modules.iter().position(|module| module.path == path).map(Target::Module)
    }
}
