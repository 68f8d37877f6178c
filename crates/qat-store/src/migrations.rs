//! Brings the JSON that earlier releases wrote up to the stored types of this one.
//!
//! A field that a release adds to a format gets a line here, with the value that keeps the meaning
//! of older files. An `Option` needs none, as it is read as `None` where it is absent. Malformed
//! JSON is left as it is, for the parser to refuse.

use serde_json::{Map, Value, json};

/// Adds the fields that the manifests of earlier releases lack.
pub fn upgrade_manifest(manifest: &mut Value) {
    add_if_absent(manifest, "revision", json!(0));
    add_if_absent(manifest, "reduced_range", json!(false));
    add_if_absent(manifest, "scope", json!({ "fixed_inputs": [], "ends": [] }));
    add_if_absent(manifest, "class_weights", json!([]));
    add_if_absent(manifest, "balances_classes", json!(false));
    if let Some(ties) = manifest.get_mut("ties") {
        add_if_absent(ties, "zero_points", json!([]));
    }
    if let Some(Value::Array(heads)) = manifest.get_mut("heads") {
        for head in heads {
            add_if_absent(head, "predicts_next_token", json!(false));
        }
    }
}

/// Adds the fields that the records of earlier releases' unfinished runs lack.
pub fn upgrade_run(record: &mut Value) {
    for place in ["/evaluation", "/best/evaluation"] {
        if let Some(Value::Object(scores)) = record.pointer_mut(place) {
            name_metric(scores);
        }
    }
}

/// Names the metric in scores that name none. They were judged by their share of right answers, if
/// they have one.
fn name_metric(scores: &mut Map<String, Value>) {
    if scores.contains_key("metric") {
        return;
    }
    let has_number = |name: &&str| scores.get(*name).is_some_and(Value::is_number);
    if let Some(metric) = ["accuracy", "agreement", "loss"]
        .into_iter()
        .find(has_number)
    {
        let value = scores[metric].clone();
        scores.insert("metric".into(), metric.into());
        scores.insert("value".into(), value);
    }
}

fn add_if_absent(object: &mut Value, field: &str, value: Value) {
    if let Value::Object(fields) = object {
        fields.entry(field).or_insert(value);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn old_scores_name_the_metric_that_judged_them() {
        let mut record = json!({
            "evaluation": { "loss": 0.5, "accuracy": 0.75 },
            "best": { "evaluation": { "loss": 0.25, "accuracy": null } },
        });
        upgrade_run(&mut record);
        assert_eq!(record["evaluation"]["metric"], "accuracy");
        assert_eq!(record["evaluation"]["value"], 0.75);
        assert_eq!(record["best"]["evaluation"]["metric"], "loss");
        assert_eq!(record["best"]["evaluation"]["value"], 0.25);

        let current = json!({ "evaluation": { "accuracy": 0.75, "metric": "f1", "value": 0.5 } });
        let mut upgraded = current.clone();
        upgrade_run(&mut upgraded);
        assert_eq!(upgraded, current);
    }
}
