//! `get` and `scan`.

use onceward_admin::error::{ErrorKind, Result};
use onceward_admin::request::json_types::HexBytes;
use onceward_admin::request::key_schema::MemberFormat;
use onceward_admin::request::state as request;
use onceward_admin::store::Store;
use onceward_admin::value::encoding::{DecodedValue, Encoding};
use onceward_admin::value::keys::KeyFormat;
use serde::Serialize;
use serde_json::json;

use super::output::Output;
use super::secrets::SecretArgs;
use super::store::StoreArgs;
use super::table::Column::{self, Left};
use super::table::Row;
use super::table::truncate_text;

#[derive(clap::Args)]
pub(super) struct KeyTypeArgs {
    /// The type of the keys, or of each member of a tuple, such as text,u64 [default: as recorded]
    #[arg(long = "key-type", short = 'k', value_name = "TYPES", value_delimiter = ',')]
    key_formats: Vec<MemberFormat>,
}

impl KeyTypeArgs {
    pub(super) fn load_key_format(&self, store: &mut Store, table: &str) -> Result<KeyFormat> {
        KeyFormat::resolve(
            &self.key_formats,
            store.call(request::GetKeySchema { table: table.into() })?,
        )
    }
}

/// How rows are parsed and printed.
#[derive(clap::Args)]
struct RowArgs {
    #[command(flatten)]
    key_type: KeyTypeArgs,
    /// How values are stored [default: the first that fits]
    #[arg(long, short)]
    encoding: Option<Encoding>,
    #[command(flatten)]
    secrets: SecretArgs,
}

#[derive(Serialize)]
struct TableRow {
    key: Vec<String>,
    key_hex: HexBytes,
    #[serde(flatten)]
    value: DecodedValue,
}

impl RowArgs {
    fn decode_row(
        &self,
        table: &str,
        key_format: &KeyFormat,
        (key, value): (HexBytes, HexBytes),
    ) -> TableRow {
        let value = DecodedValue::from_row(table, &value.0, self.encoding, self.secrets.policy());
        TableRow { key: key_format.format_key(&key.0), key_hex: key, value }
    }

    fn note_redaction(&self, table: &str, out: &mut Output) -> Result<()> {
        if !self.secrets.policy().redacts_table(table) {
            return Ok(());
        }
        out.print_note("Secrets are redacted. Add --show-secrets to print the stored values.")
    }
}

impl Row for TableRow {
    const COLUMNS: &[Column] = &[Left("KEY"), Left("ENCODING"), Left("VALUE")];

    fn to_cells(&self) -> Vec<String> {
        vec![
            self.key.join(" "),
            self.value.encoding.to_string(),
            truncate_text(&self.value.to_string(), 200),
        ]
    }
}

/// Identifies one row.
#[derive(clap::Args)]
pub(super) struct RowAddress {
    #[command(flatten)]
    pub(super) store: StoreArgs,
    /// The table
    pub(super) table: String,
    /// The key, or each member of a tuple
    #[arg(required = true, allow_negative_numbers = true)]
    pub(super) key: Vec<String>,
}

#[derive(clap::Args)]
pub(super) struct Get {
    #[command(flatten)]
    address: RowAddress,
    #[command(flatten)]
    row_args: RowArgs,
}

impl Get {
    pub(super) fn run(self, out: &mut Output) -> Result<()> {
        let Self { address: RowAddress { store, table, key: key_texts }, row_args } = &self;
        let row = store.with_store(|store| {
            let key_format = row_args.key_type.load_key_format(store, table)?;
            let (key, secrets) =
                (HexBytes(key_format.parse_key(key_texts)?), row_args.secrets.policy());
            match store.call(request::Get { table: table.clone(), key: key.clone(), secrets })? {
                Some(value) => Ok(row_args.decode_row(table, &key_format, (key, value))),
                None => {
                    let mut message = format!("{table:?} has no key {:?}", key_texts.join(" "));
                    if !key_format.is_known() {
                        message +=
                            "; no key type is recorded, so keys that are not text need --key-type";
                    }
                    Err(ErrorKind::NotFound.with_message(message))
                }
            }
        })?;
        out.print_result(&row, &row.value.to_string())?;
        row_args.note_redaction(table, out)
    }
}

#[derive(clap::Args)]
pub(super) struct Scan {
    #[command(flatten)]
    store: StoreArgs,
    /// The table. With none, the tables' names are printed
    table: Option<String>,
    /// What the keys begin with: some text, or the first members of a tuple
    #[arg(allow_negative_numbers = true)]
    prefix: Vec<String>,
    /// Print no more than this many rows
    #[arg(long, short = 'n')]
    limit: Option<usize>,
    #[command(flatten)]
    row_args: RowArgs,
}

impl Scan {
    pub(super) fn run(self, out: &mut Output) -> Result<()> {
        let Some(table) = &self.table else {
            let names = self.store.with_store(|store| store.call(request::ListTables))?;
            return names
                .iter()
                .try_for_each(|name| out.print_result(&json!({ "table": name }), name));
        };
        let (row_args, secrets) = (&self.row_args, self.row_args.secrets.policy());
        self.store.with_store(|store| {
            let key_format = row_args.key_type.load_key_format(store, table)?;
            let prefix = HexBytes(key_format.parse_prefix(&self.prefix)?);
            let make_request = |after| request::Scan {
                table: table.clone(),
                prefix: prefix.clone(),
                after,
                secrets,
            };
            let rows = store.paginate(make_request).take(self.limit.unwrap_or(usize::MAX));
            out.print_rows(rows.map(|row| Ok(row_args.decode_row(table, &key_format, row?))))
        })?;
        row_args.note_redaction(table, out)
    }
}
