//! Query strings. All of a page's state is in its URL, and every link is relative, so the dashboard
//! need not know the path that it is mounted under.

use std::fmt::Display;
use std::str::FromStr;

use onceward_admin::error::{ErrorKind, Result};
use serde::de::DeserializeOwned;
use serde::de::value::{Error as ValueError, StrDeserializer};

/// The parameters of a URL or of a form.
#[derive(Clone, Default)]
pub(crate) struct Query(Vec<(String, String)>);

impl Query {
    pub(crate) fn decode(encoded: &[u8]) -> Self {
        Self(form_urlencoded::parse(encoded).into_owned().collect())
    }

    /// Returns a query with one parameter.
    pub(crate) fn of(name: &str, value: impl Display) -> Self {
        Self::default().with(name, value)
    }

    /// Omits empty values, which a form sends for its blank fields.
    pub(crate) fn get_all<'a>(&'a self, name: &str) -> impl Iterator<Item = &'a str> {
        self.0.iter().filter(move |it| it.0 == name && !it.1.is_empty()).map(|it| it.1.as_str())
    }

    pub(crate) fn get(&self, name: &str) -> Option<&str> {
        self.get_all(name).next()
    }

    /// Fails if a parameter is empty, or is not in one of `name_lists`.
    pub(crate) fn check_parameters(&self, name_lists: &[&[&str]]) -> Result<()> {
        self.0.iter().try_for_each(|(name, value)| {
            let message = if !name_lists.iter().any(|names| names.contains(&name.as_str())) {
                let expected = name_lists.concat().join(", ");
                format!("the parameter {name:?} is unknown; expected one of {expected}")
            } else if value.is_empty() {
                format!("the parameter {name:?} is empty")
            } else {
                return Ok(());
            };
            Err(ErrorKind::Invalid.with_message(message))
        })
    }

    /// Converts the parameter `name`, if it is present.
    pub(crate) fn convert<T, E: Display>(
        &self,
        name: &str,
        convert: impl FnOnce(&str) -> Result<T, E>,
    ) -> Result<Option<T>> {
        let make_error =
            |text| ErrorKind::Invalid.with_context(format!("{text:?} is not a valid {name}"));
        self.get(name).map(|text| convert(text).map_err(make_error(text))).transpose()
    }

    pub(crate) fn parse<T: FromStr<Err: Display>>(&self, name: &str) -> Result<Option<T>> {
        self.convert(name, str::parse)
    }

    /// Parses the name of an enum's variant.
    pub(crate) fn parse_variant<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>> {
        self.convert(name, |text| T::deserialize(StrDeserializer::<ValueError>::new(text)))
    }

    pub(crate) fn require<T: FromStr<Err: Display>>(&self, name: &str) -> Result<T> {
        require_parameter(name, self.parse(name)?)
    }

    pub(crate) fn require_variant<T: DeserializeOwned>(&self, name: &str) -> Result<T> {
        require_parameter(name, self.parse_variant(name)?)
    }

    /// Returns a copy in which `name` has only `value`.
    pub(crate) fn with(&self, name: &str, value: impl Display) -> Self {
        self.without(&[name]).with_another(name, value)
    }

    /// Returns a copy in which `name` has `value` too.
    pub(crate) fn with_another(&self, name: &str, value: impl Display) -> Self {
        Self(self.0.iter().cloned().chain([(name.to_owned(), value.to_string())]).collect())
    }

    pub(crate) fn without(&self, names: &[&str]) -> Self {
        Self(self.0.iter().filter(|it| !names.contains(&it.0.as_str())).cloned().collect())
    }

    pub(crate) fn without_value(&self, name: &str, value: &str) -> Self {
        Self(self.0.iter().filter(|it| (&*it.0, &*it.1) != (name, value)).cloned().collect())
    }

    /// Returns a copy with only the parameters `names`.
    pub(crate) fn select(&self, names: &[&str]) -> Self {
        Self(self.0.iter().filter(|it| names.contains(&it.0.as_str())).cloned().collect())
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &(String, String)> {
        self.0.iter().filter(|(_, value)| !value.is_empty())
    }

    /// Returns the relative URL of `page` with these parameters.
    pub(crate) fn to_url(&self, page: &'static str) -> String {
        match form_urlencoded::Serializer::new(String::new()).extend_pairs(self.iter()).finish() {
            encoded if encoded.is_empty() => page.to_owned(),
            encoded => format!("{page}?{encoded}"),
        }
    }
}

fn require_parameter<T>(name: &str, value: Option<T>) -> Result<T> {
    value.ok_or_else(|| {
        ErrorKind::Invalid.with_message(format!("the parameter {name:?} is missing"))
    })
}
