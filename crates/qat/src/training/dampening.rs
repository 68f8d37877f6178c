//! Oscillation dampening, after Nagel et al. (arXiv 2203.11086). Their penalty goes through the optimizer; ours is
//! decoupled from it like AdamW's weight decay, so that one strength suits every loss.

use std::collections::HashSet;

use anyhow::{Result, ensure};
use qat_graph::operators::quantize::spread;
use qat_graph::{Builder, DType, Graph, QuantSpecExt, Tensor, ValueInfo, known_dims};
use qat_passes::quantizers::Origin;
use qat_runtime::Session;

use crate::Module;

/// The pulls of so many steps are applied together.
const INTERVAL: u64 = 4;
/// The share of the run before the pull starts.
const DELAY: f32 = 0.25;

pub struct Dampening {
    /// From the pull and tensors of the state, to the weights.
    session: Session,
    weights: Vec<String>,
    strength: f32,
    pub pending: f32,
}

impl Dampening {
    /// `None` if it would do nothing.
    pub fn new(module: &Module, strength: f32) -> Result<Option<Self>> {
        ensure!(strength >= 0.0 && strength.is_finite(), "the dampening is {strength}, but must be 0 or more");
        let (description, state) = (module.folder.description(), module.state.lock());
        let mut untaken: HashSet<&String> = description.parameters.iter().filter(|_| strength > 0.0).collect();
        let (mut graph, mut chosen) = (Graph::default(), Vec::new());
        for quantizer in
            description.quantizers.iter().filter(|q| q.origin != Origin::Activation && q.spec.dtype.bits() <= 4)
        {
            let names = [&quantizer.tensor, &quantizer.scale, &quantizer.zero_point];
            let [Some(weight), Some(scale), Some(zero_point)] = names.map(|name| state.tensors.get(name)) else {
                continue;
            };
            if quantizer.spec.check_shapes(&known_dims(weight.shape()), &known_dims(scale.shape())).is_ok()
                && untaken.remove(names[0])
            {
                for (name, tensor) in names.into_iter().zip([weight, scale, zero_point]) {
                    let is_new = graph.inputs.iter().all(|info| info.name != *name);
                    graph.inputs.extend(is_new.then(|| ValueInfo::fixed(name, tensor.dtype(), tensor.shape())));
                }
                chosen.push((quantizer, weight.shape()));
            }
        }
        let b = Builder::beside(&graph);
        let pull = b.fresh("pull");
        for (quantizer, shape) in &chosen {
            let (weight, spec) = (quantizer.tensor.as_str(), quantizer.spec);
            let level =
                b.multi("qat.FakeQuant", &[weight, &quantizer.scale, &quantizer.zero_point], &spec.to_attributes(), 1);
            let share = b.op("Min", &[&b.div(&pull, &quantizer.scale), &b.float(1.0)]);
            let moved = b.add(weight, &b.mul(&b.sub(&level[0], weight), &spread(&b, &spec, &share, weight)));
            graph.outputs.push(ValueInfo::fixed(&moved, DType::Float32, shape));
        }
        graph.inputs.insert(0, ValueInfo::fixed(&pull, DType::Float32, &[]));
        graph.nodes = b.take_nodes();
        let weights: Vec<String> = chosen.iter().map(|(quantizer, _)| quantizer.tensor.clone()).collect();
        let session = Session::new(qat_passes::expand::expand_composites(&graph)?, &module.device.runtime)?;
        Ok((!weights.is_empty()).then_some(Self { session, weights, strength, pending: 0.0 }))
    }

    /// Call it after each update.
    pub fn step(&mut self, module: &Module, rate: f32, step: u64, total_steps: u64) -> Result<()> {
        let ramp = (step as f32 / total_steps as f32 - DELAY).max(0.0) / (1.0 - DELAY);
        self.pending += self.strength * ramp * rate;
        if self.pending == 0.0 || !step.is_multiple_of(INTERVAL) {
            return Ok(());
        }
        let (mut state, pull) = (module.state.lock(), Tensor::scalar(std::mem::take(&mut self.pending)));
        let stored = self.session.graph().inputs[1..].iter().map(|info| state.tensor(&info.name).cloned());
        let inputs = [Ok(pull.into())].into_iter().chain(stored).collect::<Result<_>>()?;
        for (name, moved) in self.weights.iter().zip(self.session.start(inputs)?) {
            module.device.runtime.release(std::mem::replace(&mut state.tensors[name], moved));
        }
        Ok(())
    }
}
