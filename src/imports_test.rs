//! Holds the direction of imports, which `docs/concepts/architecture.md` describes.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use syn::visit::Visit;

/// A module imports only from rows above its own, and from earlier places in its own row.
const ORDER: &[&[&str]] = &[
    &[
        "text", "json", "events", "error", "warnings", "clock", "blocking",
    ],
    &["wire"],
    &["policy"],
    &["state", "net"],
    &["approvals", "terminal"],
    &["workspace", "broker", "egress", "package", "engine"],
    &["record", "receipt"],
    &["sandbox"],
    &["turn"],
    &["app"],
    &["embed", "serve", "cli"],
];

/// These crates are named only in that directory.
const CONFINED: [(&str, &str); 5] = [
    ("bollard", "engine"),
    ("kube", "engine"),
    ("keyring", "state"),
    ("clap_complete", "cli"),
    ("indicatif", "cli"),
];

/// A path from the crate's root. One into another crate starts with an empty name.
type ItemPath = Vec<String>;

/// Each module that is a file, with the paths that it names. Tests are left out.
#[derive(Default)]
struct Crate {
    modules: BTreeMap<ItemPath, Vec<ItemPath>>,
    /// What each `use` makes its name mean.
    imported: BTreeMap<ItemPath, ItemPath>,
}

#[derive(Default)]
struct Reader {
    paths: Vec<ItemPath>,
    /// Each with the name that it gets.
    uses: Vec<(String, ItemPath)>,
    children: Vec<String>,
}

impl Reader {
    fn add_use(&mut self, mut path: ItemPath, tree: &syn::UseTree) {
        let (last, name) = match tree {
            syn::UseTree::Path(step) => {
                path.push(step.ident.to_string());
                return self.add_use(path, &step.tree);
            }
            syn::UseTree::Group(group) => {
                for tree in &group.items {
                    self.add_use(path.clone(), tree);
                }
                return;
            }
            syn::UseTree::Glob(_) => return self.paths.push(path),
            syn::UseTree::Name(name) => (&name.ident, None),
            syn::UseTree::Rename(rename) => (&rename.ident, Some(rename.rename.to_string())),
        };
        if last != "self" {
            path.push(last.to_string());
        }
        self.uses
            .push((name.unwrap_or(path.last().unwrap().clone()), path.clone()));
        self.paths.push(path);
    }
}

fn is_for_tests(attributes: &[syn::Attribute]) -> bool {
    let mut conditions = attributes
        .iter()
        .filter(|attribute| attribute.path().is_ident("cfg"));
    conditions.any(|cfg| {
        cfg.meta
            .require_list()
            .unwrap()
            .tokens
            .to_string()
            .contains("test")
    })
}

impl Visit<'_> for Reader {
    fn visit_item_mod(&mut self, module: &syn::ItemMod) {
        if is_for_tests(&module.attrs) {
            return;
        }
        assert!(
            module.content.is_none(),
            "`mod {}` belongs in a file of its own",
            module.ident
        );
        self.children.push(module.ident.to_string());
    }

    fn visit_item_use(&mut self, item: &syn::ItemUse) {
        if !is_for_tests(&item.attrs) {
            self.add_use(Vec::new(), &item.tree);
        }
    }

    fn visit_path(&mut self, path: &syn::Path) {
        if path.segments.len() > 1 {
            self.paths.push(
                path.segments
                    .iter()
                    .map(|segment| segment.ident.to_string())
                    .collect(),
            );
        }
        syn::visit::visit_path(self, path);
    }

    fn visit_visibility(&mut self, _: &syn::Visibility) {}
}

impl Crate {
    fn read() -> Self {
        let mut found = Self::default();
        found.add(Vec::new());
        found
    }

    fn add(&mut self, module: ItemPath) {
        let place = Path::new(env!("CARGO_MANIFEST_DIR"))
            .join("src")
            .join(module.join("/"));
        let file = if module.is_empty() {
            place.join("lib.rs")
        } else if place.join("mod.rs").exists() {
            place.join("mod.rs")
        } else {
            place.with_extension("rs")
        };
        let mut reader = Reader::default();
        reader.visit_file(&syn::parse_file(&std::fs::read_to_string(file).unwrap()).unwrap());

        let whole = |path: &ItemPath| from_root(&module, &reader.children, path);
        for (name, path) in &reader.uses {
            self.imported.insert(
                [&module[..], std::slice::from_ref(name)].concat(),
                whole(path),
            );
        }
        self.modules
            .insert(module.clone(), reader.paths.iter().map(whole).collect());
        for child in reader.children {
            self.add([&module[..], &[child]].concat());
        }
    }

