//! Stores as integers each weight that the model would quantize on every run.

use std::collections::HashSet;

use anyhow::Result;
use qat_graph::operators::quantize::linear_spec;
use qat_graph::{Encoding, Facts, Graph, Model, QuantSpecExt, Stored, UseDef, ValueInfo};

use crate::analysis::AnalyzedModel;
use crate::normalize::Scope;
use crate::quantizers::is_quantize;
use crate::quantizers::reader::quantize_of;

impl AnalyzedModel {
    /// Returns the source with each QuantizeLinear of a float weight replaced by the integers that
    /// it computes. They take the name of its output.
    pub fn fold_weights(&self) -> Result<Model> {
        with_folded_weights(self.source(), &self.with_zero_points()?.graph)
    }
}

/// Analyses a model for [`AnalyzedModel::fold_weights`] alone.
pub fn fold_weights(source: &Model, scope: &Scope) -> Result<Model> {
    AnalyzedModel::new(source.clone(), scope.clone()).fold_weights()
}

/// Folds the weights in `source`. `working` is its normalized graph, with all zero points.
fn with_folded_weights(source: &Model, working: &Graph) -> Result<Model> {
    let facts = Facts::with_all_constants(working)?;
    let use_def = UseDef::new(&source.graph);
    let mut model = source.clone();
    let mut folded = HashSet::new();
    for node in working.nodes.iter().filter(|node| is_quantize(node)) {
        let ctx = facts.ctx(node);
        let name = &node.outputs[0];
        // A Q from inside a function or a branch has no node in the main graph to replace.
        if quantize_of(&use_def, name).is_none() {
            continue;
        }
        let [Ok(weight), Ok(scale), Ok(zero_point)] = [0, 1, 2].map(|index| ctx.value(index))
        else {
            continue;
        };
        let stored = source.graph.initializers.get(&node.inputs[0]);
        let was_external = stored.is_some_and(|stored| stored.encoding == Encoding::External);
        let encoding = if was_external {
            Encoding::External
        } else {
            Encoding::Raw
        };
        let levels = linear_spec(&ctx)?.quantize(weight, scale, zero_point);
        // Before IR version 4, every initializer is also an input.
        if source.ir_version < 4 {
            model
                .graph
                .inputs
                .push(ValueInfo::fixed(name, levels.dtype(), levels.shape()));
        }
        model.graph.initializers.insert(
            name.clone(),
            Stored {
                encoding,
                ..levels.into()
            },
        );
        folded.insert(name.as_str());
    }
    if folded.is_empty() {
        return Ok(model);
    }

    let graph = &mut model.graph;
    graph
        .nodes
        .retain(|node| !node.output(0).is_some_and(|name| folded.contains(name)));
    graph.sort()?;
    graph.prune();
    graph.drop_stale_declarations(&source.graph);
    Ok(model)
}

#[cfg(test)]
mod tests {
    use qat_graph::{DType, Tensor, ValueInfo};

    use super::*;
    use crate::testing::{graph, integers, model, node, operators};

    #[test]
    fn float_weights_become_integers_and_activations_keep_their_pairs() {
        let constants = [
            ("w", Tensor::from_f32(&[1, 2], vec![0.3, 99.0])),
            ("s", Tensor::scalar(0.1)),
        ];
        let nodes = [
            "t = Transpose w",
            "wq = QuantizeLinear t s",
            "wd = DequantizeLinear wq s",
            "xq = QuantizeLinear x s",
            "xd = DequantizeLinear xq s",
            "y = MatMul xd wd",
        ];
        let mut source = graph(&[2], &constants, nodes.map(node));
        source
            .inputs
            .push(ValueInfo::fixed("w", DType::Float32, &[1, 2]));
        let graph = fold_weights(&model(source.clone(), 13), &Scope::default())
            .unwrap()
            .graph;
        assert_eq!(
            operators(&graph),
            [
                "DequantizeLinear",
                "QuantizeLinear",
                "DequantizeLinear",
                "MatMul"
            ]
        );
        assert_eq!(
            graph.constant("wq"),
            Some(&integers(DType::UInt8, &[2, 1], &[3, 255]))
        );
        assert_eq!((graph.constant("w"), graph.inputs.len()), (None, 1));

        let graph = fold_weights(
            &Model {
                ir_version: 3,
                ..model(source, 10)
            },
            &Scope::default(),
        )
        .unwrap()
        .graph;
        assert_eq!(
            graph.inputs[1..],
            [ValueInfo::fixed("wq", DType::UInt8, &[2, 1])]
        );
    }
}
