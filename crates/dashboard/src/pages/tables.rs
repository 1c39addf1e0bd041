//! The list of tables, and a table's rows.

use maud::html;
use onceward::is_internal_name;
use onceward_admin::error::Result;
use onceward_admin::request::json_types::HexBytes;
use onceward_admin::request::secrets::SecretPolicy;
use onceward_admin::request::state::{GetKeySchema, ListTables, Scan};
use onceward_admin::store::Store;
use onceward_admin::value::keys::KeyFormat;

use crate::context::{Context, Page};
use crate::html::forms::{render_checkbox, render_filter_form, render_input, render_link_button};
use crate::html::text::{render_excerpt, render_preview};
use crate::html::widgets::Column::Text;
use crate::html::widgets::{
    PAGE_SIZE, render_empty_state, render_heading, render_link, render_pager, render_table,
};
use crate::query::Query;

pub(super) fn list_tables(context: &Context<'_>) -> Result<Page> {
    let (query, mut store) = (&context.query, context.connect()?);
    let (mut names, offset): (_, usize) =
        (store.call(ListTables)?, query.parse("after")?.unwrap_or(0));
    let name_part = query.get("name").unwrap_or_default();
    names.retain(|name| {
        name.contains(name_part) && (query.get("internal").is_some() || !is_internal_name(name))
    });
    names.sort();
    let render_row = |name: &String| {
        let key_type = store.call(GetKeySchema { table: name.clone() })?.map(|schema| schema.name);
        let key_type = html! { code { (render_excerpt(key_type.as_deref().unwrap_or("bytes"))) } };
        Ok([render_link(&Query::of("table", name).to_url("table"), name), key_type])
    };
    let rows: Vec<_> =
        names.iter().skip(offset).take(PAGE_SIZE).map(render_row).collect::<Result<_>>()?;
    let body = html! {
        (render_heading("Tables", html! {}))
        (render_filter_form("tables", html! {
            (render_input(query, "name", "Name contains"))
            (render_checkbox(query, "internal", "Include internal tables"))
        }))
        @if rows.is_empty() {
            (render_empty_state("No tables match", html! { "A table is listed once it has a row. " a href="tables" { "Clear the filters" } " to see all." }))
        }
        (render_table([Text("Table"), Text("Key type")], rows))
        (render_pager("tables", query, offset.checked_add(PAGE_SIZE).filter(|&next| next < names.len())))
    };
    Ok(Page::new("Tables", body))
}

pub(super) fn load_key_format(store: &mut Store, table: &str) -> Result<KeyFormat> {
    KeyFormat::resolve(&[], store.call(GetKeySchema { table: table.to_owned() })?)
}

/// Returns the name and the label of the field for each member of a key.
pub(super) fn list_key_fields(format: &KeyFormat) -> impl Iterator<Item = (String, String)> {
    (1..)
        .zip(format.list_member_formats())
        .map(|(number, format)| (format!("key{number}"), format!("Key part {number} ({format})")))
}

/// Returns the members of a key that `query` has, up to the last one that is not blank.
pub(super) fn read_key_fields(format: &KeyFormat, query: &Query) -> Vec<String> {
    let mut members: Vec<_> = list_key_fields(format)
        .map(|(name, _)| query.get(&name).unwrap_or_default().to_owned())
        .collect();
    while members.pop_if(|member| member.is_empty()).is_some() {}
    members
}

/// Returns the parameters that select one row. The key is in hexadecimal, so that it can be any bytes.
pub(super) fn make_row_query(table: &str, key: &HexBytes) -> Query {
    Query::of("table", table).with("key", hex::encode(&key.0))
}

pub(super) fn list_rows(context: &Context<'_>) -> Result<Page> {
    let (query, mut store) = (&context.query, context.connect()?);
    let table: String = query.require("table")?;
    let format = load_key_format(&mut store, &table)?;
    let prefix = HexBytes(format.parse_prefix(&read_key_fields(&format, query))?);
    let (after, secrets) =
        (query.convert("after", |text| hex::decode(text).map(HexBytes))?, SecretPolicy::Redact);
    let page = store.call(Scan { table: table.clone(), prefix, after, secrets })?;
    let (rows, next) = page.truncate(PAGE_SIZE, |(key, _)| key.clone());
    let table_query = Query::of("table", &table);
    let buttons = html! {
        @if context.can_change() && !is_internal_name(&table) { (render_link_button(&table_query.with("new", "on").to_url("put-row"), "Add a row…")) }
    };
    let body = html! {
        (render_heading(&table, buttons))
        (render_filter_form("table", html! {
            input type="hidden" name="table" value=(table);
            @for (name, label) in list_key_fields(&format) { (render_input(query, &name, &label)) }
        }))
        @if secrets.redacts_table(&table) { p.notice { "The secrets in this table are redacted." } }
        @if rows.is_empty() {
            (render_empty_state("No key starts with that", render_link(&table_query.to_url("table"), "Show all rows")))
        }
        (render_table([Text("Key"), Text("Value")], rows.iter().map(|(key, value)| {
            let text = format.format_key(&key.0).join(" · ");
            let link = html! { a href=(make_row_query(&table, key).to_url("row")) { @if text.is_empty() { "(empty)" } (render_excerpt(&text)) } };
            [link, render_preview(&value.0)]
        })))
        (render_pager("table", query, next.map(|key| hex::encode(key.0))))
    };
    Ok(Page::new(table, body))
}