    /// The module that defines what `path` names, however often that is exported again.
    fn home_of(&self, path: &[String]) -> Option<ItemPath> {
        if path.first().is_some_and(String::is_empty) {
            return None;
        }
        let depth = (0..=path.len()).rfind(|depth| self.modules.contains_key(&path[..*depth]))?;
        match path.get(..=depth).and_then(|item| self.imported.get(item)) {
            Some(original) => self.home_of(&[original, &path[depth + 1..]].concat()),
            None => Some(path[..depth].into()),
        }
    }

    /// Which of its siblings each file or directory imports. A `mod.rs` is no sibling of its children.
    fn imports_between_siblings(&self) -> BTreeMap<ItemPath, BTreeSet<ItemPath>> {
        let mut imports: BTreeMap<_, BTreeSet<_>> = BTreeMap::new();
        for (module, paths) in &self.modules {
            for home in paths.iter().filter_map(|path| self.home_of(path)) {
                if let Some(fork) = module
                    .iter()
                    .zip(&home)
                    .position(|(one, other)| one != other)
                {
                    imports
                        .entry(module[..=fork].into())
                        .or_default()
                        .insert(home[..=fork].into());
                }
            }
        }
        imports
    }
}

fn from_root(module: &[String], children: &[String], path: &[String]) -> ItemPath {
    let ups = path.iter().take_while(|name| *name == "super").count();
    match path[0].as_str() {
        "crate" => path[1..].into(),
        "self" => [module, &path[1..]].concat(),
        "super" => [&module[..module.len() - ups], &path[ups..]].concat(),
        _ if children.contains(&path[0]) => [module, path].concat(),
        _ => [&[String::new()], path].concat(),
    }
}

/// Those that are on a cycle, or lead to one.
fn entangled(mut imports: BTreeMap<ItemPath, BTreeSet<ItemPath>>) -> Vec<String> {
    loop {
        let before = imports.clone();
        imports.retain(|_, imported| imported.iter().any(|other| before.contains_key(other)));
        if imports.len() == before.len() {
            return imports.keys().map(|module| module.join("/")).collect();
        }
    }
}

#[test]
fn imports_point_down() {
    let order = ORDER.concat();
    let place = |module: &ItemPath| {
        let place = order.iter().position(|name| *name == module[0]);
        place.unwrap_or_else(|| panic!("`{}` has no place in ORDER", module[0]))
    };
    let mut imports = Crate::read().imports_between_siblings();
    imports.retain(|module, _| module.len() == 1);
    assert!(imports[&vec!["app".into()]].contains(&vec!["turn".into()]));
    for (module, imported) in imports {
        for other in imported {
            assert!(
                place(&other) < place(&module),
                "{module:?} imports {other:?}"
            );
        }
    }
}

#[test]
fn no_files_of_one_directory_import_each_other_in_a_cycle() {
    let mut imports = Crate::read().imports_between_siblings();
    assert_eq!(entangled(imports.clone()), Vec::<String>::new());

    let file = |name: &str| vec!["turn".to_owned(), name.to_owned()];
    imports
        .entry(file("request"))
        .or_default()
        .insert(file("lifecycle"));
    assert!(entangled(imports).contains(&"turn/request".into()));
}

#[test]
fn an_engines_client_and_the_keychain_are_each_named_in_one_place() {
    let found = Crate::read();
    for (name, directory) in CONFINED {
        let names_it = |path: &ItemPath| path.len() > 1 && path[0].is_empty() && path[1] == name;
        let users = found
            .modules
            .iter()
            .filter(|(_, paths)| paths.iter().any(names_it));
        let places: BTreeSet<_> = users.map(|(module, _)| module[0].as_str()).collect();
        assert_eq!(places, [directory].into(), "{name}");
    }
}
