//! Removing from an error the parts that differ between messages that failed alike.

/// A word with this many digits is a number or an id. A shorter one may be a status code.
const MIN_DIGIT_COUNT: usize = 4;

/// Replaces `id` with `{id}` where it is not part of a longer word, and each word of many digits
/// with `#`.
pub(super) fn generalize_error(error: &str, id: &str) -> String {
    let is_in_word = |character: char| character.is_alphanumeric() || character == '-';
    let (mut pattern, mut remaining) = (String::with_capacity(error.len()), error);
    while let Some(first) = remaining.chars().next() {
        let word_len = remaining.find(|it| !is_in_word(it)).unwrap_or(remaining.len());
        let (token, suffix) = remaining.split_at(word_len.max(first.len_utf8()));
        let digit_count = token.bytes().filter(u8::is_ascii_digit).count();
        let (replacement, suffix) = match remaining.strip_prefix(id) {
            Some(suffix) if !id.is_empty() && !suffix.starts_with(is_in_word) => ("{id}", suffix),
            _ if digit_count >= MIN_DIGIT_COUNT => ("#", suffix),
            _ => (token, suffix),
        };
        pattern.push_str(replacement);
        remaining = suffix;
    }
    pattern
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ids_and_long_numbers_are_replaced_and_status_codes_are_kept() {
        for (error, id, expected) in [
            ("no order a/7, or a/70", "a/7", "no order {id}, or a/70"),
            ("a bad day", "a", "{id} bad day"),
            ("HTTP 503 after 30012 ms…", "m", "HTTP 503 after # ms…"),
            ("user 0b9e6a1c-77aa-4f00-8c1d-2f6e1b7a9d3e é", "m", "user # é"),
        ] {
            assert_eq!(generalize_error(error, id), expected);
        }
    }
}
