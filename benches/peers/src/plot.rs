//! The `plot` command: draws charts from the output of `relay --json`.

use std::io;
use std::path::{Path, PathBuf};

use anyhow::Result;
use clap::Args;
use plotters::prelude::*;
use serde_json::Value;

const ONCEWARD_COLOR: RGBColor = RGBColor(0x1f, 0x6f, 0xeb);
const PEER_COLOR: RGBColor = RGBColor(0x8b, 0x94, 0x9e);
const REFERENCE_COLOR: RGBColor = RGBColor(0xd0, 0xd7, 0xde);

#[derive(Args)]
pub struct Options {
    /// The output directory for `throughput.svg` and `latency.svg`
    dir: PathBuf,
}

impl Options {
    pub fn run(&self) -> Result<()> {
        let rows: Vec<Value> = serde_json::Deserializer::from_reader(io::stdin())
            .into_iter()
            .collect::<Result<_, _>>()?;
        draw_chart(
            &self.dir.join("throughput.svg"),
            &rows,
            "tx_per_s",
            "thousand commits a second",
        )?;
        draw_chart(&self.dir.join("latency.svg"), &rows, "p99_us", "p99 latency in ms")
    }
}

/// Draws the field `metric` of `rows`, divided by 1,000, with a panel for each mode and a bar for
/// each system.
fn draw_chart(file: &Path, rows: &[Value], metric: &str, unit: &str) -> Result<()> {
    let modes: Vec<_> = rows.chunk_by(|a, b| a["mode"] == b["mode"]).collect();
    let panel_row_count = modes.len().div_ceil(2).max(1);
    let canvas = SVGBackend::new(file, (840, 200 * panel_row_count as u32)).into_drawing_area();
    canvas.fill(&WHITE)?;
    for (panel, rows) in canvas.split_evenly((panel_row_count, 2)).iter().zip(modes) {
        let value = |row: &Value| row[metric].as_f64().unwrap_or(0.0) / 1e3;
        let text = |row: &Value, field| row[field].as_str().unwrap_or("?").to_owned();
        let max_value = rows.iter().map(value).fold(f64::MIN_POSITIVE, f64::max);
        let mut chart = ChartBuilder::on(panel)
            .caption(format!("{}: {unit}", text(&rows[0], "mode")), ("sans-serif", 17))
            .margin(10)
            .build_cartesian_2d(-0.45 * max_value..1.2 * max_value, rows.len() as f64..0.0)?;
        for (row, top) in rows.iter().zip((0..).map(f64::from)) {
            let is_reference = row["log_only"] == true || row["system"] == "floor";
            let color = if row["system"] == "onceward" {
                ONCEWARD_COLOR
            } else if is_reference {
                REFERENCE_COLOR
            } else {
                PEER_COLOR
            };
            chart.draw_series([Rectangle::new(
                [(0.0, top + 0.1), (value(row), top + 0.9)],
                color.filled(),
            )])?;
            let value_label = format!("{:.*}", if value(row) < 10.0 { 2 } else { 0 }, value(row));
            let labels = [
                (text(row, "system"), -0.42 * max_value),
                (value_label, value(row) + 0.02 * max_value),
            ];
            chart.draw_series(
                labels.map(|(label, x)| Text::new(label, (x, top + 0.25), ("sans-serif", 15))),
            )?;
        }
    }
    Ok(canvas.present()?)
}
