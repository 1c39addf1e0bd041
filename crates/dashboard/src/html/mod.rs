//! The markup that pages share. `maud` escapes every interpolated value, and no page bypasses that.

pub(crate) mod assets;
pub(crate) mod chart;
pub(crate) mod forms;
pub(crate) mod layout;
pub(crate) mod text;
pub(crate) mod widgets;
