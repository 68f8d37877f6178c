//! The report's HTML. Every text that comes from a model or a path goes through [`escaped`].

use std::ops::Range;

use qat_base::numbers::{bytes, counted, loss_name, percent};
use qat_calibration::QuantizerError;
use qat_passes::quantizers::Origin;
use qat_store::History;

use crate::chart::Chart;
use crate::contents::{Contents, QuantizerRow, Report};
use crate::scorecard::ScoreTable;
use crate::tradeoff::{LayerRow, SizeAndError};

const COSTS_SHOWN: usize = 10;
/// Stands in a cell that has no value.
const NO_VALUE: &str = "–";

/// Returns the whole page.
pub fn render(report: &Report, contents: &Contents) -> String {
    let sections = [
        scores(report),
        error_against_size(report, contents),
        costs(contents),
        match &contents.history {
            Some(history) => curves(history, contents.includes_distillation),
            None => "<h2>Training</h2>\n<p>These artifacts have not been trained.</p>".into(),
        },
        quantizers(contents),
    ];
    format!(
        "<!DOCTYPE html>\n<html lang=\"en\">\n<head>\n<meta charset=\"utf-8\">\n\
         <meta name=\"viewport\" content=\"width=device-width, initial-scale=1\">\n\
         <meta http-equiv=\"Content-Security-Policy\" \
         content=\"default-src 'none'; style-src 'unsafe-inline'\">\n\
         <title>qat report: {title}</title>\n<style>\n{style}</style>\n</head>\n\
         <body>\n<h1>qat report: {title}</h1>\n{body}\n</body>\n</html>\n",
        title = escaped(&report.title),
        style = include_str!("style.css"),
        body = sections.join("\n"),
    )
}

/// Returns text that HTML shows as it is.
fn escaped(text: &str) -> String {
    text.replace('&', "&amp;")
        .replace('<', "&lt;")
        .replace('>', "&gt;")
        .replace('"', "&quot;")
        .replace('\'', "&#39;")
}

fn code(text: &str) -> String {
    format!("<code>{}</code>", escaped(text))
}

fn decibels(error: &QuantizerError) -> String {
    error
        .decibels()
        .map_or("exact".into(), |decibels| format!("{decibels:.1}"))
}

/// Returns a table of cells that are HTML already. The columns in `numbers` align right.
fn table(
    headings: &[&str],
    numbers: Range<usize>,
    rows: impl Iterator<Item = Vec<String>>,
) -> String {
    let line = |tag: &str, cells: Vec<String>| {
        let mut html = String::from("<tr>");
        for (column, cell) in cells.iter().enumerate() {
            let class = if numbers.contains(&column) {
                " class=\"number\""
            } else {
                ""
            };
            html += &format!("<{tag}{class}>{cell}</{tag}>");
        }
        html + "</tr>\n"
    };
    let head = line("th", headings.iter().map(|text| escaped(text)).collect());
    let body: String = rows.map(|cells| line("td", cells)).collect();
    format!("<div class=\"table\"><table>\n{head}{body}</table></div>")
}

/// Returns the section with the scores.
fn scores(report: &Report) -> String {
    let mut html = String::from("<h2>Scores</h2>\n");
    let card = match &report.outcome {
        Ok(outcome) => outcome.scorecard(),
        Err(reason) => return html + &format!("<p>There are none: {}</p>", escaped(reason)),
    };
    for (position, own) in card.tables.iter().enumerate() {
        html += &format!("<h3>{}</h3>\n", escaped(&own.title));
        html += &if position == 0 {
            tiles(own)
        } else {
            let headings: Vec<&str> = own.headings.iter().map(String::as_str).collect();
            let escaped_row = |row: &Vec<String>| row.iter().map(|cell| escaped(cell)).collect();
            table(
                &headings,
                1..headings.len(),
                own.rows.iter().map(escaped_row),
            )
        };
    }
    if report.keeps_start {
        html += "<p>Training found nothing better, so the result is the quantized model.</p>\n";
    }
    for remark in &card.remarks {
        html += &format!("<p>{}</p>\n", escaped(remark));
    }
    html
}

/// Shows each row of a table as a tile: its name, its value in large type, and the rest below.
fn tiles(scores: &ScoreTable) -> String {
    let tile = |row: &Vec<String>| {
        let lines = row
            .iter()
            .map(|cell| format!("<div>{}</div>", escaped(cell)));
        format!("<div class=\"tile\">{}</div>", String::from_iter(lines))
    };
    let tiles = String::from_iter(scores.rows.iter().map(tile));
    format!("<div class=\"tiles\">{tiles}</div>\n")
}

/// Turns a metric's name, such as `balanced-accuracy`, into a heading.
fn metric_title(name: &str) -> String {
    let mut title = escaped(
        &name
            .replace('-', " ")
            .replace("auc", "AUC")
            .replace("agreement", "agreement with float"),
    );
    if let Some(initial) = title.get_mut(..1) {
        initial.make_ascii_uppercase();
    }
    title
}

