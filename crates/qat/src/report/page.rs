//! The report's HTML. Every text that comes from a model or a path goes through [`code`].

use qat_passes::quantizers::Origin;
use qat_quantize::recovery::QuantizerError;
use qat_store::History;

use super::Contents;
use super::chart::chart;
use crate::{Evaluation, Finetuned, Metric, Scored};

const COSTS_SHOWN: usize = 10;

pub fn render(contents: &Contents) -> String {
    let sections = [
        contents.outcome.map(scores).unwrap_or_default(),
        contents.history.as_ref().map_or("<p>These artifacts have not been trained.</p>".into(), curves),
        costs(contents),
        quantizers(contents),
    ];
    format!(
        "<!DOCTYPE html>\n<html lang=\"en\">\n<head>\n<meta charset=\"utf-8\">\n\
         <meta name=\"viewport\" content=\"width=device-width, initial-scale=1\">\n\
         <meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; style-src 'unsafe-inline'\">\n\
         <title>qat report: {title}</title>\n<style>\n{}</style>\n</head>\n<body>\n<h1>qat report: {title}</h1>\n{}\n</body>\n</html>\n",
        include_str!("style.css"),
        sections.join("\n"),
        title = escaped(&contents.title),
    )
}

fn escaped(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;").replace('"', "&quot;").replace('\'', "&#39;")
}

fn code(text: &str) -> String {
    format!("<code>{}</code>", escaped(text))
}

fn percent(share: Option<f64>) -> String {
    share.map_or("–".into(), |share| format!("{:.2}%", 100.0 * share))
}

fn decibels(error: &QuantizerError) -> String {
    error.decibels().map_or("exact".into(), |decibels| format!("{decibels:.1}"))
}

/// The columns in `numbers` align right.
fn table(heads: &[&str], numbers: std::ops::Range<usize>, rows: impl Iterator<Item = Vec<String>>) -> String {
    let line = |tag: &str, cells: Vec<String>| {
        let cell = |(at, cell)| {
            format!("<{tag}{}>{cell}</{tag}>", if numbers.contains(&at) { " class=\"number\"" } else { "" })
        };
        format!("<tr>{}</tr>\n", cells.into_iter().enumerate().map(cell).collect::<String>())
    };
    let (head, body) =
        (line("th", heads.iter().map(ToString::to_string).collect()), rows.map(|cells| line("td", cells)));
    format!("<div class=\"table\"><table>\n{head}{}</table></div>", body.collect::<String>())
}

fn scores(outcome: &Finetuned) -> String {
    let models = [
        ("Float", outcome.float.as_ref()),
        ("Quantized", Some(&outcome.quantized)),
        ("Trained", Some(&outcome.trained)),
    ];
    let row = |(name, scored): (&str, Option<&Scored>)| {
        let Scored { evaluation, bytes } = scored?;
        let values = evaluation.values().map(|(metric, value)| match metric {
            Metric::Accuracy | Metric::BalancedAccuracy | Metric::Agreement => percent(Some(value)),
            _ => format!("{value:.4}"),
        });
        Some([name.into()].into_iter().chain(values).chain([format!("{:.3} MB", *bytes as f64 / 1e6)]).collect())
    };
    let start: &Evaluation = &outcome.quantized.evaluation;
    let names: Vec<String> = start.values().map(|(metric, _)| title(&metric.to_string())).collect();
    let heads: Vec<&str> = ["Model"].into_iter().chain(names.iter().map(String::as_str)).chain(["Size"]).collect();
    let caveat =
        if outcome.improved { "" } else { " Training found nothing better, so the result is the quantized model." };
    let table = table(&heads, 1..heads.len(), models.into_iter().filter_map(row));
    format!("<h2>Scores</h2>\n<p>On {} samples of the eval data.{caveat}</p>\n{table}", start.samples)
}

/// Of a metric.
fn title(name: &str) -> String {
    let mut title = escaped(&name.replace('-', " ").replace("auc", "AUC").replace("agreement", "agreement with float"));
    title.get_mut(..1).into_iter().for_each(str::make_ascii_uppercase);
    title
}

fn curves(History { losses, scores, metric }: &History) -> String {
    let eval_losses: Vec<_> = scores.iter().map(|&(step, loss, _)| (step, loss)).collect();
    let (factor, unit) = if metric == "perplexity" { (1.0, "") } else { (100.0, ", in %") };
    let values: Vec<_> = scores.iter().filter_map(|&(step, _, value)| Some((step, factor * value?))).collect();
    let caption = format!("{} on the eval data{unit}", title(metric));
    let charts = [("Training loss", losses), ("Loss on the eval data", &eval_losses), (caption.as_str(), &values)];
    let note = match scores.is_empty() {
        true => "The run had no eval data; <code>--eval-data</code> adds its loss and accuracy.",
        false => "Losses include any distillation.",
    };
    format!(
        "<h2>Training</h2>\n<p>{note}</p>\n<div class=\"charts\">{}</div>",
        charts.map(|(title, points)| chart(title, points)).concat()
    )
}

fn costs(contents: &Contents) -> String {
    let noise = |error: &QuantizerError| error.decibels().map_or(0.0, |decibels| 10f64.powf(-decibels / 10.0));
    let total: f64 = contents.costs.iter().map(|(cost, _)| noise(&cost.output)).sum();
    let rows = contents.costs.iter().take(COSTS_SHOWN).map(|(cost, flag)| {
        let share = if total > 0.0 && total.is_finite() { noise(&cost.output) / total } else { 0.0 };
        let bar = format!("<span class=\"bar\" style=\"width: {:.1}rem\"></span>{:.0}%", 8.0 * share, 100.0 * share);
        vec![code(&cost.layer), bar, decibels(&cost.output), percent(cost.changed_answers), code(flag)]
    });
    format!(
        "<h2>Layers that cost most</h2>\n<p>What happens to the model's output, on {} samples, when only this layer rounds its \
         input and weight. Give the flag to <code>qat quantize</code> or <code>qat finetune</code>, with the float model.</p>\n{}",
        contents.samples,
        table(&["Layer", "Share of the noise", "Output SNR, dB", "Answers changed", "Flag that widens it"], 1..4, rows)
    )
}

fn quantizers(contents: &Contents) -> String {
    let rows = contents.rows.iter().map(|row| {
        let (quantizer, clipped) = (row.quantizer, |error: &QuantizerError| percent(Some(error.clipped_share())));
        let kind = if quantizer.origin == Origin::Activation { "activation" } else { "weight" };
        let after = |show: &dyn Fn(&QuantizerError) -> String| row.after.as_ref().map_or("–".into(), show);
        let (layer, kind) = (row.layer.map_or("–".into(), code), format!("{}&nbsp;{kind}", quantizer.spec.dtype));
        vec![
            layer,
            code(&quantizer.tensor),
            kind,
            decibels(&row.before),
            after(&decibels),
            clipped(&row.before),
            after(&clipped),
        ]
    });
    format!(
        "<h2>Quantizers</h2>\n<p>The signal-to-noise ratio of each quantizer on its own values, and the share of them that it clips, \
         before and after training. A weight starts exact if it was read from its integers, without the float model.</p>\n{}",
        table(
            &["Layer", "Tensor", "Type", "SNR before, dB", "SNR after, dB", "Clipped before", "Clipped after"],
            3..7,
            rows
        )
    )
}
