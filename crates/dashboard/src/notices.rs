//! The results of recent changes. A redirect carries only a notice's id, so that no link can make a
//! page report a change that did not happen.

use std::collections::VecDeque;

use parking_lot::Mutex;

use crate::access::generate_token;

const MAX_NOTICE_COUNT: usize = 64;

#[derive(Clone)]
pub(crate) struct Notice {
    pub(crate) lines: Vec<String>,
    pub(crate) is_warning: bool,
}

impl From<String> for Notice {
    fn from(text: String) -> Self {
        Self { lines: vec![text], is_warning: false }
    }
}

#[derive(Default)]
pub(crate) struct Notices(Mutex<VecDeque<(String, Notice)>>);

impl Notices {
    /// Returns the notice's id.
    pub(crate) fn add_notice(&self, notice: Notice) -> String {
        let (id, mut notices) = (generate_token().unwrap_or_default(), self.0.lock());
        notices.push_front((id.clone(), notice));
        notices.truncate(MAX_NOTICE_COUNT);
        id
    }

    pub(crate) fn find_notice(&self, id: &str) -> Option<Notice> {
        self.0.lock().iter().find(|(other, _)| other == id).map(|(_, notice)| notice.clone())
    }
}
