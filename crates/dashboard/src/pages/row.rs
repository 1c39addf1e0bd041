//! One row of a table, and replacing, adding or deleting one.

use maud::html;
use onceward::is_internal_name;
use onceward_admin::error::{ErrorKind, Result};
use onceward_admin::request::json_types::HexBytes;
use onceward_admin::request::secrets::SecretPolicy;
use onceward_admin::request::state::{Get, SetRow, check_table_is_editable};
use onceward_admin::store::Store;
use onceward_admin::text::{escape_json, escape_text};
use onceward_admin::value::encoding::{DecodedValue, Encoding};
use xxhash_rust::xxh3::xxh3_128;

use super::message::render_encoding_links;
use super::tables::{list_key_fields, load_key_format, make_row_query, read_key_fields};
use crate::context::{Context, Page, Redirect};
use crate::html::forms::{Confirmation, render_input, render_link_button};
use crate::html::text::{MAX_DISPLAY_BYTES, render_value};
use crate::html::widgets::{render_heading, render_link};
use crate::query::Query;

/// The hash of the value that a confirmation showed. The change fails if the row has another.
pub(super) const VERSION: &str = "version";

struct Row {
    table: String,
    key: HexBytes,
    key_text: String,
    value: HexBytes,
}

impl Row {
    fn load(store: &mut Store, query: &Query) -> Result<Self> {
        let table: String = query.require("table")?;
        let key = HexBytes(query.convert("key", |text| hex::decode(text))?.unwrap_or_default());
        let key_text = load_key_format(store, &table)?.format_key(&key.0).join(" · ");
        let value = store.call(Get {
            table: table.clone(),
            key: key.clone(),
            secrets: SecretPolicy::Redact,
        })?;
        let value = value.ok_or_else(|| {
            ErrorKind::NotFound.with_message(format!("{table:?} has no key {key_text:?}"))
        })?;
        Ok(Self { table, key, key_text, value })
    }

    fn make_url(&self, page: &'static str) -> String {
        make_row_query(&self.table, &self.key).to_url(page)
    }

    fn make_post_url(&self, page: &'static str) -> String {
        make_row_query(&self.table, &self.key).with(VERSION, xxh3_128(&self.value.0)).to_url(page)
    }

    fn into_request(self, query: &Query, value: Option<HexBytes>) -> Result<SetRow> {
        if query.require::<u128>(VERSION)? != xxh3_128(&self.value.0) {
            return Err(ErrorKind::Refused.with_message("the row has changed since it was shown"));
        }
        Ok(SetRow { table: self.table, key: self.key, expected: Some(self.value), value })
    }
}

pub(super) fn show_row(context: &Context<'_>) -> Result<Page> {
    let row = Row::load(&mut context.connect()?, &context.query)?;
    let buttons = html! {
        @if context.can_change() && !is_internal_name(&row.table) {
            @if row.value.0.len() <= MAX_DISPLAY_BYTES { (render_link_button(&row.make_url("put-row"), "Edit…")) }
            (render_link_button(&row.make_url("delete-row"), "Delete…"))
        }
    };
    let body = html! {
        (render_heading(&row.key_text, buttons))
        p { "A row of " (render_link(&Query::of("table", &row.table).to_url("table"), &row.table)) }
        h2 { "Value" (render_encoding_links(&context.query, "row")) }
        (render_value(&row.value.0, context.query.parse_variant("encoding")?))
    };
    Ok(Page::new(row.key_text, body))
}

/// Returns an encoding in which `value` survives a text area, which changes line breaks and hides
/// control characters. Returns `None` if the encoding is ambiguous.
fn choose_encoding(value: &[u8]) -> Option<Encoding> {
    let is_plain_text = !value.starts_with(b"\n")
        && String::from_utf8_lossy(value).split(['\n', '\t']).all(|it| escape_text(it) == it);
    let encoding =
        Encoding::detect_lossless(value).filter(|&it| it != Encoding::Text || is_plain_text);
    (!Encoding::is_ambiguous(value)).then(|| encoding.unwrap_or(Encoding::Hex))
}

/// In JSON, escaping control characters and direction marks changes no value.
fn format_editable_value(value: &[u8], encoding: Encoding) -> String {
    let text = DecodedValue::new(value, Some(encoding)).to_indented_string();
    if encoding.is_string() {
        text
    } else {
        Vec::from_iter(text.lines().map(escape_json)).join("\n")
    }
}

