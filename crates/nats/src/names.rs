//! Validating and matching the names and subjects that become part of a protocol line.

use crate::error::{Error, Result};

/// The server's limit on the name of a stream or consumer.
const MAX_NAME_BYTES: usize = 255;
/// Keeps a whole protocol line within the server's default `max_control_line` of 4 KiB.
const MAX_SUBJECT_BYTES: usize = 1024;

/// Validates a stream or consumer name, which is a subject token and a directory on the server.
pub(crate) fn validate_name(kind: &'static str, name: &str) -> Result<()> {
    require_valid(
        kind,
        name,
        name.len() <= MAX_NAME_BYTES && is_literal(name) && !name.contains(['/', '\\']),
    )
}

/// Validates a subject to publish to.
pub(crate) fn validate_subject(subject: &str) -> Result<()> {
    require_valid(
        "subject",
        subject,
        subject.len() <= MAX_SUBJECT_BYTES && subject.split('.').all(is_literal),
    )
}

/// Validates a subject that may contain wildcards.
pub(crate) fn validate_filter(filter: &str) -> Result<()> {
    let mut tokens = filter.trim_suffix(".>").split('.');
    let is_valid = filter == ">" || tokens.all(|token| token == "*" || is_literal(token));
    require_valid("filter", filter, filter.len() <= MAX_SUBJECT_BYTES && is_valid)
}

/// Returns `true` if some subject matches both `first` and `second`, which may contain wildcards.
pub(crate) fn filters_overlap(first: &str, second: &str) -> bool {
    let (mut first, mut second) = (first.split('.'), second.split('.'));
    loop {
        match (first.next(), second.next()) {
            (None, None) | (Some(">"), Some(_)) | (Some(_), Some(">")) => return true,
            (Some(left), Some(right)) if left == right || left == "*" || right == "*" => {}
            _ => return false,
        }
    }
}

/// Returns `true` if `filter` matches `subject`, in which `*` and `>` are ordinary tokens.
pub(crate) fn matches_filter(filter: &str, subject: &str) -> bool {
    let mut tokens = subject.split('.');
    let is_prefix = filter.split('.').all(|pattern| {
        tokens.next().is_some_and(|token| pattern == token || matches!(pattern, "*" | ">"))
    });
    is_prefix && (filter.rsplit('.').next() == Some(">") || tokens.next().is_none())
}

fn is_literal(token: &str) -> bool {
    let is_special = |c: char| c.is_whitespace() || c.is_control() || matches!(c, '.' | '*' | '>');
    !token.is_empty() && !token.contains(is_special)
}

pub(crate) fn require_valid(kind: &'static str, text: &str, is_valid: bool) -> Result<()> {
    is_valid.ok_or_else(|| Error::InvalidName { kind, text: text.to_owned() })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_filter_has_wildcards() {
        for (filter, subject, expected) in [
            ("a.*", "a.b", true),
            ("a.>", "a.b.c", true),
            ("a.>", "a", false),
            ("a.*", "a.b.c", false),
            ("a.b", "a.*", false),
        ] {
            assert_eq!(matches_filter(filter, subject), expected, "{filter} and {subject}");
        }
    }

    #[test]
    fn filters_overlap_if_a_subject_matches_both() {
        for (first, second, expected) in [
            ("a.b", "a.b", true),
            ("a.*", "*.b", true),
            ("a.>", "a.b.c", true),
            (">", "a", true),
            ("a.>", "a", false),
            ("a.*", "a.b.c", false),
            ("a.b", "a.c", false),
        ] {
            assert_eq!(
                [filters_overlap(first, second), filters_overlap(second, first)],
                [expected; 2],
                "{first}"
            );
        }
    }

    #[test]
    fn each_kind_of_name_allows_only_its_own_syntax() {
        let long_name = "n".repeat(MAX_SUBJECT_BYTES + 1);
        for (text, as_name, as_subject, as_filter) in [
            ("orders", true, true, true),
            ("bücher-1", true, true, true),
            ("a/b", false, true, true),
            ("a.b", false, true, true),
            ("a.*.c", false, false, true),
            ("a.>", false, false, true),
            (">", false, false, true),
            (">.a", false, false, false),
            ("a*", false, false, false),
            ("a..b", false, false, false),
            ("a b", false, false, false),
            ("a\r\nPING", false, false, false),
            ("", false, false, false),
            (&long_name, false, false, false),
        ] {
            let results =
                [validate_name("name", text), validate_subject(text), validate_filter(text)];
            assert_eq!(
                results.map(|result| result.is_ok()),
                [as_name, as_subject, as_filter],
                "{text:?}"
            );
        }
    }
}
