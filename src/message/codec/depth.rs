//! The nesting limit of the serde codecs. A stack overflow aborts the process, so both
//! serialization and deserialization count every level that they enter.

const MAX_DEPTH: u8 = 128;

/// How deeply the current value is nested.
#[derive(Clone, Copy, Default)]
pub(super) struct Depth {
    /// Enclosing arrays, maps and enum variants with data.
    container_count: u8,
    /// Options and newtypes since the innermost container. They occupy no bytes, so a recursive
    /// type such as `struct Node(Option<Box<Node>>)` can enter them without consuming input.
    wrapper_count: u8,
}

#[derive(Debug, thiserror::Error)]
#[error("depth limit exceeded: the value is nested more than {MAX_DEPTH} levels deep")]
pub(super) struct DepthExceeded;

impl Depth {
    #[inline]
    pub(super) fn enter_container(self) -> Result<Self, DepthExceeded> {
        Ok(Self { container_count: increment_count(self.container_count)?, wrapper_count: 0 })
    }

    #[inline]
    pub(super) fn enter_wrapper(self) -> Result<Self, DepthExceeded> {
        Ok(Self { wrapper_count: increment_count(self.wrapper_count)?, ..self })
    }
}

#[inline]
fn increment_count(count: u8) -> Result<u8, DepthExceeded> {
    if count < MAX_DEPTH { Ok(count + 1) } else { Err(DepthExceeded) }
}
