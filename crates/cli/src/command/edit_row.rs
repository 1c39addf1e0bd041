//! `put` and `delete`.

use onceward_admin::error::{ErrorKind, Result};
use onceward_admin::request::json_types::HexBytes;
use onceward_admin::request::secrets::SecretPolicy;
use onceward_admin::request::state::{Get, SetRow, check_table_is_editable};
use onceward_admin::store::Store;
use onceward_admin::value::encoding::{DecodedValue, Encoding};
use serde_json::json;

use super::output::Output;
use super::state::{KeyTypeArgs, RowAddress};
use super::table::truncate_text;
use super::terminal::confirm;

#[derive(clap::Args)]
pub(super) struct RowTarget {
    #[command(flatten)]
    address: RowAddress,
    #[command(flatten)]
    key_type: KeyTypeArgs,
    /// Do not ask for confirmation
    #[arg(long, short)]
    yes: bool,
}

#[derive(clap::Args)]
pub(super) struct Put {
    #[command(flatten)]
    row: RowTarget,
    /// JSON, or with the encoding text or hex, the text or the digits
    #[arg(long, allow_hyphen_values = true)]
    value: String,
    /// How to store the value [default: as this row, or the table's first, is stored]
    #[arg(long, short)]
    encoding: Option<Encoding>,
}

impl Put {
    pub(super) fn run(self, out: &mut Output) -> Result<()> {
        self.row.address.store.with_store(|store| {
            let mut request = self.row.read_row(store)?;
            let encoding = self.encoding.map_or_else(|| detect_encoding(store, &request), Ok)?;
            let value = encoding.encode_text(&self.value)?;
            let new = format!("{} as {encoding}", preview_value(&value, Some(encoding)));
            let question = match &request.expected {
                Some(old) => format!("replace {} with {new}", preview_value(&old.0, self.encoding)),
                None => format!("insert {new}"),
            };
            request.value = Some(HexBytes(value));
            self.row.confirm_and_write(store, request, (&question, "stored"), out)
        })
    }
}

/// The store records no codec, and a value in another encoding would fail in the service.
fn detect_encoding(store: &mut Store, request: &SetRow) -> Result<Encoding> {
    let table = &request.table;
    let sample = request
        .expected
        .clone()
        .map_or_else(|| store.read_first_value(table), |it| Ok(Some(it)))?;
    let sample = sample.ok_or_else(|| {
        ErrorKind::NotFound
            .with_message(format!("there is no table {table:?}; give --encoding to create it"))
    })?;
    if Encoding::is_ambiguous(&sample.0) {
        let [msgpack, text] =
            [Encoding::Msgpack, Encoding::Text].map(|it| preview_value(&sample.0, Some(it)));
        return Err(ErrorKind::Invalid.with_message(format!(
            "the encoding of {table:?} is ambiguous: a value is {msgpack} as msgpack, and {text} as text or json; give --encoding"
        )));
    }
    Encoding::detect_lossless(&sample.0).ok_or_else(|| {
        let message =
            format!("the values of {table:?} have types that JSON does not keep; give --encoding");
        ErrorKind::Invalid.with_message(message)
    })
}

fn preview_value(value: &[u8], encoding: Option<Encoding>) -> String {
    truncate_text(&DecodedValue::new(value, encoding).to_string(), 200)
}

impl RowTarget {
    pub(super) fn delete_row(&self, out: &mut Output) -> Result<()> {
        self.address.store.with_store(|store| {
            let request = self.read_row(store)?;
            let Some(old) = &request.expected else {
                let message =
                    format!("{:?} has no key {:?}", self.address.table, self.address.key.join(" "));
                return Err(ErrorKind::NotFound.with_message(message));
            };
            let question = format!("delete {}", preview_value(&old.0, None));
            self.confirm_and_write(store, request, (&question, "deleted"), out)
        })
    }

    /// Returns a request that deletes the row if it still has its current value.
    fn read_row(&self, store: &mut Store) -> Result<SetRow> {
        let table = self.address.table.clone();
        check_table_is_editable(&table)?;
        let key =
            HexBytes(self.key_type.load_key_format(store, &table)?.parse_key(&self.address.key)?);
        let expected = store.call(Get {
            table: table.clone(),
            key: key.clone(),
            secrets: SecretPolicy::Redact,
        })?;
        Ok(SetRow { table, key, expected, value: None })
    }

    fn confirm_and_write(
        &self,
        store: &mut Store,
        request: SetRow,
        (question, result): (&str, &str),
        out: &mut Output,
    ) -> Result<()> {
        let (table, key) = (&self.address.table, self.address.key.join(" "));
        if !self.yes {
            confirm(&format!("Really {question} at {key:?} in {table:?}?"), "Add --yes to do it")?;
        }
        store.call(request)?;
        let json = json!({ "table": table, "key": self.address.key, "result": result });
        out.print_result(&json, &format!("{result} {key} in {table}"))
    }
}