pub(super) fn confirm_put(context: &Context<'_>) -> Result<Page> {
    let (query, mut store) = (&context.query, context.connect()?);
    let table: String = query.require("table")?;
    check_table_is_editable(&table)?;
    let row = query.get("new").is_none().then(|| Row::load(&mut store, query)).transpose()?;
    let sample = row
        .as_ref()
        .map_or_else(|| store.read_first_value(&table), |row| Ok(Some(row.value.clone())))?;
    let encoding =
        sample.as_ref().map_or(Some(Encoding::Msgpack), |value| choose_encoding(&value.0));
    let details = html! {
        p { "The service is not told, and nothing checks that it can decode the value." }
        @if let (None, Some(sample)) = (encoding, &sample) {
            p.notice { "The encoding is ambiguous, so choose the one that the service uses. A stored value has both of these forms:" }
            @for candidate in [Encoding::Msgpack, Encoding::Text] { (render_value(&sample.0, Some(candidate))) }
        }
        @if row.is_none() {
            @for (name, label) in list_key_fields(&load_key_format(&mut store, &table)?) { (render_input(query, &name, &label)) }
        }
        label { "Value"
            textarea name="value" rows="12" spellcheck="false" {
                @if let (Some(row), Some(encoding)) = (&row, encoding) { (format_editable_value(&row.value.0, encoding)) }
            }
        }
        label { "Store as"
            select name="encoding" required {
                @if encoding.is_none() { option value="" selected { "Choose an encoding" } }
                @for choice in [Encoding::Msgpack, Encoding::Json, Encoding::Text, Encoding::Hex] {
                    option selected[Some(choice) == encoding] { (choice) }
                }
            }
        }
    };
    let (question, post_url, cancel_url) = match &row {
        Some(row) => (
            format!("Replace {} in {table}?", row.key_text),
            row.make_post_url("put-row"),
            row.make_url("row"),
        ),
        None => (
            format!("Add a row to {table}?"),
            query.to_url("put-row"),
            Query::of("table", &table).to_url("table"),
        ),
    };
    Ok(Confirmation {
        question: &question,
        details,
        button_label: "Store the row",
        is_destructive: false,
        post_url,
        cancel_url,
    }
    .into())
}

pub(super) fn put_row(context: &Context<'_>) -> Result<Redirect> {
    let (Context { query, form, .. }, mut store) = (context, context.connect()?);
    let text = form.get("value").unwrap_or_default().replace("\r\n", "\n");
    let value = Some(HexBytes(form.require_variant::<Encoding>("encoding")?.encode_text(&text)?));
    let request = if query.get("new").is_some() {
        let table: String = query.require("table")?;
        let format = load_key_format(&mut store, &table)?;
        let key = HexBytes(format.parse_key(&read_key_fields(&format, form))?);
        SetRow { table, key, expected: None, value }
    } else {
        Row::load(&mut store, query)?.into_request(query, value)?
    };
    let row_query = make_row_query(&request.table, &request.key);
    store.call(request)?;
    Ok(Redirect { page: "row", query: row_query, notice: "Stored the row.".to_owned().into() })
}

pub(super) fn confirm_deletion(context: &Context<'_>) -> Result<Page> {
    let row = Row::load(&mut context.connect()?, &context.query)?;
    let confirmation = Confirmation {
        question: &format!("Delete {} from {}?", row.key_text, row.table),
        details: html! { p { "This cannot be undone." } (render_value(&row.value.0, None)) },
        button_label: "Delete the row",
        is_destructive: true,
        post_url: row.make_post_url("delete-row"),
        cancel_url: row.make_url("row"),
    };
    Ok(confirmation.into())
}

pub(super) fn delete_row(context: &Context<'_>) -> Result<Redirect> {
    let (query, mut store) = (&context.query, context.connect()?);
    let row = Row::load(&mut store, query)?;
    let (table, notice) =
        (row.table.clone(), format!("Deleted {} from {}.", row.key_text, row.table).into());
    store.call(row.into_request(query, None)?)?;
    // A table exists only while it has a row.
    Ok(match store.read_first_value(&table)? {
        Some(_) => Redirect { page: "table", query: Query::of("table", table), notice },
        None => Redirect { page: "tables", query: Query::default(), notice },
    })
}
