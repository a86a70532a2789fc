//! Finds import circles in one crate: between modules, and between sibling subtrees of modules.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use super::imports::Edge;
use crate::source::Module;

/// One message for each tangle (a strongly connected component), with a shortest circle in it.
pub fn find(modules: &[Module], edges: &[Edge]) -> Vec<String> {
    let between_modules =
        edges.iter().map(|edge| Link { from: &modules[edge.from].path, to: &modules[edge.to].path, edge });
    let between_modules: Vec<_> = between_modules.collect();
    let between_subtrees: Vec<_> = between_modules.iter().filter_map(Link::between_siblings).collect();
    let of_modules = tangles(&between_modules).into_iter().map(|tangle| tangle.describe("modules", modules));
    // A circle of subtrees whose edges join end to end is a circle of modules, whose tangle is reported already.
    let of_subtrees = tangles(&between_subtrees).into_iter().filter(|tangle| !tangle.joins_end_to_end());
    of_modules.chain(of_subtrees.map(|tangle| tangle.describe("subtrees", modules))).collect()
}

/// The path of a module, or of the top of a subtree.
type Node<'a> = &'a [String];

#[derive(Clone, Copy)]
struct Link<'a> {
    from: Node<'a>,
    to: Node<'a>,
    edge: &'a Edge,
}

impl Link<'_> {
    /// The same edge between the two sibling subtrees that hold its ends. `None` if one end is the other's ancestor.
    fn between_siblings(&self) -> Option<Self> {
        let fork = self.from.iter().zip(self.to).position(|(from, to)| from != to)?;
        Some(Self { from: &self.from[..=fork], to: &self.to[..=fork], edge: self.edge })
    }
}

struct Tangle<'a> {
    members: BTreeSet<Node<'a>>,
    shortest_circle: Vec<Link<'a>>,
}

impl Tangle<'_> {
    fn joins_end_to_end(&self) -> bool {
        let next = self.shortest_circle.iter().cycle().skip(1);
        self.shortest_circle.iter().zip(next).all(|(link, next)| link.edge.to == next.edge.from)
    }

    fn describe(&self, kind: &str, modules: &[Module]) -> String {
        let name = |node: Node| if node.is_empty() { "crate".to_owned() } else { node.join("::") };
        let members: Vec<_> = self.members.iter().map(|node| name(node)).collect();
        let mut lines = vec![format!("import circle among the {kind} {}:", members.join(", "))];
        for Link { from, to, edge } in &self.shortest_circle {
            let file = modules[edge.from].file.display();
            lines.push(format!("  {file}:{}: {} -> {} (`{}`)", edge.line, name(from), name(to), edge.path));
        }
        lines.join("\n")
    }
}

fn tangles<'a>(links: &[Link<'a>]) -> Vec<Tangle<'a>> {
    let starts: BTreeSet<_> = links.iter().map(|link| link.from).collect();
    let routes: BTreeMap<_, _> = starts.into_iter().map(|start| (start, shortest_routes(start, links))).collect();
    let reaches = |from: Node, to: Node| routes.get(from).is_some_and(|routes| routes.contains_key(to));
    let component = |start: Node<'a>| routes[start].keys().copied().filter(|node| reaches(node, start)).collect();
    let components: BTreeSet<BTreeSet<_>> = routes.keys().map(|start| component(start)).collect();
    let tangle = |members: BTreeSet<Node<'a>>| {
        let shortest_circle = members.iter().map(|node| &routes[node][node]).min_by_key(|circle| circle.len())?.clone();
        Some(Tangle { members, shortest_circle })
    };
    components.into_iter().filter_map(tangle).collect()
}

/// A breadth-first search. `start` itself is in the result only if a circle leads back to it.
fn shortest_routes<'a>(start: Node<'a>, links: &[Link<'a>]) -> BTreeMap<Node<'a>, Vec<Link<'a>>> {
    let (mut routes, mut queue) = (BTreeMap::new(), VecDeque::from([(start, Vec::new())]));
    while let Some((node, route)) = queue.pop_front() {
        for link in links.iter().filter(|link| link.from == node) {
            routes.entry(link.to).or_insert_with(|| {
                let longer = [&route[..], &[*link]].concat();
                queue.push_back((link.to, longer.clone()));
                longer
            });
        }
    }
    routes
}

#[cfg(test)]
mod tests {
    use std::io;
    use std::path::Path;

    use crate::lint::imports;
    use crate::source;

    #[track_caller]
    fn check(files: &[(&str, &str)], expected: &[&str]) {
        let read = |path: &Path| {
            let file = files.iter().find(|(name, _)| Path::new(name) == path);
            file.map(|(_, text)| text.to_string()).ok_or(io::ErrorKind::NotFound.into())
        };
        let modules = source::modules(Path::new("lib.rs"), &read).unwrap();
        assert_eq!(super::find(&modules, &imports::edges(&modules)).join("\n"), expected.join("\n"));
    }

