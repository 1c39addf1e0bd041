//! Parsing the header block of a message that was fetched by sequence number.

use async_nats::{HeaderMap, HeaderName};

/// Parses `block` as the client parses a delivery, or returns `None` if the client would not
/// deliver it. The client's parser for fetched messages differs: it keeps only the last value of a
/// name.
pub(crate) fn parse_header_block(block: &[u8]) -> Option<HeaderMap> {
    let mut lines = str::from_utf8(block).ok()?.lines().peekable();
    if let Some(version_line) = lines.next() {
        let status = version_line.strip_prefix("NATS/1.0")?.trim().split(' ').next();
        // The client treats any other status as a control message from the server.
        if !matches!(status, Some("" | "200")) {
            return None;
        }
    }
    let mut headers = HeaderMap::new();
    while let Some(line) = lines.find(|line| !line.is_empty()) {
        let (name, value) = line.split_once(':')?;
        let mut value = value.trim_start().to_owned();
        while let Some(continuation) = lines.next_if(|line| line.starts_with(char::is_whitespace)) {
            value.push_str(continuation);
        }
        headers.append(name.parse::<HeaderName>().ok()?, value.trim_end());
    }
    Some(headers)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn folded_values_are_joined_and_control_statuses_are_rejected() {
        for version_line in ["NATS/1.0", "NATS/1.0 200 OK"] {
            let block = format!("{version_line}\r\nTag: a\r\n b\r\nTag: c\r\n\r\n");
            let headers = parse_header_block(block.as_bytes()).unwrap();
            assert_eq!(
                Vec::from_iter(headers.get_all("Tag").map(|value| value.as_str())),
                ["a b", "c"]
            );
        }
        for block in ["NATS/1.0 100\r\n\r\n", "NATS/1.1\r\n\r\n", "NATS/1.0\r\nTag\r\n\r\n"] {
            assert!(parse_header_block(block.as_bytes()).is_none(), "{block:?}");
        }
    }
}
