//! Brings the JSON that earlier releases wrote up to the stored types of this one.
//!
//! A field that a release adds to a format gets a line here, with the value that keeps the meaning
//! of older files. An `Option` needs none, as it is read as `None` where it is absent. Malformed
//! JSON is left as it is, for the parser to refuse.

use serde_json::{Value, json};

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

fn add_if_absent(object: &mut Value, field: &str, value: Value) {
    if let Value::Object(fields) = object {
        fields.entry(field).or_insert(value);
    }
}