    #[test]
    fn each_kind_of_path_closes_a_circle() {
        for (source, path) in [
            ("use crate::a::A;", "crate::a::A"),
            ("use super::{a::{self, A as Other}};", "super::a::A"),
            ("use crate::a::*;", "crate::a::*"),
            ("use crate::a as first; fn f(_: Vec<first::A>) {}", "first::A"),
            ("fn f() { crate::a::A::new(); }", "crate::a::A::new"),
            ("fn f() { use crate::a::A; }", "crate::a::A"),
            ("fn f() { println!(\"{}\", (self::super::a::A)); }", "self::super::a::A"),
            ("macro_rules! m { () => { $crate::a::A } }", "crate::a::A"),
            ("const N: u8 = crate::a::FROM_A_MACRO;", "crate::a::FROM_A_MACRO"),
            ("crate::exported!();", "crate::exported"),
            ("#[arg(default = crate::a::A)] struct S;", "crate::a::A"),
            ("#[serde(with = \"crate::a\")] struct S;", "crate::a::serialize"),
        ] {
            let a = "pub struct A;\nuse crate::b::B;\n#[macro_export] macro_rules! exported { () => {} }";
            check(
                &[("lib.rs", "mod a; mod b;"), ("a.rs", a), ("b.rs", &format!("pub struct B; {source}"))],
                &[
                    "import circle among the modules a, b:",
                    "  a.rs:2: a -> b (`crate::b::B`)",
                    &format!("  b.rs:1: b -> a (`{path}`)"),
                ],
            );
        }
    }

    #[test]
    fn a_path_through_a_re_export_leads_to_the_definition() {
        for re_export in ["pub use a::A;", "pub(crate) use self::a::*;"] {
            check(
                &[
                    ("lib.rs", &format!("mod a; mod b; {re_export}")),
                    ("a.rs", "pub struct A(crate::b::B);"),
                    ("b.rs", "pub struct B(crate::A);"),
                ],
                &[
                    "import circle among the modules a, b:",
                    "  a.rs:1: a -> b (`crate::b::B`)",
                    "  b.rs:1: b -> a (`crate::A`)",
                ],
            );
        }
    }

    #[test]
    fn a_parent_that_uses_its_child_may_not_be_used_by_it() {
        for (parent, path) in [("fn f() { a::run() }", "a::run"), ("pub use a::run; fn f() { run() }", "run")] {
            check(
                &[("lib.rs", &format!("mod a; struct Top; {parent}")), ("a.rs", "use super::Top; pub fn run() {}")],
                &[
                    "import circle among the modules crate, a:",
                    &format!("  lib.rs:1: crate -> a (`{path}`)"),
                    "  a.rs:1: a -> crate (`super::Top`)",
                ],
            );
        }
    }

    #[test]
    fn subtrees_may_not_import_each_other_through_different_files() {
        check(
            &[
                ("lib.rs", "mod top { mod a; mod b; }"),
                ("top/a/mod.rs", "mod one; mod two { pub struct Two; }"),
                ("top/a/one.rs", "use crate::top::b::three::Three;"),
                ("top/b.rs", "mod three { pub struct Three; } #[path = \"elsewhere.rs\"] mod four;"),
                ("top/elsewhere.rs", "use crate::top::a::two::Two;"),
            ],
            &[
                "import circle among the subtrees top::a, top::b:",
                "  top/a/one.rs:1: top::a -> top::b (`crate::top::b::three::Three`)",
                "  top/elsewhere.rs:1: top::b -> top::a (`crate::top::a::two::Two`)",
            ],
        );
    }

    #[test]
    fn each_tangle_shows_one_shortest_circle() {
        let source = "mod a { use crate::b::B; }\nmod b { use crate::c::C; }\nmod c { use crate::{a::A, b::B, d::D}; }
            mod d { use crate::e::E; }\nmod e { use crate::d::D; }";
        check(
            &[("lib.rs", source)],
            &[
                "import circle among the modules a, b, c:",
                "  lib.rs:2: b -> c (`crate::c::C`)",
                "  lib.rs:3: c -> b (`crate::b::B`)",
                "import circle among the modules d, e:",
                "  lib.rs:4: d -> e (`crate::e::E`)",
                "  lib.rs:5: e -> d (`crate::d::D`)",
            ],
        );
    }

    #[test]
    fn declarations_re_exports_variables_and_tests_are_no_edges() {
        let root = "mod a; mod b; pub use a::{A, run}; pub use b::*; pub use std::io::Error; pub struct Top;
            fn f(run: u8) { g(run); m!(run); } fn h() { m!(x.run, S { run: 1 }); } #[cfg(test)] mod tests;";
        let b = "pub use crate::*; use crate::Error; /** [`crate::A`] */ pub(in crate::a) struct B;
            impl B { #[cfg(test)] fn f(_: crate::A) {} } #[cfg(all(unix, test))] use crate::A;
            #[cfg(test)] mod tests { use crate::A; }";
        check(&[("lib.rs", root), ("a.rs", "pub struct A(crate::Top, crate::B); pub fn run() {}"), ("b.rs", b)], &[]);
    }
}
