//! The embedded style sheet, script and icon.

use std::sync::LazyLock;

use xxhash_rust::xxh3::xxh3_64;

/// Each asset's name, content type and content.
const ASSETS: [(&str, &str, &str); 3] = [
    ("style.css", "text/css; charset=utf-8", include_str!("../../assets/style.css")),
    ("script.js", "text/javascript; charset=utf-8", include_str!("../../assets/script.js")),
    ("icon.svg", "image/svg+xml", include_str!("../../assets/icon.svg")),
];

/// Returns the content type and the content.
pub(crate) fn find_asset(name: &str) -> Option<(&'static str, &'static str)> {
    ASSETS
        .iter()
        .find(|asset| asset.0 == name)
        .map(|&(_, content_type, content)| (content_type, content))
}

pub(super) fn make_asset_url(name: &str) -> String {
    static VERSION: LazyLock<u64> =
        LazyLock::new(|| xxh3_64(ASSETS.map(|asset| asset.2).concat().as_bytes()));
    format!("{name}?v={:x}", *VERSION)
}