/// Returns the section with the curves of the run.
fn curves(
    History {
        losses,
        scores,
        metric,
    }: &History,
    includes_distillation: bool,
) -> String {
    let eval_losses: Vec<_> = scores.iter().map(|&(step, loss, _)| (step, loss)).collect();
    let is_share = !["perplexity", "kl-divergence"].contains(&metric.as_str());
    let factor = if is_share { 100.0 } else { 1.0 };
    let values: Vec<_> = scores
        .iter()
        .filter_map(|&(step, _, value)| Some((step, factor * value?)))
        .collect();
    let caption = format!(
        "{} on the eval data{}",
        metric_title(metric),
        if is_share { ", in %" } else { "" }
    );
    let loss = loss_name(includes_distillation);
    let charts = [
        Chart::over_steps(&format!("Training {loss}"), losses).render(),
        Chart::over_steps(
            &metric_title(&format!("{loss} on the eval data")),
            &eval_losses,
        )
        .render(),
        Chart::over_steps(&caption, &values).render(),
    ];
    let note = if scores.is_empty() {
        "<p>The run had no eval data; <code>--eval-data</code> adds its loss and accuracy.</p>\n"
    } else {
        ""
    };
    format!(
        "<h2>Training</h2>\n{note}<div class=\"charts\">{}</div>",
        charts.concat()
    )
}

/// Returns the section that plots the error against the size, if any weight could have another
/// type.
fn error_against_size(report: &Report, contents: &Contents) -> String {
    let tradeoff = &contents.tradeoff;
    let [_, .., (greatest_size, _)] = tradeoff.frontier[..] else {
        return String::new();
    };
    let (unit_bytes, unit) = if greatest_size < 1_000_000 {
        (1e3, "kB")
    } else {
        (1e6, "MB")
    };
    let point = |&(size, error): &SizeAndError| (size as f64 / unit_bytes, 100.0 * error);
    let mut marks = vec![(point(&tradeoff.present), "these types, estimated")];
    if let Ok(outcome) = &report.outcome {
        let models = [
            (Some(outcome.quantized), "quantized, measured"),
            (
                outcome.trained.filter(|_| !report.keeps_start),
                "trained, measured",
            ),
        ];
        for (model, label) in models {
            let error = model.and_then(|model| model.evaluation.error);
            marks.extend(error.map(|error| (point(&(report.bytes, error)), label)));
        }
    }
    let chart = Chart {
        title: "Error against the float model, in %",
        x_label: &format!("size in {unit}"),
        line: tradeoff.frontier.iter().map(point).collect(),
        marks,
        x_includes: &[],
        y_includes: &[0.0],
    };
    format!(
        "<h2>Error against size</h2>\n<p>The line starts with every weight at its narrowest type. \
         Each step widens the layer that then gains most for its bytes, and the activations keep \
         their types. It is an estimate to first order, without what training wins back.</p>\n\
         <div class=\"wide\">{}</div>",
        chart.render()
    )
}

/// Returns the section on the layers whose rounding changes the outputs most.
fn costs(contents: &Contents) -> String {
    let cells = |row: &LayerRow| {
        let bar = format!(
            "<span class=\"bar\" style=\"width: {:.1}rem\"></span>{:.0}%",
            8.0 * row.share,
            100.0 * row.share
        );
        vec![
            code(&row.layer),
            row.dtype.map_or(NO_VALUE.into(), |dtype| dtype.to_string()),
            bar,
            format!("+{}", bytes(row.added_bytes)),
            percent(row.error_then),
            code(&row.flag),
        ]
    };
    let headings = [
        "Layer",
        "Weight",
        "Share of the squared error",
        "Size if widened",
        "Error if widened",
        "Flag that widens it",
    ];
    let (_, error) = contents.tradeoff.present;
    let rows = contents.tradeoff.layers.iter().take(COSTS_SHOWN).map(cells);
    format!(
        "<h2>Layers that cost most</h2>\n<p>What the rounding of each layer's input and weight adds \
         to the model's estimated error of {}, and what widening that layer alone would change. Give \
         the flag to <code>qat quantize</code> or <code>qat finetune</code>, with the float model. A \
         layer that is excluded runs in float, and so more slowly.</p>\n{}",
        percent(error),
        table(&headings, 2..5, rows)
    )
}

/// Returns the section on each quantizer's own error.
fn quantizers(contents: &Contents) -> String {
    let clipped = |error: &QuantizerError| percent(error.clipped_share());
    let cells = |QuantizerRow {
                     layer,
                     quantizer,
                     before,
                     after,
                 }: &QuantizerRow| {
        let role = match (layer, quantizer.origin) {
            (None, _) => code(&quantizer.tensor),
            (Some(_), Origin::Activation) => "input".into(),
            (Some(_), _) => "weight".into(),
        };
        vec![
            layer.as_deref().map_or(NO_VALUE.into(), code),
            role,
            quantizer.spec.dtype.to_string(),
            decibels(before),
            after.as_ref().map_or(NO_VALUE.into(), decibels),
            clipped(before),
            after.as_ref().map_or(NO_VALUE.into(), clipped),
        ]
    };
    let headings = [
        "Layer",
        "Quantizer of",
        "Type",
        "SNR before, dB",
        "SNR after, dB",
        "Clipped before",
        "Clipped after",
    ];
    format!(
        "<h2>Quantizers</h2>\n<p>The signal-to-noise ratio of each quantizer on its own values, \
         and the share of them that it clips, before and after training, on {}. A weight is exact \
         while it lies on its levels, however far those are from the float model's weight. A value \
         that no layer reads is listed under its own name.</p>\n{}",
        counted(contents.samples, "sample"),
        table(&headings, 3..7, contents.quantizers.iter().map(cells))
    )
}
