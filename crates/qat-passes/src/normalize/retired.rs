//! Writes in standard operators the experimental ones that ONNX dropped at opset 10, and that
//! onnxruntime still runs.

use anyhow::Result;
use qat_graph::{Builder, DType, Graph, Node, Tensor};

use super::float_types::FloatTypes;
use crate::rewrite::{Check, Patch, rewrite};

/// Returns a graph of opset `version` without those operators. Its opset must then be raised.
pub fn replaced(graph: &Graph, version: i64, types: &FloatTypes) -> Result<Graph> {
    rewrite(graph, Check::Impossible, |node, b| {
        let Some(y) = node.output(0) else {
            return Ok(None);
        };
        let result = write(node, version, types.get(y), b);
        Ok(result.map(|result| Patch::Replace(Node::new("Identity", &[&result], &[y]))))
    })
}

/// Writes the nodes that stand for such an operator, whose floats have this type, and returns
/// their result. Returns `None` for any other node, and for a malformed one.
fn write(node: &Node, version: i64, dtype: DType, b: &Builder) -> Option<String> {
    let x = node.input(0)?;
    let number = |name: &str, default: f32| {
        b.constant(Tensor::scalar(node.float(name).unwrap_or(default)).cast(dtype))
    };
    let between = |kind: &str| {
        let inner = b.mul(x, &number("beta", 1.0));
        b.mul(&b.op(kind, &[&inner]), &number("alpha", 1.0))
    };
    Some(match node.kind().as_str() {
        "Affine" => b.add(&b.mul(x, &number("alpha", 1.0)), &number("beta", 0.0)),
        "Scale" => b.mul(x, &number("scale", 1.0)),
        "ScaledTanh" => between("Tanh"),
        "ParametricSoftplus" => between("Softplus"),
        "ImageScaler" => {
            let scaled = b.mul(x, &number("scale", 1.0));
            let bias = node.floats("bias").filter(|bias| !bias.is_empty());
            let bias = bias.map(|bias| Tensor::from_f32(&[bias.len(), 1, 1], bias.to_vec()));
            b.add_bias(
                &scaled,
                bias.map(|bias| b.constant(bias.cast(dtype))).as_deref(),
            )
        }
        "Crop" => {
            let &[left, top, right, bottom] = node.ints("border")? else {
                return None;
            };
            let ends = match node.ints("scale").unwrap_or_default() {
                &[height, width] => [top.saturating_add(height), left.saturating_add(width)],
                _ => [bottom, right].map(|cut| if cut > 0 { -cut } else { i64::MAX }),
            };
            b.op(
                "Slice",
                &[x, &b.ints(&[top, left]), &b.ints(&ends), &b.ints(&[2, 3])],
            )
        }
        "MeanVarianceNormalization" if version < 9 => {
            let axes = if node.flag("across_channels") {
                vec![0, 1, 2, 3]
            } else {
                vec![0, 2, 3]
            };
            let attributes = [("axes", axes.into())];
            if node.int("normalize_variance") == Some(0) {
                b.sub(x, &b.op_with("ReduceMean", &[x], &attributes))
            } else {
                b.op_with("MeanVarianceNormalization", &[x], &attributes)
            }
        }
        _ => return None,
    })
}
