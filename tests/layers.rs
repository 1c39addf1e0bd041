//! Checks that imports point one way, and that redb, `unsafe` and platform calls each have one module.

use std::fs;
use std::path::{Path, PathBuf};

/// A module may import those of earlier layers.
const LAYERS: &[&[&str]] = &[
    &["error", "golden_tests", "keyspaces", "message", "proptest_config", "util"],
    &["env"],
    &["timers"],
    &["journal"],
    &["store"],
    &["queue", "runtime", "table"],
    MESSAGING_TIER,
    &["schedules"],
    &["engine"],
    &["testing"],
];

/// These may also import each other, as those of the first layer may. The cycle is real: a handler
/// receives a `Transaction`, and a `Transaction` admits to an inbox and runs its sinks.
const MESSAGING_TIER: &[&str] =
    &["catalog", "inbox", "outbox", "poison", "services", "topics", "transaction"];

/// Files of the messaging tier that hold only rules, and import nothing from that tier.
const PURE_FILES: &[&str] = &[
    "catalog/entry.rs",
    "inbox/dedup.rs",
    "inbox/retry.rs",
    "poison/isolation.rs",
    "topics/observer_buffer.rs",
    "topics/subscriptions.rs",
];

fn list_files(dir: &Path) -> Vec<PathBuf> {
    let paths = fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().path());
    paths.flat_map(|path| if path.is_dir() { list_files(&path) } else { vec![path] }).collect()
}

/// Each file's top-level module, its path, and its code less comments and tests.
fn read_sources() -> Vec<(String, PathBuf, String)> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let is_product =
        |path: &PathBuf| !path.ends_with("lib.rs") && !path.to_str().unwrap().ends_with("tests.rs");
    let read = |path: PathBuf| {
        let first = path.strip_prefix(&root).unwrap().iter().next().unwrap().to_str().unwrap();
        let text = fs::read_to_string(&path).unwrap();
        let product = text.split("#[cfg(test)]\nmod tests {").next().unwrap();
        let code: Vec<_> =
            product.lines().filter(|line| !line.trim_start().starts_with("//")).collect();
        (first.trim_end_matches(".rs").to_owned(), path.clone(), code.join("\n"))
    };
    list_files(&root).into_iter().filter(is_product).map(read).collect()
}

fn find_layer(module: &str) -> Option<usize> {
    LAYERS.iter().position(|layer| layer.contains(&module))
}

/// Returns the paths after each `crate::` in `code`, such as `inbox::admission::`.
fn list_imports(code: &str) -> impl Iterator<Item = &str> {
    let is_in_path = |c: char| c.is_alphanumeric() || c == '_' || c == ':';
    code.split("crate::").skip(1).map(move |rest| rest.split(|c| !is_in_path(c)).next().unwrap())
}

fn get_module(import: &str) -> &str {
    import.split("::").next().unwrap()
}

#[test]
fn imports_point_one_way() {
    let mut violations = Vec::new();
    for (module, path, code) in read_sources() {
        let own = find_layer(&module).unwrap_or_else(|| panic!("`{module}` is in no layer"));
        let may_import_peers = own == 0 || MESSAGING_TIER.contains(&&*module);
        for imported in list_imports(&code).map(get_module).filter(|&it| it != module) {
            // A name from the crate's root is in no layer, and would hide which way it points.
            if !find_layer(imported).is_some_and(|it| it < own || it == own && may_import_peers) {
                violations.push(format!("{} imports crate::{imported}", path.display()));
            }
        }
    }
    assert_eq!(violations, [""; 0]);
}

#[test]
fn the_messaging_tier_keeps_its_internal_rules() {
    let (mut violations, mut pure_file_count) = (Vec::new(), 0);
    for (module, path, code) in read_sources() {
        let is_pure = PURE_FILES.iter().any(|file| path.ends_with(file));
        pure_file_count += usize::from(is_pure);
        if is_pure && code.contains("super::") {
            violations.push(format!("{} imports its own module", path.display()));
        }
        for import in list_imports(&code) {
            let is_allowed = match (&*module, get_module(import)) {
                (_, imported) if is_pure => !MESSAGING_TIER.contains(&imported),
                ("inbox", "outbox" | "topics") | ("outbox", "topics") => false,
                ("outbox", "inbox") => import.starts_with("inbox::admission"),
                _ => true,
            };
            if !is_allowed {
                violations.push(format!("{} imports crate::{import}", path.display()));
            }
        }
    }
    assert_eq!((violations, pure_file_count), (Vec::new(), PURE_FILES.len()));
}

#[test]
fn the_data_file_does_not_import_the_lsm_tree() {
    let mut sources = read_sources();
    sources.retain(|(_, path, _)| path.parent().unwrap().ends_with("store/data_file"));
    assert!(!sources.is_empty());
    for (_, path, code) in sources {
        let mut identifiers = code.split(|c: char| !c.is_alphanumeric() && c != '_');
        assert!(!identifiers.any(|name| name == "lsm"), "{} imports store::lsm", path.display());
    }
}

#[test]
fn shared_state_has_one_impl_block() {
    let sources = read_sources();
    for name in ["EngineInner", "Services", "Catalog", "Runtime", "InboxState"] {
        let blocks = sources.iter().filter(|(module, ..)| module != "store");
        let count: usize =
            blocks.map(|(.., code)| code.matches(&format!("impl {name} {{")).count()).sum();
        assert_eq!(count, 1, "{name}");
    }
}

#[test]
fn redb_unsafe_and_the_platform_each_stay_in_one_place() {
    let sources = read_sources();
    for (text, owner) in
        [("redb::", "store/data_file"), ("unsafe {", "env/os_disk"), ("std::os::", "env/os_disk")]
    {
        let users: Vec<_> = sources
            .iter()
            .filter(|(.., code)| code.contains(text))
            .map(|(_, path, _)| path)
            .collect();
        assert!(!users.is_empty(), "nothing has `{text}`");
        assert!(
            users.iter().all(|path| path.to_str().unwrap().contains(owner)),
            "`{text}` is in {users:?}"
        );
    }
}
